"""What every trained detector of video does."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator

import numpy as np

from anomaly_jax.data.images import name_of
from anomaly_jax.data.video.footage import Footage, Video, Videos, as_videos, read_footage
from anomaly_jax.data.video.frames import VideoSource, read_frames
from anomaly_jax.data.video.labels import check_length
from anomaly_jax.errors import UserError
from anomaly_jax.models.base_model import BaseModel, ClassState, State
from anomaly_jax.models.events import FramePrediction
from anomaly_jax.models.prediction import check_finite
from anomaly_jax.models.terms import ImageScore
from anomaly_jax.models.trade_off import Labelled
from anomaly_jax.system.progress import progress


def labels_of(video: Video, frames: int) -> np.ndarray:
    """Of a test video, once its frames have been counted."""
    check_length(video.name, frames, video.labels)
    return np.zeros(frames, bool) if video.labels is None else video.labels


class VideoDetector(BaseModel[State, ClassState]):
    """A trained model of one camera's footage."""

    unit = "frames"

    @property
    @abstractmethod
    def delay(self) -> int:
        """The most frames that are read beyond one before its verdict comes."""

    @abstractmethod
    def score_frames(self, frames: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, ImageScore]]:
        """Each frame with its score, in order."""

    def watch(self, video: VideoSource) -> Iterator[tuple[np.ndarray, FramePrediction]]:
        """The verdicts of `stream`, each after its frame."""
        [(name, calibration)], path = self.calibrations.items(), name_of(video)
        for number, (frame, scored) in enumerate(self.score_frames(read_frames(video))):
            check_finite(float(scored.score), path)
            verdict = FramePrediction(
                score=float(scored.score),
                threshold=calibration.threshold,
                pixel_threshold=calibration.pixel_threshold,
                class_name=name,
                size=frame.shape[:2],
                map_source=np.asarray(scored.drawn_map()),
                path=path,
                terms={term: float(value) for term, value in scored.terms.items()},
                frame=number,
            )
            yield frame, verdict

    def stream(self, video: VideoSource) -> Iterator[FramePrediction]:
        """Watches one video, in constant memory.

        Args:
            video: a file, a folder of frames, or any iterable of frames, such as a camera's.

        Returns:
            A verdict for each frame, which comes `delay` frames late.
        """
        return (verdict for _, verdict in self.watch(video))

    def predict(self, videos: Videos) -> list[FramePrediction]:
        """Watches whole videos.

        Args:
            videos: a file, a folder, an array of frames, or a list of those.

        Returns:
            The verdict on every frame, in order.
        """
        verdicts = (verdict for video in as_videos(videos) for verdict in self.stream(video))
        return list(progress(verdicts, "watching", unit="frame"))

    def labelled_scores(self, data: Videos | Footage) -> dict[str, Labelled]:
        good, anomalous = [], []
        for video in read_footage(data, for_testing=True).test:
            scores = np.array([verdict.score for verdict in self.stream(video.source)])
            labels = labels_of(video, len(scores))
            good += scores[~labels].tolist()
            anomalous += scores[labels].tolist()
        if not anomalous:
            raise UserError("fitting a threshold needs frames that are labelled anomalous")
        return dict.fromkeys(self.classes, Labelled(good, anomalous))
