"""Benchmarks whose images have a class but no defects: each class in turn is normal, and the rest are not."""

import gzip
import math
import re
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from anomaly_jax.data.dataset import Dataset, Sample
from anomaly_jax.data.images import ImageSource
from anomaly_jax.data.layout.listing import images_in
from anomaly_jax.errors import UserError

Classes = dict[str, list[ImageSource]]

_CIFAR_CLASSES = "airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"
_MAX_IDX_BYTES = 1_000_000_000
_CIFAR_RECORD = 1 + 3 * 32 * 32


class OneClassBenchmark(NamedTuple):
    """The images of each class, in the official split."""

    train: Classes
    test: Classes
    """Empty if there is no such split."""

    def as_products(self) -> Dataset:
        """Every class as a product, all of whose images are good."""

        def samples(split: Classes) -> list[Sample]:
            return [Sample(image, name) for name, images in split.items() for image in images]

        return Dataset(samples(self.train), samples(self.test))

    def one_class(self, name: str, protocol: int, seed: int) -> Dataset:
        """Protocol 2 keeps the official split. Protocol 1, the only one for a set that has none, trains on
        80% of the class, and tests on the other 20% and on as many images of other classes."""
        if name not in self.train:
            raise UserError(f"'{name}' is not a class of this benchmark, which has {', '.join(self.train)}")
        train, good = self.train[name], self.test.get(name, [])
        others = [
            image for other, images in (self.test or self.train).items() if other != name for image in images
        ]
        protocol = protocol if self.test else 1
        if protocol == 1:
            random = np.random.default_rng([seed, list(self.train).index(name)])
            shuffled = [train[i] for i in random.permutation(len(train))]
            kept = round(0.8 * len(train))
            train, good = shuffled[:kept], shuffled[kept:]
            others = [others[i] for i in random.permutation(len(others))[: len(good)]]
        test = [Sample(image, name) for image in good] + [Sample(image, name, True) for image in others]
        return Dataset(
            [Sample(image, name) for image in train], test, note=f"Protocol {protocol}.", curated=True
        )


def _group(images: np.ndarray, labels: np.ndarray, names: tuple[str, ...] = ()) -> Classes:
    return {names[k] if names else str(k): list(images[labels == k]) for k in np.unique(labels)}


def _idx_file(root: Path, stem: str, axes: int) -> Path | None:
    """As published, or unpacked by a tool that may have turned a dash into a dot."""
    names = (f"{stem}{joint}idx{axes}-ubyte{suffix}" for suffix in (".gz", "") for joint in "-.")
    return next((root / name for name in names if (root / name).is_file()), None)


def _read_idx(root: Path, stem: str, axes: int) -> np.ndarray:
    if not (path := _idx_file(root, stem, axes)):
        raise UserError(f"{root}: has no {stem}-idx{axes}-ubyte.gz")
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            magic, *shape = np.frombuffer(file.read(4 * (1 + axes)), ">u4", 1 + axes).tolist()
            if magic != 0x800 + axes or not all(shape):
                raise ValueError("its header is not that of an IDX file of bytes")
            if math.prod(shape) > _MAX_IDX_BYTES:
                raise ValueError(f"its header gives a size above the limit of {_MAX_IDX_BYTES / 1e9:g} GB")
            return np.frombuffer(file.read(math.prod(shape) + 1), np.uint8).reshape(shape)
    except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{path}: damaged ({error})") from error


def _read_mnist(root: Path, split: str) -> Classes:
    images = _read_idx(root, f"{split}-images", 3)
    labels = _read_idx(root, f"{split}-labels", 1)
    if len(images) != len(labels):
        raise UserError(f"{root}: has {len(images)} {split} images but {len(labels)} labels")
    return _group(images, labels)


def _read_cifar(root: Path, names: list[str]) -> Classes:
    batches = []
    for path in (root / f"{name}.bin" for name in names):
        data = np.frombuffer(path.read_bytes(), np.uint8)
        if not len(data) or len(data) % _CIFAR_RECORD or data[::_CIFAR_RECORD].max() >= len(_CIFAR_CLASSES):
            raise UserError(f"{path}: damaged, or not a batch of CIFAR-10")
        batches.append(data.reshape(-1, _CIFAR_RECORD))
    records = np.concatenate(batches)
    images = np.ascontiguousarray(records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
    return _group(images, records[:, 0], _CIFAR_CLASSES)


def read_one_class_benchmark(root: Path) -> OneClassBenchmark | None:
    """MNIST, Fashion-MNIST, CIFAR-10 or COIL-100 as published, or None if `root` holds none of them."""
    if not root.is_dir():
        return None
    if _idx_file(root, "train-images", 3):
        return OneClassBenchmark(_read_mnist(root, "train"), _read_mnist(root, "t10k"))
    if (root / "data_batch_1.bin").exists():
        return OneClassBenchmark(
            _read_cifar(root, [f"data_batch_{i}" for i in range(1, 6)]), _read_cifar(root, ["test_batch"])
        )
    if (root / "data_batch_1").exists():
        raise UserError(
            f"{root}: CIFAR-10's Python version is pickled, which is unsafe to load; get its binary version"
        )
    objects: Classes = {}
    for path in images_in(root):
        if not (found := re.fullmatch(r"(obj\d+)__\d+", path.stem)):
            return None
        objects.setdefault(found[1], []).append(path)
    return OneClassBenchmark(objects, {}) if len(objects) > 1 else None
