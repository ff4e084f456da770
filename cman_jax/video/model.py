"""A trained CMAN model of video."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np
from ml_collections import ConfigDict

from anomaly_jax.data.tiling import InputSpec
from anomaly_jax.models.terms import ImageScore
from anomaly_jax.models.video_detector import VideoDetector
from cman_jax.core import SampleScorer, State, Terms
from cman_jax.model import CmanModel
from cman_jax.video.clips import Clips
from cman_jax.video.motion import Motion
from cman_jax.video.windows import Window, Windower, mean_per_frame


def windower_of(config: ConfigDict, input_spec: InputSpec) -> Windower:
    return Motion(config, input_spec) if config.input == "motion" else Clips(config, input_spec)


def _score_window(scorer: SampleScorer, window: Window, worst: int, cells: int) -> np.ndarray:
    """A row for each term: its value for the window, and then for each cell of the grid."""
    terms = scorer(window.samples).terms
    result = np.zeros((len(terms), 1 + cells))
    for row, values in zip(result, terms.values(), strict=True):
        row[0] = np.sort(values)[-worst:].mean()
        np.maximum.at(row[1:], window.cells, values)
    return result


def frame_terms(
    config: ConfigDict, windower: Windower, scorer: SampleScorer, frames: Iterable[np.ndarray]
) -> Iterator[tuple[np.ndarray, Terms]]:
    """Each frame, and each of its terms: for the frame, and then for each cell of the grid."""
    waiting: deque[np.ndarray] = deque()

    def remembered() -> Iterator[np.ndarray]:
        """`itertools.tee` would hold dozens of frames after they have been used."""
        for frame in frames:
            waiting.append(frame)
            yield frame

    cells = windower.grid[0] * windower.grid[1]
    results = (
        (window.span, _score_window(scorer, window, config.worst, cells)) for window in windower(remembered())
    )
    for rows in mean_per_frame(results):
        # The last windows reach past the last frame.
        if waiting:
            yield waiting.popleft(), dict(zip(scorer.terms, rows, strict=True))


class VideoModel(CmanModel, VideoDetector[State, None]):
    """Scores a frame by the samples that are cut from it and its neighbours."""

    @cached_property
    def windower(self) -> Windower:
        return windower_of(self.config, self.input_spec)

    @property
    def delay(self) -> int:
        return self.windower.delay

    def score_frames(self, frames: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, ImageScore]]:
        for frame, raw in frame_terms(self.config, self.windower, self.scorer, frames):
            calibrated = self.calibrated(raw)
            total = np.sum(list(calibrated.values()), axis=0)
            score, cells = total[0], total[1:].reshape(self.windower.grid)
            # The map's peak is the frame's score, so the two share a threshold.
            anomaly_map = (cells * (score / max(cells.max(), 1e-30))).astype(np.float32)
            scored = ImageScore(score, {name: values[0] for name, values in calibrated.items()}, anomaly_map)
            if self.extra_terms.names:
                scored = self.with_extra_terms(scored, self.input_spec.cut(frame)[0])
            yield frame, scored
