"""A video's score over time, in memory that does not grow with its length."""

from typing import TypedDict

import numpy as np

from anomaly_jax.data.video.footage_stats import runs
from anomaly_jax.report.moments import Moment

_POINTS = 1000


class TimelinePlot(TypedDict):
    """What the page draws for one video. It can be stored as JSON."""

    name: str
    frames: int
    span: int
    """The number of frames that one peak covers."""
    peaks: list[float]
    times: list[float]
    """The second at which each peak's frames begin, and then the time of the last frame."""
    threshold: float
    labelled: list[tuple[int, int]]
    """The start and the exclusive end of each run of frames that are labelled anomalous."""
    events: list[tuple[float, float, float, str]]
    """The start and the end in seconds, the score and the kind."""
    event_rule: tuple[float, float]
    """The pause that ends an event, and the shortest duration of one."""
    moments: list[Moment]


class Timeline:
    """Keeps the highest score of each span of frames, so that no alarm is lost as the spans widen."""

    def __init__(self, name: str, threshold: float) -> None:
        self._name, self._threshold = name, threshold
        self._peaks: list[float] = []
        self._times: list[float] = []
        self._span, self._frames, self._seconds = 1, 0, 0.0

    def add(self, score: float, seconds: float) -> None:
        if self._frames == _POINTS * self._span:
            self._peaks = np.reshape(self._peaks, (-1, 2)).max(axis=1).tolist()
            self._times, self._span = self._times[::2], 2 * self._span
        if not self._frames % self._span:
            self._times.append(seconds)
        self._peaks.append(max(score, self._peaks.pop()) if self._frames % self._span else score)
        self._frames, self._seconds = self._frames + 1, seconds

    def plot(self, labels: np.ndarray | None = None) -> TimelinePlot:
        """The plot of the frames so far. `labels` says whether each frame is anomalous."""
        return {
            "name": self._name,
            "frames": self._frames,
            "span": self._span,
            "peaks": list(self._peaks),
            "times": [*self._times, self._seconds],
            "threshold": self._threshold,
            "labelled": [] if labels is None else runs(labels),
            "events": [],
            "event_rule": (0, 0),
            "moments": [],
        }
