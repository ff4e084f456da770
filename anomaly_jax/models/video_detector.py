"""What every trained detector of video does."""

from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from anomaly_jax.data.images import name_of
from anomaly_jax.data.video.footage import Video, as_videos, read_footage
from anomaly_jax.data.video.frames import VideoSource, read_frames
from anomaly_jax.data.video.labels import check_length
from anomaly_jax.errors import UserError
from anomaly_jax.models.base_model import BaseModel
from anomaly_jax.models.calibration import best_threshold
from anomaly_jax.models.events import FramePrediction
from anomaly_jax.system.progress import progress


def labels_of(video: Video, frames: int) -> np.ndarray:
    """Of a test video, once its frames have been counted."""
    check_length(video.name, frames, video.labels)
    return np.zeros(frames, bool) if video.labels is None else video.labels


class VideoDetector(BaseModel):
    """A trained model of one camera's footage."""

    unit = "frames"

    @property
    @abstractmethod
    def delay(self) -> int:
        """The most frames that are read beyond one before its verdict comes."""

    @abstractmethod
    def verdicts(self, frames: Iterable[np.ndarray], path: str | None) -> Iterator[FramePrediction]:
        """One for each frame, in order."""

    def stream(self, video: VideoSource) -> Iterator[FramePrediction]:
        """A verdict for each frame, `delay` frames behind, in constant memory.

        Args:
            video: a file, a folder of frames, or any iterable of frames, such as a camera's.
        """
        return self.verdicts(read_frames(video), name_of(video))

    def watch(self, video: VideoSource) -> Iterator[tuple[np.ndarray, FramePrediction]]:
        """The verdicts of `stream`, each after its frame."""
        waiting: deque[np.ndarray] = deque()

        def frames() -> Iterator[np.ndarray]:
            for frame in read_frames(video):
                waiting.append(frame)
                yield frame

        for verdict in self.verdicts(frames(), name_of(video)):
            yield waiting.popleft(), verdict

    def predict(self, videos: Any) -> list[FramePrediction]:
        """The verdicts on every frame of a file, a folder, an array of frames, or a list of those."""
        verdicts = (verdict for video in as_videos(videos) for verdict in self.stream(video))
        return list(progress(verdicts, "watching", unit="frame"))

    def fit_thresholds(self, data: Any) -> dict[str, float]:
        [(name, calibration)] = self.calibrations.items()
        good, anomalous = list(calibration.scores), []
        for video in read_footage(data, for_testing=True).test:
            scores = np.array([verdict.score for verdict in self.stream(video.source)])
            labels = labels_of(video, len(scores))
            good += scores[~labels].tolist()
            anomalous += scores[labels].tolist()
        if not anomalous:
            raise UserError("fitting a threshold needs frames that are labelled anomalous")
        return {name: best_threshold(good, anomalous)}
