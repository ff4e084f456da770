"""What fitting a class yields, by either method, and its calibration."""

from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from anomaly_jax.models import maps
from anomaly_jax.models.calibration import Calibration

MIN_IMAGES = 4


def image_scores(
    patch_scores: np.ndarray, config: ConfigDict, ignored: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Each image's raw score, and the level of the pixels that make it."""
    scored = (maps.scored_map(x, config.map, 1.0, ignored) for x in patch_scores)
    scores, levels = np.array([(x.score, x.level) for x in scored], np.float64).reshape(-1, 2).T
    return scores, levels


class ClassFit(NamedTuple):
    """One class's part of a head, and what that makes of the class's training images."""

    arrays: dict[str, Any]
    patch_scores: np.ndarray
    embeddings: np.ndarray
    calibrates: np.ndarray
    """Whether each image's score counts towards the threshold. Such a score owes nothing to the image."""
    outlier: np.ndarray
    """Whether each image was left out of the bank."""

    def calibrate(
        self, config: ConfigDict, ignored: np.ndarray | None, rate: float, one_part: bool
    ) -> Calibration:
        scores, levels = image_scores(self.patch_scores[self.calibrates], config, ignored)
        return Calibration.fit(scores.tolist(), levels.tolist(), rate, one_part=one_part, robust=True)
