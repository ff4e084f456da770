"""What fitting a class yields, by either method, and its calibration."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from anomaly_jax import devices, maps
from anomaly_jax.calibration import Calibration
from anomaly_jax.detector import Picture
from anomaly_jax.feature_store import FeatureStore
from anomaly_jax.prefetch import batched, prefetch
from anomaly_jax.progress import progress
from anomaly_jax.views import Framing
from rdcfa_jax.patches import Extractor, Features

MIN_IMAGES = 4


class ClassFit(NamedTuple):
    """One class's part of a head, and what that makes of the class's training images."""

    arrays: dict[str, Any]
    patch_scores: np.ndarray
    embeddings: np.ndarray
    unseen: np.ndarray
    """The images whose scores owe nothing to their own patches, and so can calibrate."""

    def calibrate(self, config: ConfigDict, ignored: np.ndarray | None, rate: float) -> Calibration:
        unseen = (maps.scored_map(self.patch_scores[i], config.map, 1.0, ignored) for i in self.unseen)
        scores, pixel_scores = zip(*((float(x.score), float(x.level)) for x in unseen), strict=True)
        return Calibration.fit(scores, pixel_scores, rate)


class Shot(NamedTuple):
    """An image yet to be read, and how its class frames it."""

    read: Callable[[], np.ndarray]
    framing: Framing


def feature_records(extractor: Extractor, shots: Sequence[Shot]) -> Iterator[list[np.ndarray]]:
    """For each image, its grids and then its embedding."""

    def load(shot: Shot) -> tuple[Framing, Picture]:
        pixels = shot.read()
        # Only a framed image is looked at again, and a batch of whole ones could fill the memory.
        kept = pixels[:0].copy() if shot.framing.is_plain else pixels
        return shot.framing, Picture(None, kept, extractor.view.cut(pixels)[0])

    def extract(batch: list[tuple[Framing, Picture]]) -> list[list[np.ndarray]]:
        wholes = extractor([picture.whole for _, picture in batch])
        framed = (
            extractor.framed(x, p.pixels, framing) for (framing, p), x in zip(batch, wholes, strict=True)
        )
        return [[np.asarray(x, np.float16) for x in (*grids, embedding)] for grids, embedding in framed]

    return chain.from_iterable(devices.overlap(extract, batched(prefetch(load, shots), extractor.batch_size)))


def cache_features(records: Iterable[list[np.ndarray]], count: int, folder: Path | None) -> FeatureStore:
    store = FeatureStore(count, folder)
    for record in progress(records, "features", count):
        store.append(record)
    return store


def cached(store: FeatureStore, index: int) -> Features:
    *grids, embedding = (x.astype(np.float32) for x in store[index])
    return Features(grids, embedding)
