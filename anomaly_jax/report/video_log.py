"""Collects the report's data for one video while it is scored."""

from collections import deque
from dataclasses import replace

import numpy as np

from anomaly_jax.models.events import Event, EventTracker, FramePrediction
from anomaly_jax.models.video_detector import VideoDetector
from anomaly_jax.report.gallery import Gallery
from anomaly_jax.report.moments import MOST_MOMENTS, Moments
from anomaly_jax.report.timeline import Timeline, TimelinePlot

_MOST_EVENTS = 10_000


class VideoLog:
    """Keeps a timeline, the events, and one frame for each gallery section, as nearby frames look alike."""

    def __init__(self, model: VideoDetector, name: str, tracker: EventTracker) -> None:
        [calibration] = model.calibrations.values()
        self._name, self._tracker = name, tracker
        self._timeline = Timeline(name, calibration.threshold)
        self._moments = Moments(tracker.pause_seconds, model.input_spec.white)
        self._events: deque[Event] = deque(maxlen=_MOST_EVENTS)
        self.gallery = Gallery(per_class=1)

    def _noted(self, changes: list[Event]) -> list[Event]:
        self._events += (event for event in changes if not event.ongoing)
        return changes

    def add(self, frame: np.ndarray, verdict: FramePrediction, section: str) -> list[Event]:
        """Returns the events that start or end with this verdict."""
        self._timeline.add(verdict.score, verdict.seconds)
        self._moments.add(frame, verdict)
        self.gallery.add(section, replace(verdict, path=f"{self._name}, frame {verdict.frame}"), frame)
        return self._noted(self._tracker.add(verdict))

    def finish(self, plots: list[TimelinePlot], labels: np.ndarray | None = None) -> list[Event]:
        """Adds this video's plot to `plots`. Returns the events that end with the video.

        Args:
            labels: whether each frame is anomalous.
        """
        last, plot = self._noted(self._tracker.finish()), self._timeline.plot(labels)
        plot["events"] = [(x.start_seconds, x.end_seconds, x.score, x.kind) for x in self._events]
        plot["moments"] = self._moments.finish()
        plot["event_rule"] = self._tracker.pause_seconds, self._tracker.min_seconds
        plots += [plot] if plot["frames"] else []
        ranked = sorted(((x["score"], number) for number, own in enumerate(plots) for x in own["moments"]))
        for _, number in ranked[:-MOST_MOMENTS]:
            plots[number]["moments"].pop()
        return last
