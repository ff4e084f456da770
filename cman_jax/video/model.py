"""A trained CMAN model of video."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np
from ml_collections import ConfigDict

from anomaly_jax.data.tiling import InputSpec
from anomaly_jax.models.events import FramePrediction
from anomaly_jax.models.prediction import check_finite
from anomaly_jax.models.video_detector import VideoDetector
from cman_jax.core import CmanModel, Core, Terms, weigh
from cman_jax.video.clips import Clips
from cman_jax.video.motion import Motion
from cman_jax.video.windows import Window, Windower, spread


def windower_of(config: ConfigDict, view: InputSpec) -> Windower:
    return Motion(config, view) if config.input == "motion" else Clips(config, view)


def _assess(core: Core, window: Window, worst: int, places: int) -> np.ndarray:
    """A row for each term: its value for the piece, and then for each place."""
    result = np.zeros((len(terms := core(window.samples).terms), 1 + places))
    for row, values in zip(result, terms.values(), strict=True):
        row[0] = np.sort(values)[-worst:].mean()
        np.maximum.at(row[1:], window.cells, values)
    return result


def frame_terms(
    config: ConfigDict, windower: Windower, core: Core, frames: Iterable[np.ndarray]
) -> Iterator[tuple[tuple[int, int], Terms]]:
    """Each frame's size, and each of its terms: for the frame, and then for each place."""
    sizes: deque[tuple[int, int]] = deque()

    def measured() -> Iterator[np.ndarray]:
        for frame in frames:
            sizes.append(frame.shape[:2])
            yield frame

    places = windower.grid[0] * windower.grid[1]
    results = ((window.span, _assess(core, window, config.worst, places)) for window in windower(measured()))
    for rows in spread(results):
        if sizes:
            yield sizes.popleft(), dict(zip(core.terms, rows, strict=True))


class VideoModel(CmanModel, VideoDetector):
    """Scores a frame by the samples that are cut from it and its neighbours."""

    @cached_property
    def windower(self) -> Windower:
        return windower_of(self.config, self.input_spec)

    @property
    def delay(self) -> int:
        return self.windower.delay

    def verdicts(self, frames: Iterable[np.ndarray], path: str | None) -> Iterator[FramePrediction]:
        [(name, calibration)] = self.calibrations.items()
        thresholds = calibration.threshold, calibration.pixel_threshold
        for number, (size, raw) in enumerate(frame_terms(self.config, self.windower, self.core, frames)):
            weighed = weigh(raw, self.arrays["weights"], calibration.scale)
            terms = {term: float(values[0]) for term, values in weighed.items()}
            check_finite(score := sum(terms.values()), path)
            places = np.sum(list(weighed.values()), axis=0)[1:].reshape(self.windower.grid)
            # The map's peak is the frame's score, so the two share a threshold.
            places = (places * (score / max(places.max(), 1e-30))).astype(np.float32)
            yield FramePrediction(score, *thresholds, name, size, places, path, terms=terms, frame=number)
