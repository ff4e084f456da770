"""Counts time in the steps that a model was trained with, so that the frame rate does not matter."""

import math
from typing import NamedTuple

import numpy as np

_LONGEST_GAP = 16
"""A break in a recording counts for at most so many steps."""


class Step(NamedTuple):
    """A frame that the network sees."""

    time: float
    """In steps since the first frame."""
    pixels: np.ndarray

    @property
    def number(self) -> int:
        return math.floor(self.time + 0.25)


def frames_per_step(frame_rate: float | None, max_rate: float) -> int:
    """
    >>> frames_per_step(25, max_rate=15), frames_per_step(10, max_rate=15), frames_per_step(25, max_rate=0)
    (2, 1, 1)
    """
    return math.ceil(frame_rate / max_rate - 0.01) if frame_rate and max_rate and frame_rate > max_rate else 1


class StepClock:
    """Follows one video.

    Args:
        frame_rate: of the training footage. Without it, each frame is one step.
        max_rate: the most steps a second, or 0 for no limit.
    """

    def __init__(self, frame_rate: float | None, max_rate: float) -> None:
        self._rate = frame_rate and frame_rate / frames_per_step(frame_rate, max_rate)
        self._time, self._seconds = 0.0, math.nan
        self.number = -1
        """Of the last step. A frame that is no new step shares that one's score."""

    def step(self, seconds: float, pixels: np.ndarray) -> Step | None:
        """Takes every frame. Returns those that are a new step."""
        if self.number >= 0:
            self._time += min((seconds - self._seconds) * self._rate, _LONGEST_GAP) if self._rate else 1
        step, self._seconds = Step(round(self._time, 3), pixels), seconds
        if step.number == self.number:
            return None
        self.number = step.number
        return step
