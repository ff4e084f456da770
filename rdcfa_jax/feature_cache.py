"""The features of training images, computed once and kept on disk."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from anomaly_jax.data.feature_store import FeatureStore
from anomaly_jax.data.tiling import TileLayout
from anomaly_jax.parallel import devices
from anomaly_jax.parallel.prefetch import batched, prefetch
from anomaly_jax.system.progress import progress
from rdcfa_jax.features import Extractor, Features


class ImageToRead(NamedTuple):
    """An image yet to be read, and how its class frames it."""

    read: Callable[[], np.ndarray]
    layout: TileLayout


class _Loaded(NamedTuple):
    whole: np.ndarray
    pixels: np.ndarray
    layout: TileLayout


def feature_records(extractor: Extractor, shots: Sequence[ImageToRead]) -> Iterator[list[np.ndarray]]:
    """For each image, its grids and then its embedding, at 16 bits."""

    def load(shot: ImageToRead) -> _Loaded:
        pixels = shot.read()
        # Only a framed image is looked at again, and a batch of large ones could fill the memory.
        return _Loaded(
            extractor.input_spec.cut(pixels)[0], np.empty(0) if shot.layout.is_plain else pixels, shot.layout
        )

    def extract(batch: list[_Loaded]) -> list[list[np.ndarray]]:
        pairs = zip(extractor(image.whole for image in batch), batch, strict=True)
        framed = (extractor.framed(whole, image.pixels, image.layout) for whole, image in pairs)
        return [[np.asarray(x, np.float16) for x in (*grids, embedding)] for grids, embedding in framed]

    return chain.from_iterable(
        devices.map_overlapped(extract, batched(prefetch(load, shots), extractor.batch_size))
    )


def cache_features(records: Iterable[list[np.ndarray]], count: int, folder: Path | None) -> FeatureStore:
    store = FeatureStore(count, folder)
    for record in progress(records, "features", count):
        store.append(record)
    return store


def cached(store: FeatureStore, index: int) -> Features:
    *grids, embedding = (x.astype(np.float32) for x in store[index])
    return Features(grids, embedding)
