"""Fits one class, or adds images to it, without touching any other."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from anomaly_jax import devices
from anomaly_jax.coreset import farthest_points
from anomaly_jax.data.dataset import Sample
from anomaly_jax.data.images import read_image
from anomaly_jax.precision import resolve_precision
from anomaly_jax.progress import progress
from anomaly_jax.views import Framing
from rdcfa_jax.class_fit import ClassFit
from rdcfa_jax.closed_form.bank import Bank
from rdcfa_jax.closed_form.descriptor import FOLDS
from rdcfa_jax.closed_form.head import ClosedFormHead
from rdcfa_jax.feature_cache import Shot, cache_features, cached, feature_records
from rdcfa_jax.patches import Extractor

_PROTOTYPES = 64
_FEWEST_COPIES = 32


def _shifted(pixels: np.ndarray, reach: np.ndarray, seed: Sequence[int]) -> np.ndarray:
    """Moved by up to `reach` of its height and width. What comes into view is unknown, so it varies."""
    random = np.random.default_rng(seed)
    y, x = np.rint(random.uniform(-reach, reach) * pixels.shape[:2]).astype(int)
    margins = (max(y, 0), max(-y, 0)), (max(x, 0), max(-x, 0)), (0, 0)
    padded = np.pad(pixels, margins, random.choice(["edge", "reflect"]))
    return padded[margins[0][1] :, margins[1][1] :][: pixels.shape[0], : pixels.shape[1]]


def fit_class(
    config: ConfigDict,
    extractor: Extractor,
    samples: Sequence[Sample],
    framing: Framing,
    folder: Path | None = None,
    known: dict[str, Any] | None = None,
    cross_fit: bool = True,
) -> ClassFit:
    """A bank for each grid of features, and every image's scores from banks fitted without its fold.

    Args:
        folder: where to keep the features meanwhile.
        known: the class's arrays so far, if these images are added to it.
        cross_fit: whether the scores are wanted.
    """
    name = samples[0].class_name
    count = len(samples)
    dtype = resolve_precision(config.precision)
    # More tiles show more that is normal, but the search grows with both the rows and the patches.
    rows = round(config.bank.rows * math.sqrt(math.prod(framing.tiles)))
    copies = max(count // 3, min(2 * count, _FEWEST_COPIES)) if config.view.jitter else 0
    sources = [*range(count), *(copy * count // copies for copy in range(copies))]

    def read(record: int) -> np.ndarray:
        pixels = read_image(samples[sources[record]].image)
        reach = config.view.jitter / np.array(framing.tiles)
        return pixels if record < count else _shifted(pixels, reach, (config.seed, record))

    shots = [Shot(partial(read, record), framing) for record in range(len(sources))]
    with cache_features(feature_records(extractor, shots), len(shots), folder) as store:

        def grids(level: int, records: range) -> Iterator[tuple[int, np.ndarray]]:
            return ((sources[record], store[record][level]) for record in records)

        banks = {
            str(level): Bank.fit(
                partial(grids, level, range(count)),
                partial(grids, level, range(count, len(sources))) if copies else None,
                count,
                rows=rows,
                shrinkage=config.descriptor.shrinkage,
                seed=config.seed,
                dtype=dtype,
                known=known["banks"][str(level)] if known else None,
                cross_fit=cross_fit,
            )
            for level in progress(range(len(store.shapes) - 1), f"memory banks of {name}", unit="bank")
        }
        embeddings = np.stack([cached(store, index).embedding for index in range(count)])
        prototypes = embeddings[farthest_points(embeddings, _PROTOTYPES)]
        prototypes = np.vstack([known["prototypes"], prototypes]) if known else prototypes
        scores = np.empty((count * cross_fit, *store.shapes[0][:2]), np.float32)

        def score(fold: int) -> None:
            others = {level: bank.without(fold) for level, bank in banks.items()}
            scorer = ClosedFormHead(config, {name: {"banks": others}}).scorer(name)
            for index in range(fold, count, FOLDS):
                scores[index] = scorer(cached(store, index).grids)

        folds = range(min(FOLDS, len(scores)))
        list(progress(devices.spread(score, folds), f"calibrating {name}", len(folds), "fold"))
    arrays = {"banks": {level: bank.arrays() for level, bank in banks.items()}, "prototypes": prototypes}
    return ClassFit(arrays, scores, embeddings, np.arange(len(scores)))
