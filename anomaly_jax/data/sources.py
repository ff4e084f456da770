"""Chooses the reader for whatever a user passes as data."""

import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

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


def as_images(images: ImageSource | Iterable[ImageSource]) -> Iterable[Any]:
    """Wraps a single image in a list."""
    return [images] if is_picture(images) or isinstance(images, str | Path) else images  # type: ignore[return-value]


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
        raise UserError("class labels go with a list of images; a folder's classes are its subfolders")
    if isinstance(data, Dataset):
        return data
    if str(data).startswith(tfds.PREFIX):
        found = tfds.read_tfds(str(data))
        return found.as_products() if isinstance(found, OneClassBenchmark) else found
    root = Path(data).expanduser()
    if not root.is_dir():
        raise UserError(f"{root}: no such folder")
    return visa.read_visa(root) if (root / visa.TABLE).exists() else read_folders(root, for_testing)


def read_dataset(data: Data, labels: Iterable[object] | None = None, for_testing: bool = False) -> Dataset:
    """A data set from a folder, or from good images and their classes. It has what it is wanted for."""
    dataset = _read(data, labels, for_testing)
    if not (dataset.test if for_testing else dataset.train):
        place = f"{data}: " if isinstance(data, str | Path) else ""
        raise UserError(
            f"{place}found no {'labelled test images' if for_testing else 'good images to learn from'}"
        )
    if not isinstance(data, Dataset):
        log.info("%s", "\n".join(dataset.describe()))
    return dataset


def read_benchmark(data: Data) -> OneClassBenchmark | None:
    """The data, if its images have classes and no defects."""
    if not isinstance(data, str | Path):
        return None
    if str(data).startswith(tfds.PREFIX):
        return found if isinstance(found := tfds.read_tfds(str(data)), OneClassBenchmark) else None
    return read_one_class_benchmark(Path(data).expanduser())


def named_data(name: str) -> Dataset | Path:
    """The data that a config names: one of the demos' sets, or the folder of a downloadable benchmark."""
    if name in _BUILT_IN:
        dataset = _BUILT_IN[name]()
        log.info("%s", "\n".join([dataset.note, *dataset.describe()]))
        return dataset
    if name not in DOWNLOADS:
        known = f"'{name}' is not one of {', '.join([*_BUILT_IN, *DOWNLOADS])}; " * bool(name)
        raise UserError(f"{known}pass a folder of good images with --data, or try a demo config")
    return fetch(name, DOWNLOADS[name])
