"""What every trained detector of video does."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple, Self

import numpy as np

from anomaly_jax.data.ignore_masks import check_together, read_ignore_masks
from anomaly_jax.data.images import ImageSource
from anomaly_jax.data.video.footage import Footage, Video, Videos, as_videos, read_footage
from anomaly_jax.data.video.frames import VideoSource
from anomaly_jax.data.video.labels import check_length
from anomaly_jax.data.video.timed import TimedFrame, read_timed, source_name
from anomaly_jax.errors import UserError
from anomaly_jax.models.base_model import BaseModel, ClassState, State
from anomaly_jax.models.events import FramePrediction
from anomaly_jax.models.prediction import check_finite
from anomaly_jax.models.terms import ImageScore
from anomaly_jax.models.trade_off import Labelled
from anomaly_jax.models.video_calibration import VideoCalibration
from anomaly_jax.system.progress import progress


class ScoredFrame(NamedTuple):
    frame: TimedFrame
    scored: ImageScore
    kind: str
    """What its highest term is about."""


def labels_of(video: Video, frames: int) -> np.ndarray:
    """Of a test video, once its frames have been counted."""
    check_length(video.name, frames, video.labels)
    return np.zeros(frames, bool) if video.labels is None else video.labels


class VideoDetector(BaseModel[State, ClassState]):
    """A trained model of one camera's footage."""

    unit = "frames"
    calibration_type = VideoCalibration

    @property
    @abstractmethod
    def delay(self) -> int:
        """The most frames that are read beyond one before its verdict comes, at the training's rate."""

    @property
    @abstractmethod
    def frame_rate(self) -> float | None:
        """Of its training footage, in frames a second, if that is known."""

    @abstractmethod
    def score_frames(self, frames: Iterable[TimedFrame], ignored: np.ndarray | None) -> Iterator[ScoredFrame]:
        """Each frame with its score, in order.

        Args:
            ignored: a mask over the whole frame, in addition to the model's own.
        """

    def warm_up(self) -> None:
        """Compiles the model, so that the first frames of a camera do not wait for it."""
        self.predict(np.zeros((1, self.input_spec.height, self.input_spec.width, 1), np.uint8))

    def judge(
        self, frames: Iterable[TimedFrame], path: str | None, ignored: np.ndarray | None = None
    ) -> Iterator[tuple[np.ndarray, FramePrediction]]:
        """Each frame's pixels, and its verdict."""
        [(name, calibration)] = self.calibrations.items()
        for number, (frame, scored, kind) in enumerate(self.score_frames(frames, ignored)):
            check_finite(score := float(scored.score), path)
            verdict = FramePrediction(
                score=score,
                threshold=calibration.threshold,
                pixel_threshold=calibration.pixel_threshold,
                class_name=name,
                size=frame.pixels.shape[:2],
                map_source=scored.anomaly_map
                if callable(scored.anomaly_map)
                else np.asarray(scored.anomaly_map),
                path=path,
                terms={term: float(value) for term, value in scored.terms.items()},
                frame=number,
                seconds=frame.seconds,
                kind=kind if score > calibration.threshold else "",
            )
            yield frame.pixels, verdict

    def watch(
        self, video: VideoSource, *, frame_rate: float | None = None, ignore_mask: ImageSource | None = None
    ) -> Iterator[tuple[np.ndarray, FramePrediction]]:
        """The verdicts of `stream`, each after its frame."""
        [(name, product)] = self.classes.items()
        ignored = read_ignore_masks(ignore_mask, [name]).get(name)
        if ignored is not None:
            check_together(name, ignored, product.layout.ignored)
        frames = read_timed(video, usual_rate=self.frame_rate, rate=frame_rate)
        return self.judge(frames, source_name(video), ignored)

    def stream(
        self, video: VideoSource, *, frame_rate: float | None = None, ignore_mask: ImageSource | None = None
    ) -> Iterator[FramePrediction]:
        """Watches one video, in constant memory.

        Args:
            video: a file, a folder of frames, a stream's URL, a camera's number, or any iterable of frames.
                A frame may come with its time, as `(seconds, frame)`.
            frame_rate: replaces the timestamps. Frames without any otherwise have the rate of the training.
            ignore_mask: an image in which white marks the zones to ignore.

        Returns:
            A verdict for each frame, which comes `delay` frames late.
        """
        return (verdict for _, verdict in self.watch(video, frame_rate=frame_rate, ignore_mask=ignore_mask))

    def predict(
        self, videos: Videos, *, frame_rate: float | None = None, ignore_mask: ImageSource | None = None
    ) -> list[FramePrediction]:
        """Watches whole videos.

        Args:
            videos: what `stream` takes, or a list of those. The other arguments are those of `stream` too.

        Returns:
            The verdict on every frame, in order.
        """
        streams = (self.stream(x, frame_rate=frame_rate, ignore_mask=ignore_mask) for x in as_videos(videos))
        return list(progress(chain.from_iterable(streams), "watching", unit="frame"))

    @abstractmethod
    def extend(
        self, videos: Videos, *, start: float = 0, end: float = math.inf, frame_rate: float | None = None
    ) -> Self:
        """A new model, for which this footage is normal too."""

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
