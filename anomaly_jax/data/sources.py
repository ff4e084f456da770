"""Chooses the reader for whatever a user passes as data."""

import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import cast

from anomaly_jax.data.dataset import UNNAMED, Dataset, Sample
from anomaly_jax.data.images import ImageSource, is_picture
from anomaly_jax.data.layout.folders import read_folders
from anomaly_jax.data.public import tfds, visa
from anomaly_jax.data.public.digits import threes
from anomaly_jax.data.public.downloads import DOWNLOADS, fetch
from anomaly_jax.data.public.one_class_benchmarks import OneClassBenchmark, read_one_class_benchmark
from anomaly_jax.data.public.synthetic import synthetic_parts
from anomaly_jax.errors import UserError

log = logging.getLogger(__name__)

Data = str | Path | Dataset | Iterable[ImageSource]

_BUILT_IN: dict[str, Callable[[], Dataset]] = {"drawn": synthetic_parts, "digits": threes}


def as_images(images: ImageSource | Iterable[ImageSource]) -> Iterable[ImageSource]:
    """Wraps a single image in a list."""
    is_single = is_picture(images) or isinstance(images, str | Path)
    return cast(Iterable[ImageSource], [images] if is_single else images)


def _read(data: Data, labels: Iterable[object] | None, for_testing: bool) -> Dataset:
    if not isinstance(data, str | Path | Dataset):
        images = list(as_images(data))
        names = [UNNAMED] * len(images) if labels is None else [str(label) for label in labels]
        if len(names) != len(images):
            raise UserError(f"there are {len(images)} images but {len(names)} class labels")
        named = labels is not None
        samples = [Sample(image, name) for image, name in zip(images, names, strict=True)]
        return Dataset(test=samples) if for_testing else Dataset(samples, named=named, says_good=named)
    if labels is not None:
        raise UserError("class labels need a list of images; in a folder, the subfolders are the classes")
    if isinstance(data, Dataset):
        return data
    if str(data).startswith(tfds.PREFIX):
        found = tfds.read_tfds(str(data))
        return found.as_products() if isinstance(found, OneClassBenchmark) else found
    root = Path(data).expanduser()
    if not root.is_dir():
        raise UserError(f"{root}: no such folder")
    return (
        visa.read_visa(root) if (root / visa.TABLE).exists() else read_folders(root, for_testing=for_testing)
    )


def read_dataset(data: Data, labels: Iterable[object] | None = None, *, for_testing: bool = False) -> Dataset:
    """Reads a data set of images.

    Args:
        data: a folder, `tfds:NAME`, or good images as paths, PIL images or arrays.
        labels: for a list of images, the class of each.
        for_testing: whether test images are needed, rather than training images.

    Returns:
        A data set with at least one image of the kind that is needed.
    """
    dataset = _read(data, labels, for_testing)
    if not (dataset.test if for_testing else dataset.train):
        prefix = f"{data}: " if isinstance(data, str | Path) else ""
        raise UserError(
            f"{prefix}found no {'labelled test images' if for_testing else 'good images to learn from'}"
        )
    if not isinstance(data, Dataset):
        log.info("%s", "\n".join(dataset.describe()))
    return dataset


def read_benchmark(data: Data) -> OneClassBenchmark | None:
    """Reads a benchmark such as MNIST, whose images have classes and no defects. None for other data."""
    if not isinstance(data, str | Path):
        return None
    if str(data).startswith(tfds.PREFIX):
        return found if isinstance(found := tfds.read_tfds(str(data)), OneClassBenchmark) else None
    return read_one_class_benchmark(Path(data).expanduser())


def named_data(name: str) -> Dataset | Path:
    """Finds the data set that a config names, and downloads it if necessary.

    Args:
        name: the config's `dataset`.

    Returns:
        A built-in data set, or the folder of a downloaded benchmark.
    """
    if name in _BUILT_IN:
        dataset = _BUILT_IN[name]()
        log.info("%s", "\n".join([dataset.note, *dataset.describe()]))
        return dataset
    if name not in DOWNLOADS:
        known = f"'{name}' is not one of {', '.join([*_BUILT_IN, *DOWNLOADS])}; " if name else ""
        raise UserError(f"{known}pass a folder of good images with --data, or try a demo config")
    return fetch(name, DOWNLOADS[name])
