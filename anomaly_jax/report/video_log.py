"""Collects the report's data for one video while it is scored."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from anomaly_jax.data.video.footage import Video
from anomaly_jax.models.events import FramePrediction
from anomaly_jax.models.video_detector import VideoDetector
from anomaly_jax.report.gallery import Gallery
from anomaly_jax.report.timeline import Timeline
from anomaly_jax.system.progress import progress


class VideoLog:
    """Keeps a timeline, and only one frame for each gallery section, because nearby frames look alike."""

    def __init__(self, model: VideoDetector, video: Video) -> None:
        [calibration] = model.calibrations.values()
        self._model, self._video = model, video
        self.timeline = Timeline(video.name, calibration.threshold)
        self.gallery = Gallery(per_class=1)

    def watch(
        self, section: Callable[[FramePrediction], str]
    ) -> Iterator[tuple[np.ndarray, FramePrediction]]:
        """Like the model's `watch`, but also records each verdict."""
        name = self._video.name
        for frame, verdict in progress(self._model.watch(self._video.source), name, unit="frame"):
            self.timeline.add(verdict.score)
            self.gallery.add(section(verdict), replace(verdict, path=f"{name}, frame {verdict.frame}"), frame)
            yield frame, verdict
