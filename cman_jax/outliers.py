"""CMAN as a scikit-learn outlier detector."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, OutlierMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from anomaly_jax.training.run import run
from cman_jax.core import MIN_SAMPLES
from cman_jax.settings import SCHEMA
from cman_jax.vectors import vector_task


class CMAN(OutlierMixin, BaseEstimator):
    """Learns from good feature vectors, and calls new ones inliers (1) or outliers (-1).

    Args:
        false_alarm_rate: the share of new good vectors that may be called outliers.
        config: the name of a shipped config, or a config file.
        changes: other settings of the config, such as `{"num_epochs": 40}`.
        random_state: the seed.

    Attributes:
        model_: the trained model, which can be saved, and gives both terms of each score.
        offset_: `decision_function` is `score_samples` minus this.
    """

    def __init__(
        self,
        false_alarm_rate: float = 0.02,
        config: str = "cman_images",
        changes: dict[str, object] | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.false_alarm_rate, self.config = false_alarm_rate, config
        self.changes, self.random_state = changes, random_state

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Trains the model and calibrates its threshold.

        Args:
            X: good vectors, of the shape (n, features).
            y: ignored.

        Returns:
            This estimator.
        """
        rows = validate_data(self, X, dtype=np.float32, ensure_min_samples=MIN_SAMPLES)
        seed = self.random_state
        seed = seed if isinstance(seed, int) else check_random_state(seed).randint(2**31 - 1)
        changes = {"false_alarm_rate": self.false_alarm_rate, "seed": seed, **(self.changes or {})}
        self.model_ = run(vector_task(SCHEMA.configure(self.config, changes), rows), None).model
        [product] = self.model_.classes.values()
        self.offset_ = -product.calibration.threshold
        return self

    def score_samples(self, X: ArrayLike) -> np.ndarray:
        """Scores vectors, with scikit-learn's sign.

        Args:
            X: vectors, of the shape (n, features).

        Returns:
            A score for each vector. Lower is more abnormal, and a typical good vector has -1.
        """
        check_is_fitted(self)
        rows = validate_data(self, X, dtype=np.float32, reset=False)
        return -np.array([verdict.score for verdict in self.model_.stream(rows)])

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """Compares the scores with the threshold.

        Args:
            X: vectors, of the shape (n, features).

        Returns:
            A value for each vector, which is negative for outliers.
        """
        return self.score_samples(X) - self.offset_

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Classifies vectors.

        Args:
            X: vectors, of the shape (n, features).

        Returns:
            1 for each inlier, and -1 for each outlier.
        """
        return np.where(self.decision_function(X) < 0, -1, 1)
