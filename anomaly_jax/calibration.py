"""Thresholds with a known false-alarm rate, from the scores of good images alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from anomaly_jax.errors import UserError


def check_rate(rate: float) -> None:
    if not 0 < rate < 1:
        raise UserError(f"the false-alarm rate is a fraction between 0 and 1, such as 0.02, not {rate}")


def images_needed(rate: float) -> int:
    """The fewest good images that support a false-alarm rate.

    >>> images_needed(0.02)
    49
    """
    return math.ceil(1 / rate - 1e-9) - 1


def threshold_for(scores: Sequence[float], rate: float) -> float:
    """The score that a new good image exceeds with a probability of at most `rate`.

    A new score is as likely to fall in any of the n + 1 gaps between n others. With too few scores
    for that argument, the threshold is their maximum or, if higher, the prediction bound of a
    log-normal distribution fitted to them.

    >>> threshold_for(range(1, 10), rate=0.2)
    8.0
    """
    ordered, n = np.sort(np.asarray(scores, np.float64)), len(scores)
    if n >= images_needed(rate):
        return float(ordered[n - max(1, math.floor(rate * (n + 1) + 1e-9))])
    from scipy.special import stdtrit  # slow to import

    logs = np.log(ordered.clip(min=1e-3 * np.median(ordered)))
    bound = logs.mean() + stdtrit(n - 1, 1 - rate) * logs.std(ddof=1) * math.sqrt(1 + 1 / n)
    return float(max(ordered[-1], np.exp(bound)))


def _clear_of_ties(scores: Sequence[float], rate: float) -> float:
    """Where most good scores are equal, as in a still scene, rounding must not lift them all over it."""
    threshold, usual = threshold_for(scores, rate), float(np.median(scores))
    return 1.5 * usual if rate < 0.25 and threshold < usual * (1 + 1e-4) else threshold


def best_threshold(good: Sequence[float], defective: Sequence[float]) -> float:
    """The threshold with the most recall less false alarms, midway between two scores."""
    values = np.unique([*good, *defective])
    cuts = np.append((values[:-1] + values[1:]) / 2, values[-1])
    passed, missed = (np.searchsorted(np.sort(x), cuts, side="right") / len(x) for x in (good, defective))
    return float(cuts[np.argmax(passed - missed)])


@dataclass(frozen=True)
class Calibration:
    """One class's scale and thresholds. On every class's scale, 1 is a typical good image."""

    scale: float
    """The median raw score of good images that the model had not seen."""
    scores: Sequence[float]
    """Those images' scores, divided by `scale`."""
    pixel_scores: Sequence[float]
    """For each of them, the level that only the pixels which make its score reach."""
    threshold: float
    pixel_threshold: float
    rate: float | None
    """The false-alarm rate that was asked for, unless the threshold was chosen another way."""

    @classmethod
    def fit(cls, scores: Sequence[float], pixel_scores: Sequence[float], rate: float) -> "Calibration":
        """From the raw scores of at least two good images."""
        scale = float(np.median(scores))
        if not (np.isfinite(scores).all() and scale > 0):
            raise UserError("good images score zero or NaN: they are all alike, or the model has collapsed")
        # Sorted, they no longer say which image had which score.
        image, pixel = (sorted(float(x) / scale for x in xs) for xs in (scores, pixel_scores))
        return cls(scale, image, pixel, math.nan, math.nan, None).at_rate(rate)

    def at_rate(self, rate: float) -> "Calibration":
        check_rate(rate)
        threshold = _clear_of_ties(self.scores, rate)
        pixel_threshold = min(threshold, _clear_of_ties(self.pixel_scores, rate))
        return replace(self, threshold=threshold, pixel_threshold=pixel_threshold, rate=rate)

    def at_threshold(self, threshold: float) -> "Calibration":
        """With a chosen threshold. The pixel threshold keeps its usual proportion to it."""
        if not 0 < threshold < math.inf:
            raise UserError(
                f"a threshold is a positive number, where 1 is a typical good image, not {threshold}"
            )
        proportion = min(1.0, float(np.median(self.pixel_scores) / np.median(self.scores)))
        return replace(self, threshold=threshold, pixel_threshold=threshold * proportion, rate=None)

    @property
    def supported_rate(self) -> float:
        """The bound on the false-alarm rate that the good images give for this threshold."""
        return (1 + sum(score > self.threshold for score in self.scores)) / (1 + len(self.scores))

    def describe(self, unit: str = "images") -> str:
        text = (
            f"threshold {self.threshold:.3f}; its {len(self.scores)} calibration {unit} "
            f"support a false-alarm rate of {self.supported_rate:.1%}"
        )
        if self.rate and len(self.scores) < images_needed(self.rate):
            text += f" ({100 * self.rate:g}% needs {images_needed(self.rate)}, so the threshold errs high)"
        return text
