"""Notices that the scores of good parts have moved away from those of the calibration.

It is a two-sided CUSUM test on the log scores.
"""

import math

import numpy as np

from anomaly_jax.models.calibration import Calibration

SHIFT = math.log(1.07)
"""The shift that it is tuned to find."""
_PARTS_BETWEEN_ALARMS = 60_000
"""For each side, if the usual level were known exactly."""
_NEAR_MISS = 1.15
"""After a shift, good parts cross the threshold. So scores up to this multiple of it still count."""
_SETTLING_PARTS = 1000
_LOWEST_LEVEL, _HIGHEST_LEVEL = -0.05, 0.02
"""A calibration's own level is uncertain, and a little too high. The first parts correct it by this much."""
_LEAST_DEVIATION = 0.02


class DriftMonitor:
    """Watches one class."""

    def __init__(self, calibration: Calibration) -> None:
        self._limit = _NEAR_MISS * calibration.threshold
        logs = np.log([max(score, 1e-3) for score in calibration.good_scores if score <= self._limit] or [1])
        self._calibrated, self._level = float(logs.mean()), float(logs.mean())
        self._variance = float(logs.var())
        # The calibration counts as this many parts of the line.
        self._weight, self._seen = min(len(logs), 30), 0
        self._sums = {"higher": 0.0, "lower": 0.0}
        self.direction = ""
        """"higher" or "lower" while the scores are drifting."""

    def _settle(self, value: float) -> None:
        self._seen += 1
        share, offset = 1 / (self._weight + self._seen), value - self._level
        self._variance += share * (offset**2 - self._variance)
        low, high = self._calibrated + _LOWEST_LEVEL, self._calibrated + _HIGHEST_LEVEL
        self._level = min(max(self._level + share * offset, low), high)

    def _alarm_level(self) -> float:
        """From Siegmund's approximation of the run length."""
        variance, slack = max(self._variance, _LEAST_DEVIATION**2), SHIFT / 2
        level = variance / (2 * slack) * math.log(2 + _PARTS_BETWEEN_ALARMS * 2 * slack**2 / variance)
        # However steady the scores are, a few faint defects in a row are no drift.
        return max(level, 3 * (math.log(self._limit) - self._level))

    def add(self, score: float) -> None:
        if score > self._limit:
            return
        value, alarm_level = math.log(max(score, 1e-3)), self._alarm_level()
        for direction, sign in (("higher", 1), ("lower", -1)):
            total = self._sums[direction] + sign * (value - self._level) - SHIFT / 2
            self._sums[direction] = min(max(total, 0), alarm_level)
            if total > alarm_level:
                self.direction = direction
        if self.direction and not self._sums[self.direction]:
            self.direction = ""
        if self._seen < _SETTLING_PARTS and not self.direction:
            self._settle(value)
