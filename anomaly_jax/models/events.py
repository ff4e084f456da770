"""Verdicts on frames, and the events that they add up to."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from anomaly_jax.errors import UserError
from anomaly_jax.models.prediction import Prediction

PAUSE_SECONDS, MIN_SECONDS = 2.0, 0.3
MOTION, APPEARANCE = "motion", "appearance"
COVERED, BLURRED, MOVED, FROZEN = FAULTS = "camera covered", "camera blurred", "camera moved", "camera frozen"


@dataclass(frozen=True, eq=False)
class FramePrediction(Prediction):
    frame: int = 0
    """Its number in its video, from 0."""
    seconds: float = 0.0
    """Its time since the first frame."""
    kind: str = ""
    """Why it is anomalous, if it is: "motion", "appearance", or a fault such as "camera covered"."""

    @property
    def is_fault(self) -> bool:
        """Whether the camera itself is at fault."""
        return self.kind in FAULTS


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
    start_seconds: float
    end_seconds: float
    kind: str
    """That of most of its frames."""
    ongoing: bool = False
    """Whether it has only just started. The other fields then describe it so far."""

    def describe(self) -> str:
        """One line for a log."""
        start, end = clock_time(self.start_seconds), clock_time(self.end_seconds)
        when = f"since {start}" if self.ongoing else f"from {start} to {end}"
        return f"{self.kind.capitalize()} {when}, with a score of {self.score:.2f}"


def clock_time(seconds: float) -> str:
    """Hours, minutes and seconds.

    >>> clock_time(3725.26)
    '1:02:05.3'
    """
    minutes, tenths = divmod(round(10 * seconds), 600)
    return f"{minutes // 60}:{minutes % 60:02}:{tenths / 10:04.1f}"


class _Alarms:
    """The anomalous frames of what may become an event."""

    def __init__(self, first: FramePrediction) -> None:
        self.start, self.start_seconds = first.frame, first.seconds
        self.peak = self.last = first
        self.seconds, self.kinds, self.is_announced = 0.0, Counter[str](), False

    def add(self, verdict: FramePrediction, seconds: float) -> None:
        self.peak, self.last = verdict if verdict.score > self.peak.score else self.peak, verdict
        self.seconds += seconds
        self.kinds[verdict.kind] += 1

    def event(self, *, ongoing: bool) -> Event:
        peak, last, [(kind, _)] = self.peak, self.last, self.kinds.most_common(1)
        frames = self.start, last.frame, peak.frame
        box = peak.regions[0].box
        return Event(peak.path, *frames, peak.score, box, self.start_seconds, last.seconds, kind, ongoing)


class EventTracker:
    """Joins anomalous frames into events. A fault of the camera is never joined with what the camera saw.

    Args:
        pause_seconds: so long a time without an anomalous frame ends an event.
        min_seconds: the anomalous frames of an event last at least this long together.
    """

    def __init__(self, pause_seconds: float = PAUSE_SECONDS, min_seconds: float = MIN_SECONDS) -> None:
        if not (0 <= pause_seconds < math.inf and 0 <= min_seconds < math.inf):
            raise UserError("the pause and the shortest duration of an event are seconds, from 0 up")
        self.pause_seconds, self.min_seconds = pause_seconds, min_seconds
        self._open: dict[bool, _Alarms] = {}
        self._frame, self._seconds = -1, 0.0

    def _close(self, is_fault: bool) -> list[Event]:
        alarms = self._open.pop(is_fault)
        return [alarms.event(ongoing=False)] if alarms.is_announced else []

    def finish(self) -> list[Event]:
        """The events that the end of a video ends."""
        return [event for is_fault in list(self._open) for event in self._close(is_fault)]

    def add(self, verdict: FramePrediction) -> list[Event]:
        """The events that start or end with this verdict."""
        is_next_video = verdict.frame <= self._frame
        changes = self.finish() if is_next_video else []
        interval = 0 if is_next_video or self._frame < 0 else verdict.seconds - self._seconds
        self._frame, self._seconds = verdict.frame, verdict.seconds
        if verdict.anomalous:
            alarms = self._open.setdefault(verdict.is_fault, _Alarms(verdict))
            alarms.add(verdict, interval)
            if not alarms.is_announced and alarms.seconds >= self.min_seconds - 1e-4:
                alarms.is_announced = True
                changes.append(alarms.event(ongoing=True))
        for is_fault, alarms in list(self._open.items()):
            if verdict.seconds - alarms.last.seconds > self.pause_seconds:
                changes += self._close(is_fault)
        return changes


def live_events(
    verdicts: Iterable[FramePrediction],
    *,
    pause_seconds: float = PAUSE_SECONDS,
    min_seconds: float = MIN_SECONDS,
) -> Iterator[Event]:
    """Announces each event as soon as it starts, and again when it is over.

    Args:
        verdicts: of a stream, or of several videos.
        pause_seconds: so long a time without an anomalous frame ends an event.
        min_seconds: the anomalous frames of an event last at least this long together.

    Returns:
        Each event twice. The first time, its `ongoing` is true.
    """
    tracker = EventTracker(pause_seconds, min_seconds)
    for verdict in verdicts:
        yield from tracker.add(verdict)
    yield from tracker.finish()


def events(
    verdicts: Iterable[FramePrediction],
    *,
    pause_seconds: float = PAUSE_SECONDS,
    min_seconds: float = MIN_SECONDS,
) -> Iterator[Event]:
    """Each event once, when it is over. The arguments are those of `live_events`."""
    changes = live_events(verdicts, pause_seconds=pause_seconds, min_seconds=min_seconds)
    return (event for event in changes if not event.ongoing)
