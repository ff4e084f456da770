"""Thresholds for video, in which neighbouring frames are not independent samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float

from anomaly_jax.models.calibration import Calibration, check_rate
from anomaly_jax.models.events import MIN_SECONDS, PAUSE_SECONDS

_HIGH = 0.1
"""The share of the frames that count as high-scoring."""
_KEPT_SCORES = 2000
_SPREAD = 0.5
"""How far the logs of high scores reach in long footage. Short footage would underestimate it."""
_ENOUGH_ALARMS = 3
"""The footage should be long enough for so many independent false alarms."""
_LEVELS = 80
_SUSPECT_BLOCKS, _SUSPECT_SHARE, _SUSPECT_FACTOR = 40, 0.2, 2.0
"""A suspect frame scores so many times higher than all but this share of the blocks of the footage."""
_AROUND_FRAMES, _MOST_EPISODES, _MOST_SUSPECT = 15, 4, 0.3

Series = Float[np.ndarray, " frames"]


def _interval(seconds: Series) -> float:
    """The mean time from frame to frame, without the gaps where footage was left out."""
    steps = np.diff(seconds)
    return float(steps[steps <= 4 * np.median(steps[steps > 0])].mean())


def count_events(
    seconds: Series, alarms: Bool[np.ndarray, " frames"], min_seconds: float = MIN_SECONDS
) -> int:
    """As `EventTracker` joins them, for evenly spaced frames.

    >>> count_events(np.arange(9.0), np.array([1, 0, 1, 0, 0, 0, 1, 1, 0], bool), min_seconds=2)
    2
    """
    times, interval = seconds[alarms], _interval(seconds)
    lengths = np.bincount(np.cumsum(np.diff(times, prepend=times[:1]) > PAUSE_SECONDS + interval))
    return int(np.count_nonzero(lengths * interval >= max(min_seconds - 1e-4, 1e-9)))


def count_independent(seconds: Series, scores: Series) -> float:
    """How many independent samples the frames are worth. High scores that come together count once."""
    episodes = count_events(seconds, scores >= np.quantile(scores, 1 - _HIGH), min_seconds=0)
    return min(episodes / _HIGH, len(scores))


def suspect_frames(scores: Series) -> Bool[np.ndarray, " frames"]:
    """A few stretches that score far above the rest. What is rare, but comes again and again, is normal."""
    from scipy import ndimage  # slow to import

    blocks = np.arange(len(scores)) * min(_SUSPECT_BLOCKS, len(scores) // 8) // len(scores)
    peaks = np.array([np.quantile(scores[blocks == block], 0.9) for block in range(blocks[-1] + 1)])
    level = _SUSPECT_FACTOR * np.quantile(peaks, 1 - _SUSPECT_SHARE, method="lower")
    near_high = ndimage.maximum_filter1d(scores > level, 2 * _AROUND_FRAMES + 1)
    return near_high & (ndimage.label(near_high)[1] <= _MOST_EPISODES) & (near_high.mean() < _MOST_SUSPECT)


def _duration(seconds: float) -> str:
    """
    >>> _duration(23), _duration(400), _duration(21600)
    ('23 s', '7 minutes', '6.0 hours')
    """
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.1f} hours"


@dataclass(frozen=True)
class VideoCalibration(Calibration):
    """Its `scores` are evenly spaced quantiles of those of its frames."""

    frames: int = 0
    seconds: float = 0
    independent: float = 0
    """How many independent samples the frames are worth. If it is 0, each counts as one."""
    margin: float = 1
    """A factor on the threshold of every rate."""
    events: Sequence[Sequence[float]] = ()
    """Rising thresholds, each with the number of events that it gives on those frames."""

    @classmethod
    def of_footage(cls, seconds: Series, scores: Series, rate: float) -> "VideoCalibration":
        """From the raw scores of normal frames that the model had not seen.

        Args:
            seconds: the time of each frame. The videos follow each other.
        """
        ranks = np.linspace(0, len(scores) - 1, min(len(scores), _KEPT_SCORES)).round().astype(int)
        plain = Calibration.fit(np.sort(scores)[ranks], np.sort(scores)[ranks], rate)
        levels = np.geomspace(1, 1.001 * plain.scores[-1], _LEVELS)
        return cls(
            **vars(plain),
            frames=len(scores),
            seconds=len(scores) * _interval(seconds),
            independent=count_independent(seconds, scores),
            events=[[float(x), count_events(seconds, scores > x * plain.scale)] for x in levels],
        ).at_rate(rate)

    def at_rate(self, rate: float) -> "VideoCalibration":
        """The score of that rank, raised by its standard error, which is large if the footage is short."""
        check_rate(rate)
        error = _SPREAD / math.sqrt(self.independent * rate) if self.independent else 0
        threshold = self.margin * math.exp(error) * self.untaught_threshold(rate)
        return replace(self, threshold=threshold, pixel_threshold=threshold, rate=rate)

    def at_least(self, threshold: float) -> "VideoCalibration":
        """With a margin that lifts it to this threshold. Other rates get the same margin."""
        assert self.rate
        return replace(self, margin=self.margin * max(1, threshold / self.threshold)).at_rate(self.rate)

    @property
    def count(self) -> int:
        return self.frames or len(self.scores)

    @property
    def supported_rate(self) -> float:
        if not self.independent:
            return super().supported_rate
        share = float(np.mean(np.array(self.scores) > self.threshold))
        return (1 + share * self.independent) / (1 + self.independent)

    @property
    def events_an_hour(self) -> float:
        """The false events to expect. One is added to the count, so that short footage promises little."""
        levels, counts = np.transpose(self.events)
        return float(3600 * (1 + np.interp(self.threshold, levels, counts)) / self.seconds)

    def describe(self, unit: str = "frames") -> str:
        if not self.independent:
            return super().describe(unit)
        text = (
            f"threshold {self.threshold:.3f}; its {_duration(self.seconds)} of calibration footage are worth "
            f"{self.independent:.0f} independent frames, and support a false-alarm rate of "
            f"{self.supported_rate:.1%} of the frames. "
            f"Expect about {self.events_an_hour:.0f} false events an hour"
        )
        if self.rate and (factor := _ENOUGH_ALARMS / (self.rate * self.independent)) > 1:
            text += (
                f". The footage is short for {100 * self.rate:g}%, so the threshold is high, and may miss "
                f"events. Record at least {_duration(self.seconds * (factor - 1))} more"
            )
        return text
