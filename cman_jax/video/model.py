"""A trained CMAN model of video."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

from anomaly_jax.data.images import resize_map
from anomaly_jax.data.video.footage import Videos
from anomaly_jax.data.video.timed import TimedFrame
from anomaly_jax.models.camera_faults import CameraCheck
from anomaly_jax.models.events import APPEARANCE, MOTION
from anomaly_jax.models.prediction import CERTAIN
from anomaly_jax.models.terms import ImageScore
from anomaly_jax.models.video_detector import ScoredFrame, VideoDetector
from cman_jax.core import State, Terms
from cman_jax.model import CmanModel
from cman_jax.video.extension import extend
from cman_jax.video.looks import Looker
from cman_jax.video.scoring import WindowScorer, max_rate_of, windower_of
from cman_jax.video.state import VideoState
from cman_jax.video.steps import Step, StepClock, frames_per_step
from cman_jax.video.windows import Windower

CAMERA = "camera"


class _Waiting(NamedTuple):
    """A frame whose motion is not known yet."""

    frame: TimedFrame
    step: int
    term_maps: dict[str, jax.Array]
    """JAX computes them in the background, while the optical flow is measured."""
    fault: str


class VideoModel(CmanModel, VideoDetector[State, None]):
    """Scores a frame by the samples that are cut from it and its neighbours, and by what stays in it."""

    @property
    def video(self) -> VideoState:
        return self.state.video or VideoState()

    @property
    def frame_rate(self) -> float | None:
        return None if self.video.frame_rate is None else float(self.video.frame_rate)

    @property
    def terms(self) -> tuple[str, ...]:
        return (*super().terms, CAMERA) if self.video.camera else super().terms

    def windower(self, ignored: np.ndarray | None) -> Windower:
        return windower_of(self.config, self.input_spec, self.video.usual_speed, ignored)

    @cached_property
    def window_scorer(self) -> WindowScorer:
        return WindowScorer(self.config, self.scorer, self.video.accepted)

    @property
    def delay(self) -> int:
        return self.windower(None).delay * frames_per_step(self.frame_rate, max_rate_of(self.config))

    def describe(self) -> list[str]:
        lines = super().describe()
        if self.frame_rate is None:
            lines.append(
                "The frame rate of its footage is not known, so new videos must have the same one. "
                "To allow any, train with --config.frame_rate=FPS"
            )
        if self.video.camera and math.isinf(self.video.camera.frozen_after):
            lines.append(
                "Its camera shows a still scene without any noise, so it cannot tell when it is frozen"
            )
        return lines

    @cached_property
    def _term_states(self) -> dict:
        return jax.device_put(self.product.terms)

    def _with_own_mask(self, ignored: np.ndarray | None) -> np.ndarray | None:
        own = self.product.layout.ignored
        if own is None or ignored is None:
            return ignored if own is None else own
        return own | (resize_map(ignored, *own.shape) > 0)

    def _steps(
        self, frames: Iterable[TimedFrame], ignored: np.ndarray | None, waiting: deque[_Waiting]
    ) -> Iterator[Step]:
        """Yields the frames that the network sees, and puts every frame into `waiting`."""
        clock, looker = StepClock(self.frame_rate, max_rate_of(self.config)), Looker(self.input_spec, ignored)
        check = self.video.camera and CameraCheck(self.video.camera, looker.counts)
        term_maps, fault = dict[str, jax.Array](), ""
        for frame in frames:
            if (check or self.product.terms) and looker.add(*frame):
                steady, view = looker.look()
                term_maps = self.extra_terms.maps(self._term_states, steady, self.product.calibration.scale)
                fault = check.add(frame.seconds, view, looker.repeat_seconds) if check else ""
            step = clock.step(*frame)
            waiting.append(_Waiting(frame, clock.number, term_maps, fault))
            if step:
                yield step

    def _scored(self, waiting: _Waiting, raw: Terms, grid: tuple[int, int]) -> ScoredFrame:
        calibrated = self.calibrated(raw)
        term_maps = {name: np.asarray(x) for name, x in waiting.term_maps.items()}
        total = np.sum(list(calibrated.values()), axis=0)
        motion, cells = total[0], total[1:].reshape(grid)
        extra = {name: term_maps[name].max() if name in term_maps else 0.0 for name in self.extra_terms.names}
        if self.video.camera:
            extra[CAMERA] = CERTAIN * self.product.calibration.threshold if waiting.fault else 0.0
        score = np.max([motion, *extra.values()])

        # A verdict keeps this function, so it must not keep the frame's pixels.
        is_fault = bool(waiting.fault)

        def draw() -> np.ndarray:
            """Its peak is the frame's score, so the two share a threshold."""
            if is_fault:
                return np.full(grid, score, np.float32)
            maps = [(cells, motion), *((resize_map(x, *grid), x.max()) for x in term_maps.values())]
            return np.max([x * (peak / max(x.max(), 1e-30)) for x, peak in maps], axis=0).astype(np.float32)

        terms: dict = {name: values[0] for name, values in calibrated.items()} | extra
        kind = waiting.fault or (APPEARANCE if score > motion else MOTION)
        return ScoredFrame(waiting.frame, ImageScore(score, terms, draw), kind)

    def score_frames(self, frames: Iterable[TimedFrame], ignored: np.ndarray | None) -> Iterator[ScoredFrame]:
        ignored, waiting = self._with_own_mask(ignored), deque[_Waiting]()
        windower = self.windower(ignored)
        windows = windower(self._steps(frames, ignored, waiting))
        raw: Terms = {}
        for step, raw in enumerate(self.window_scorer.per_step(windows, windower.grid)):
            while waiting and waiting[0].step <= step:
                yield self._scored(waiting.popleft(), raw, windower.grid)
        # At a low frame rate, the last window may end before the last frame.
        yield from (self._scored(last, raw, windower.grid) for last in waiting)

    def extend(
        self, videos: Videos, *, start: float = 0, end: float = math.inf, frame_rate: float | None = None
    ) -> "VideoModel":
        """Treats a false alarm as normal from now on. It does not read the training videos.

        Args:
            videos: a file, a folder, an array of frames, or a list of those.
            start: the second at which the stretch of one video begins.
            end: the second at which it ends.
            frame_rate: replaces the timestamps.

        Returns:
            A new model, with the same threshold.
        """
        return extend(self, videos, start, end, frame_rate)
