"""CMAN on a user's own feature vectors."""

import hashlib
import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict
from numpy.typing import ArrayLike

from anomaly_jax.config import load_config
from anomaly_jax.data.tiling import InputSpec
from anomaly_jax.errors import UserError
from anomaly_jax.models.base_model import ProductClass
from anomaly_jax.models.calibration import Calibration
from anomaly_jax.models.prediction import Prediction, check_finite
from anomaly_jax.models.trade_off import Labelled
from anomaly_jax.training.run import Task
from anomaly_jax.training.workdir import CHECKPOINTS
from cman_jax.core import MIN_SAMPLES, fit_and_score
from cman_jax.model import CmanModel
from cman_jax.scoring import distinct_rows
from cman_jax.screening import find_outliers
from cman_jax.settings import SCHEMA

log = logging.getLogger(__name__)

_NAME = "vectors"


def _as_rows(vectors: ArrayLike, width: int | None = None) -> np.ndarray:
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
    """A model of feature vectors. A map is one row, with each feature's share of the reconstruction term."""

    unit = "vectors"

    def stream(self, vectors: ArrayLike) -> Iterator[Prediction]:
        """Scores vectors a few at a time.

        Args:
            vectors: an array of the shape (n, features).

        Returns:
            A verdict for each row, in order.
        """
        rows, calibration = _as_rows(vectors, self.input_spec.width), self.product.calibration
        gain = np.float32(self.state.weights["reconstruction"] / calibration.scale)
        for start in range(0, len(rows), 1024):
            some = rows[start : start + 1024]
            scores = self.scorer(some)
            calibrated = self.calibrated(scores.terms)
            shares = (gain * scores.weighted_error * (some - scores.x_hat))[:, None]
            for index, (share, x_hat) in enumerate(zip(shares, scores.x_hat, strict=True)):
                terms = {name: float(values[index]) for name, values in calibrated.items()}
                check_finite(score := sum(terms.values()), None)
                yield Prediction(
                    score=score,
                    threshold=calibration.threshold,
                    pixel_threshold=calibration.threshold,
                    class_name=_NAME,
                    size=share.shape,
                    map_source=share,
                    terms=terms,
                    reconstruction=x_hat,
                )

    def predict(self, vectors: ArrayLike) -> list[Prediction]:
        """Scores vectors.

        Args:
            vectors: an array of the shape (n, features).

        Returns:
            A list with a verdict for each row, in order.
        """
        return list(self.stream(vectors))

    def labelled_scores(self, data: ArrayLike) -> dict[str, Labelled]:
        """Takes an array of anomalous vectors."""
        return {_NAME: Labelled(defective=[verdict.score for verdict in self.stream(data)])}


def _train(config: ConfigDict, rows: np.ndarray, run: str, workdir: Path | None) -> VectorModel:
    groups = np.arange(len(rows))
    if (outlier := find_outliers(rows, groups, config.seed)).any():
        log.warning("Leaving out %d vectors that are clearly unlike the others", outlier.sum())
    fit = fit_and_score(config, rows[~outlier], groups[~outlier], workdir and workdir / CHECKPOINTS)
    scores = fit.scores[fit.calibrates]
    product = ProductClass(Calibration.fit(scores, scores, config.false_alarm_rate), None)
    return VectorModel(config, InputSpec(1, rows.shape[1], 1), {_NAME: product}, fit.state, run)


def vector_task(config: ConfigDict, vectors: ArrayLike) -> Task[VectorModel]:
    """The task of training on vectors. Copies are dropped, because they would make the threshold too low."""
    config = SCHEMA.complete(load_config(config, {"input": "vectors"})).lock()
    rows = distinct_rows(_as_rows(vectors))
    if len(rows) < MIN_SAMPLES:
        raise UserError(f"training needs at least {MIN_SAMPLES} different good vectors, and has {len(rows)}")
    digest = f"{rows.shape}{hashlib.sha256(rows.data).hexdigest()}"
    return Task(VectorModel, config, digest, partial(_train, config, rows))
