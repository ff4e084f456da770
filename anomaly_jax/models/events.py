"""Verdicts on frames, and the events that they add up to."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from anomaly_jax.models.prediction import Prediction

_PAUSE = 5
"""The normal frames in a row that end an event."""


@dataclass(frozen=True, eq=False)
class FramePrediction(Prediction):
    frame: int = 0
    """Its number in its video, from 0."""


class Event(NamedTuple):
    """Anomalous frames in a row, but for short pauses."""

    path: str | None
    start: int
    end: int
    """The last anomalous frame."""
    peak: int
    """The frame with the highest score."""
    score: float
    box: tuple[int, int, int, int]
    """The worst region of that frame: left, top, right and bottom, in its own pixels."""


def events(verdicts: Iterable[FramePrediction]) -> Iterator[Event]:
    """Each event, five frames after it ends. The verdicts may be live, or those of several videos."""
    start = end = 0
    peak: FramePrediction | None = None

    def finished(peak: FramePrediction) -> Event:
        return Event(peak.path, start, end, peak.frame, peak.score, peak.regions[0].box)

    for verdict in verdicts:
        if peak and (verdict.frame <= end or (verdict.frame - end >= _PAUSE and not verdict.anomalous)):
            yield finished(peak)
            peak = None
        if verdict.anomalous:
            start, end = start if peak else verdict.frame, verdict.frame
            peak = peak if peak and peak.score >= verdict.score else verdict
    if peak:
        yield finished(peak)
