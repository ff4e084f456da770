"""What fitting a class yields, by either method, and its calibration."""

from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from anomaly_jax import maps
from anomaly_jax.calibration import Calibration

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
