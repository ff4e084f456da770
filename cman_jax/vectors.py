"""CMAN on a user's own feature vectors."""

import hashlib
import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from anomaly_jax.config import load_config
from anomaly_jax.data.tiling import InputSpec
from anomaly_jax.errors import UserError
from anomaly_jax.models.base_model import ProductClass
from anomaly_jax.models.calibration import best_threshold
from anomaly_jax.models.prediction import Prediction, check_finite
from anomaly_jax.training.run import fingerprint, model_of
from anomaly_jax.training.workdir import CHECKPOINTS
from cman_jax.core import MIN_SAMPLES, CmanModel, fit_calibrated
from cman_jax.scoring import distinct_rows
from cman_jax.screening import find_outliers

log = logging.getLogger(__name__)

_NAME = "vectors"


def _as_rows(vectors: Any, width: int | None = None) -> np.ndarray:
    try:
        rows = np.atleast_2d(np.asarray(vectors, np.float32))
    except (TypeError, ValueError) as error:
        raise UserError(f"this model reads feature vectors, as an array of numbers ({error})") from error
    if rows.ndim != 2 or not rows.shape[1] or width not in (None, rows.shape[1]):
        raise UserError(f"expected vectors of the shape (n, {width or 'features'}), not {rows.shape}")
    if not (finite := np.isfinite(rows).all(axis=1)).all():
        raise UserError(f"vector {finite.argmin()} holds NaN or infinity")
    return rows


class VectorModel(CmanModel):
    """Its predictions' maps are one row, with each feature's share of the reconstruction term."""

    unit = "vectors"

    def stream(self, vectors: Any) -> Iterator[Prediction]:
        """A verdict for each row of an array, in order."""
        rows = _as_rows(vectors, self.input_spec.width)
        calibration = self.classes[_NAME].calibration
        thresholds = (calibration.threshold,) * 2
        gain = self.arrays["weights"]["reconstruction"] / calibration.scale
        for start in range(0, len(rows), 1024):
            some = rows[start : start + 1024]
            seen = self.core(some)
            shares = (np.float32(gain) * seen.weighted_error * (some - seen.x_hat))[:, None]
            for terms, share, x_hat in zip(self.calibrated(seen.terms), shares, seen.x_hat, strict=True):
                check_finite(score := sum(terms.values()), None)
                yield Prediction(
                    score, *thresholds, _NAME, share.shape, share, terms=terms, reconstruction=x_hat
                )

    def predict(self, vectors: Any) -> list[Prediction]:
        """The verdicts of `stream`, as a list."""
        return list(self.stream(vectors))

    def fit_thresholds(self, data: Any) -> dict[str, float]:
        """From an array of anomalous vectors."""
        scores = [verdict.score for verdict in self.stream(data)]
        return {_NAME: best_threshold(self.classes[_NAME].calibration.scores, scores)}


def _train(config: ConfigDict, rows: np.ndarray, run: str, workdir: Path | None) -> VectorModel:
    groups = np.arange(len(rows))
    if (outlier := find_outliers(rows, groups, config.seed)).any():
        log.warning("Leaving out %d vectors that are clearly unlike the others", outlier.sum())
    fit = fit_calibrated(config, rows[~outlier], groups[~outlier], workdir and workdir / CHECKPOINTS)
    return VectorModel(
        config, InputSpec(1, rows.shape[1], 1), {_NAME: ProductClass(fit.calibration)}, fit.arrays, run
    )


def fit_vectors(
    config: ConfigDict, vectors: Any, workdir: Path | None = None, overwrite: bool = False
) -> VectorModel:
    """Copies are dropped: each would vouch for the other in calibration."""
    config = load_config(config, {"input": "vectors", "weights": ""})
    rows = _as_rows(vectors)
    rows = distinct_rows(rows)
    if len(rows) < MIN_SAMPLES:
        raise UserError(f"training needs at least {MIN_SAMPLES} different good vectors, and has {len(rows)}")
    run = fingerprint(config, f"{rows.shape}{hashlib.sha256(rows.data).hexdigest()}")
    with model_of(VectorModel, partial(_train, config, rows, run), run, workdir, overwrite) as model:
        return model
