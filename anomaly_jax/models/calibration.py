"""Thresholds with a known false-alarm rate, from the scores of good images alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from types import ModuleType
from typing import Any

import numpy as np

from anomaly_jax.errors import UserError

_UPPER_QUANTILES = np.array([0.7, 0.75, 0.8, 0.85])
_NORMAL_UPPER_QUANTILES = np.array([NormalDist().inv_cdf(x) for x in _UPPER_QUANTILES])
_LEAST_DEVIATION = 0.02
"""Where good parts are almost identical, a score that is a few percent higher means nothing."""
_LEAST_DEVIATION_OF_FEW = 0.03
"""Few images often hold none of the rare poses, and then vary less than good parts really do."""
FEWEST_FOR_QUANTILES = 12
_MOST_DEFECTS = 0.06
"""The share of the training images that may be defects which are too faint to be left out."""
_MARGIN = 1.04
_TAIL_SHARE = 0.3
TAUGHT_SHARE = 1 / 3
"""The share of the false-alarm rate that a taught term may use. The other terms have the rest."""


def check_rate(rate: float) -> None:
    if not 0 < rate < 1:
        raise UserError(f"the false-alarm rate is a fraction between 0 and 1, such as 0.02, not {rate}")


def images_needed(rate: float) -> int:
    """The fewest good images that support a false-alarm rate.

    >>> images_needed(0.02)
    49
    """
    return math.ceil(1 / rate - 1e-9) - 1


def _logs(scores: Sequence[float] | np.ndarray) -> np.ndarray:
    values = np.asarray(scores, np.float64)
    return np.log(values.clip(min=1e-3 * np.median(values) + 1e-30))


def _prediction_bound(centre: float, deviation: float, count: int, rate: float) -> float:
    """The score that a new draw exceeds at `rate`, if log scores are normal, as fitted to `count`."""
    from scipy.special import stdtrit  # slow to import

    return float(np.exp(centre + stdtrit(count - 1, 1 - rate) * deviation * math.sqrt(1 + 1 / count)))


def fit_upper_half(scores: Sequence[float] | np.ndarray) -> tuple[float, float]:
    """The mean and deviation of a normal distribution that fits the log scores above their median.

    It depends neither on the highest 15% of the scores, which may be those of defects, nor on the low ones.
    """
    logs = _logs(scores)
    centre = float(np.median(logs))
    deviation = (np.quantile(logs, _UPPER_QUANTILES) - centre).sum() / _NORMAL_UPPER_QUANTILES.sum()
    return centre, max(float(deviation), _LEAST_DEVIATION)


def _conformal(ordered: np.ndarray, rate: float) -> float:
    """A new score is as likely to fall in any of the n + 1 gaps between n others."""
    return float(ordered[-max(1, math.floor(rate * (len(ordered) + 1) + 1e-9))])


def _interpolated(ordered: np.ndarray, rate: float) -> float:
    """Like `_conformal`, but between two scores. Rounding the rank up would waste up to half of the rate."""
    return float(np.quantile(ordered, 1 - rate, method="weibull"))


def _ceiling(ordered: np.ndarray, rate: float) -> float:
    """The highest threshold that the main body of the scores can justify. It is the highest of three."""
    fitted = *fit_upper_half(ordered), len(ordered)
    body = ordered[ordered <= max(_prediction_bound(*fitted, rate / 20), np.median(ordered))]
    # Where many images have high scores, those are no mistakes.
    rank = math.floor(min(4 * rate, rate + _MOST_DEFECTS, 0.999) * (len(ordered) + 1) + 1e-9)
    return max(_prediction_bound(*fitted, rate / 2), _interpolated(body, rate), float(ordered[-max(3, rank)]))


def threshold_for(scores: Sequence[float], rate: float, *, robust: bool = False) -> float:
    """The score that a new good image exceeds at about `rate`.

    It is the score of the right rank. With too few scores for the rate, it comes from a log-normal
    distribution that is fitted to them.

    Args:
        robust: whether a few of the scores may be those of faint defects, which must not lift it.
            The rank is then not rounded, either.

    >>> threshold_for(range(1, 10), rate=0.2)
    8.0
    """
    ordered = np.sort(np.asarray(scores, np.float64))
    threshold = (_interpolated if robust else _conformal)(ordered, rate)
    if len(ordered) < images_needed(rate):
        logs = _logs(ordered)
        threshold = max(threshold, _prediction_bound(logs.mean(), logs.std(ddof=1), len(logs), rate))
    if robust and len(ordered) >= FEWEST_FOR_QUANTILES:
        threshold = min(threshold, _ceiling(ordered, rate))
    if robust and len(ordered) < images_needed(rate):
        centre = float(np.median(_logs(ordered)))
        return max(threshold, _prediction_bound(centre, _LEAST_DEVIATION_OF_FEW, len(ordered), rate))
    return threshold


def tail_threshold(scores: Sequence[float] | np.ndarray, rate: float) -> float:
    """Like `threshold_for`, for scores whose highest logs have a long, exponential tail.

    >>> round(math.log(tail_threshold(np.exp([0, 0, 0, 0, 0, 0, 1, 2, 3, 4]), rate=0.3 / math.e)), 6)
    3.0
    """
    logs = np.sort(_logs(scores))
    count = min(max(3, int(_TAIL_SHARE * len(logs))), len(logs) - 1)
    start, excess = logs[-count - 1], logs[-count:] - logs[-count - 1]
    return float(np.exp(start + excess.mean() * math.log(count / len(logs) / rate)))


def joint_score(untaught: Any, taught: Any, library: ModuleType = np) -> Any:
    """The score with a taught term. Two signs of a defect count for more than the stronger one alone.

    Args:
        library: NumPy, or JAX's version of it.

    >>> np.log(joint_score(np.exp([0.3, 0.3, -0.1]), np.exp([0.4, -0.4, -0.2]))).round(6).tolist()
    [0.5, 0.3, -0.1]
    """
    first, second = (library.log(library.maximum(value, 1)) for value in (untaught, taught))
    both = library.exp(library.sqrt(first**2 + second**2))
    return library.where(first * second > 0, both, library.maximum(untaught, taught))


def _clear_of_ties(scores: Sequence[float], rate: float, robust: bool) -> float:
    """Where most good scores are equal, as in a still scene, rounding must not lift them all over it."""
    usual = float(np.median(scores))
    higher = [float(score) for score in scores if score > usual * (1 + 1e-4)]
    if len(higher) >= len(scores) // 4 and higher:
        return threshold_for(scores, rate, robust=robust)
    least = min([1.5 * usual, *higher]) if rate < 0.25 else 0
    return max(threshold_for(scores, rate), least)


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
    one_part: bool = False
    """Whether the images all show the same physical part, and so say nothing about other parts."""
    robust: bool = False
    """Whether the highest scores are doubted, as `threshold_for` describes."""
    close_outliers: int = 0
    """How many parts were left out although they only just count as outliers."""
    taught_scores: Sequence[float] = ()
    """The sorted values of the taught term on good images, each from a term that was fitted without it."""
    example_scores: Sequence[float] = ()
    """The score of each taught defect, or a lower bound."""
    held_out_scores: Sequence[float] = ()
    """The same from a model that was taught only the other defects."""

    @classmethod
    def fit(
        cls,
        scores: Sequence[float] | np.ndarray,
        pixel_scores: Sequence[float] | np.ndarray,
        rate: float,
        *,
        one_part: bool = False,
        robust: bool = False,
        close_outliers: int = 0,
    ) -> "Calibration":
        """From the raw scores of at least two good images, each of a different part."""
        scale = float(np.median(scores))
        if not (np.isfinite(scores).all() and scale > 0):
            raise UserError("good images score zero or NaN: they are all alike, or the model has collapsed")
        # Sorted, they no longer say which image had which score.
        image, pixel = (sorted(float(x) / scale for x in xs) for xs in (scores, pixel_scores))
        unset = cls(scale, image, pixel, math.nan, math.nan, None, one_part, robust, close_outliers)
        return unset.at_rate(rate)

    def _margin(self, rate: float) -> float:
        """Close outliers may be good parts. If their like would use up half of the rate, make room."""
        share = self.close_outliers / (self.close_outliers + len(self.scores))
        return _MARGIN if share >= rate / 2 else 1

    def untaught_threshold(self, rate: float) -> float:
        """The score that good images exceed at `rate`, leaving a taught term aside."""
        return _clear_of_ties(self.scores, rate, self.robust) * self._margin(rate)

    def at_rate(self, rate: float) -> "Calibration":
        check_rate(rate)
        threshold = self.untaught_threshold(rate)
        if self.taught_scores:
            taught = tail_threshold(self.taught_scores, TAUGHT_SHARE * rate)
            threshold = max(self.untaught_threshold((1 - TAUGHT_SHARE) * rate), taught)
        pixel_threshold = min(threshold, _clear_of_ties(self.pixel_scores, rate, self.robust))
        return replace(self, threshold=threshold, pixel_threshold=pixel_threshold, rate=rate)

    def with_lessons_of(self, earlier: "Calibration") -> "Calibration":
        """A new calibration of a class, with what an earlier one knew of its taught term."""
        kept = replace(self, taught_scores=earlier.taught_scores)
        return kept.at_rate(self.rate) if self.rate else kept

    def at_threshold(self, threshold: float) -> "Calibration":
        """With a chosen threshold. The pixel threshold keeps its usual proportion to it."""
        if not 0 < threshold < math.inf:
            raise UserError(
                f"a threshold is a positive number, where 1 is a typical good image, not {threshold}"
            )
        proportion = min(1.0, float(np.median(self.pixel_scores) / np.median(self.scores)))
        return replace(self, threshold=threshold, pixel_threshold=threshold * proportion, rate=None)

    @property
    def good_scores(self) -> Sequence[float]:
        """The scores of good images, with a taught term too.

        That term was calibrated on other images. So the worse of two cases is taken: it alarms on the
        images that the other terms let pass, or it is independent of them.
        """
        if not self.taught_scores:
            return self.scores
        places = (np.arange(len(self.scores)) + 0.5) / len(self.scores)
        taught = np.quantile(self.taught_scores, 1 - places)
        cases = (
            joint_score(self.scores, taught),
            joint_score(self.scores, np.random.default_rng(0).permutation(taught)),
        )
        return np.sort(cases, axis=1).max(axis=0).tolist()

    @property
    def count(self) -> int:
        """How many good inputs it was fitted to."""
        return len(self.scores)

    @property
    def passing_examples(self) -> int:
        """How many of the taught defects would pass."""
        return sum(score <= self.threshold for score in self.example_scores)

    @property
    def supported_rate(self) -> float:
        """The bound on the false-alarm rate that the good images give for this threshold."""
        if self.one_part:
            return 0.5
        return (1 + sum(score > self.threshold for score in self.good_scores)) / (1 + len(self.scores))

    def describe(self, unit: str = "images") -> str:
        text = f"threshold {self.threshold:.3f}; its {len(self.scores)} calibration {unit} "
        if self.one_part:
            return text + "seem to show one and the same part, so other good parts may all raise an alarm"
        text += f"support a false-alarm rate of {self.supported_rate:.1%}"
        if self.rate and len(self.scores) < images_needed(self.rate):
            text += (
                f" ({100 * self.rate:g}% needs {images_needed(self.rate)}, so the threshold is only an "
                "estimate, and the real rate may be higher or lower)"
            )
        if self.rate and self._margin(self.rate) > 1:
            text += (
                f". The threshold is {_MARGIN - 1:.0%} higher, because some images that were left out may be "
                "good parts. If they are defects, remove them and train again"
            )
        return text
