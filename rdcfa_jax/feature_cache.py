"""The features of training images, computed once and kept on disk."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from anomaly_jax.data.feature_store import FeatureStore
from anomaly_jax.data.tiling import TileLayout, Tiles
from anomaly_jax.models.terms import Values
from anomaly_jax.parallel import devices
from anomaly_jax.parallel.prefetch import batched, prefetch
from anomaly_jax.system.progress import progress
from rdcfa_jax.features import Extractor, Features


class ImageToRead(NamedTuple):
    """An image yet to be read, and how its class frames it."""

    read: Callable[[], np.ndarray]
    layout: TileLayout


class _Loaded(NamedTuple):
    tiles: Tiles
    views: list[np.ndarray]
    whole: list[np.ndarray]
    """The image as one plain view, if its embedding is to come from that."""


def _stored(grids: Sequence[Values], embedding: Values) -> list[np.ndarray]:
    return [np.asarray(x, np.float16) for x in (*grids, embedding)]


def feature_records(extractor: Extractor, images: Sequence[ImageToRead]) -> Iterator[list[np.ndarray]]:
    """For each image, its grids and then its embedding, at 16 bits."""
    cut = extractor.input_spec.cut

    def load(image: ImageToRead) -> _Loaded:
        pixels = image.read()
        is_one_pass = extractor.glances or image.layout.is_plain
        return _Loaded(image.layout.tiles, cut(pixels, image.layout), [] if is_one_pass else cut(pixels))

    def extract(batch: list[_Loaded]) -> Iterator[list[np.ndarray]]:
        for tiles, group in groupby(batch, lambda image: image.tiles):
            some = list(group)
            wholes = extractor(chain.from_iterable(image.whole for image in some))
            for image, features in zip(some, extractor.of_tiles([x.views for x in some], tiles), strict=True):
                yield _stored(features.grids, (next(wholes) if image.whole else features).embedding)

    batches = batched(prefetch(load, images), extractor.batch_size)
    return chain.from_iterable(devices.map_overlapped(lambda batch: list(extract(batch)), batches))


def cache_features(records: Iterable[list[np.ndarray]], count: int, folder: Path | None) -> FeatureStore:
    store = FeatureStore(count, folder)
    for record in progress(records, "features", count):
        store.append(record)
    return store


def features_of(record: Sequence[np.ndarray]) -> Features:
    *grids, embedding = (x.astype(np.float32) for x in record)
    return Features(grids, embedding)


def cached(store: FeatureStore, index: int) -> Features:
    return features_of(store[index])
