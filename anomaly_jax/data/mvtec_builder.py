"""MVTec AD for tensorflow-datasets. It needs the `tfds` extra, and no TensorFlow."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from PIL import Image

from anomaly_jax.data.dataset import Sample
from anomaly_jax.data.images import read_image
from anomaly_jax.data.public.downloads import DOWNLOADS, fetch
from anomaly_jax.data.sources import read_dataset
from anomaly_jax.system.extras import import_extra

if TYPE_CHECKING:
    from tensorflow_datasets.core import DatasetInfo

tfds = import_extra("tensorflow_datasets", "tfds")

_Examples = Iterator[tuple[int, dict[str, object]]]

_PRODUCTS = (
    *("bottle", "cable", "capsule", "carpet", "grid", "hazelnut", "leather", "metal_nut", "pill"),
    *("screw", "tile", "toothbrush", "transistor", "wood", "zipper"),
)


def _png(pixels: np.ndarray) -> io.BytesIO:
    """TFDS would need TensorFlow to encode an array."""
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", compress_level=3)
    file.seek(0)
    return file


class MvtecAd(tfds.core.GeneratorBasedBuilder):  # type: ignore[name-defined]
    """Photos of 15 products: good ones to train on, and good and defective ones, with masks, to test on.

    Args:
        source: a folder in MVTec AD's layout. Without it, the data set is downloaded.
        **options: those of any builder, such as `data_dir`.
    """

    VERSION = tfds.core.Version("1.0.0")
    RELEASE_NOTES: ClassVar = {"1.0.0": "The set as published."}

    def __init__(self, source: str | Path | None = None, **options: object) -> None:
        self._source = source
        super().__init__(**{"file_format": "array_record", **options})

    def _info(self) -> "DatasetInfo":
        features = {
            "image": tfds.features.Image(shape=(None, None, 3)),
            "mask": tfds.features.Image(shape=(None, None, 1)),
            "product": tfds.features.ClassLabel(names=_PRODUCTS),
            "label": tfds.features.ClassLabel(names=("good", "defective")),
            "file": tfds.features.Text(),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            description=DOWNLOADS["mvtec"].terms,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("image", "label"),
            license="CC BY-NC-SA 4.0",
            disable_shuffling=True,
        )

    def _split_generators(self, dl_manager: object) -> dict[str, _Examples]:
        data = read_dataset(self._source or fetch("mvtec", DOWNLOADS["mvtec"]))
        splits = {"train": data.train, "test": data.test}
        return {name: self._generate_examples(samples) for name, samples in splits.items() if samples}

    def _generate_examples(self, samples: list[Sample]) -> _Examples:
        for index, sample in enumerate(samples):
            pixels = read_image(sample.image)
            mask = sample.read_mask() if sample.masks else np.zeros(pixels.shape[:2], bool)
            yield (
                index,
                {
                    "image": _png(np.broadcast_to(pixels, (*pixels.shape[:2], 3))),
                    "mask": _png(mask * np.uint8(255)),
                    "product": sample.class_name,
                    "label": int(sample.anomalous),
                    "file": "/".join(Path(str(sample.image)).parts[-4:]),
                },
            )
