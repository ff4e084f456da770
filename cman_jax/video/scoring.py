"""From windows of samples to the terms of each step of a video."""

from collections.abc import Iterable, Iterator

import numpy as np
from ml_collections import ConfigDict

from anomaly_jax.data.tiling import InputSpec
from cman_jax.core import SampleScorer, Terms
from cman_jax.video.clips import Clips
from cman_jax.video.motion import Motion
from cman_jax.video.windows import Window, Windower, mean_per_step

_LEAST_SHARE = 1e-3


def max_rate_of(config: ConfigDict) -> float:
    """The most steps a second, or 0 for no limit."""
    return config.motion.max_rate if config.input == "motion" else 0


def windower_of(
    config: ConfigDict, input_spec: InputSpec, usual_speed: np.ndarray | None, ignored: np.ndarray | None
) -> Windower:
    if config.input == "motion":
        return Motion(config, input_spec, usual_speed, ignored)
    return Clips(config, input_spec, ignored)


class WindowScorer:
    """
    Args:
        accepted: samples that count as normal although the network cannot rebuild them.
    """

    def __init__(self, config: ConfigDict, scorer: SampleScorer, accepted: np.ndarray | None = None) -> None:
        self._worst, self._scorer, self._accepted = config.worst, scorer, accepted
        self._of_stillness: Terms | None = None

    def _with_accepted(self, samples: np.ndarray) -> Terms:
        """The terms shrink as much as the error does if the nearest accepted sample is the reconstruction."""
        scored = self._scorer(samples)
        if (accepted := self._accepted) is None:
            return scored.terms
        squares = (accepted**2).sum(axis=1) - 2 * samples @ accepted.T
        nearest = squares.min(axis=1) + (samples**2).sum(axis=1)
        share = (nearest / (((samples - scored.x_hat) ** 2).sum(axis=1) + 1e-12)).clip(_LEAST_SHARE, 1)
        return {name: share * values for name, values in scored.terms.items()}

    def sample_terms(self, samples: np.ndarray) -> Terms:
        """Most windows of a quiet scene are empty, and have the same terms."""
        if samples.any():
            return self._with_accepted(samples)
        self._of_stillness = self._of_stillness or self._with_accepted(samples)
        return self._of_stillness

    def _rows(self, window: Window, cells: int) -> np.ndarray:
        terms = self.sample_terms(window.samples)
        result = np.zeros((len(terms), 1 + cells))
        for row, values in zip(result, terms.values(), strict=True):
            row[0] = np.sort(values)[-self._worst :].mean()
            np.maximum.at(row[1:], window.cells, values)
        return result

    def per_step(self, windows: Iterable[Window], grid: tuple[int, int]) -> Iterator[Terms]:
        """For steps 0, 1, 2 and on, each term: for the frame, and then for each cell of the grid."""
        results = ((window.span, self._rows(window, grid[0] * grid[1])) for window in windows)
        return (dict(zip(self._scorer.terms, rows, strict=True)) for rows in mean_per_step(results))
