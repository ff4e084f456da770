"""Looks at a video five times a second, for what stays: the steady picture, and the state of the camera."""

from collections import deque
from collections.abc import Sequence
from functools import reduce
from itertools import combinations
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from anomaly_jax.data.images import resize_map
from anomaly_jax.data.tiling import InputSpec
from anomaly_jax.models.camera_faults import RepeatTimer, View, view_of
from anomaly_jax.models.terms import THUMBNAIL_SIDE, TermInput

_RATE = 5
_STEADY_SECONDS = 1.35
_STILL, _MOVING = 4, 8
"""Changes of a pixel in that time, out of 255, between which it goes from counting in full to not at all."""


def counting(ignored: np.ndarray | None, shape: tuple[int, int]) -> Float[np.ndarray, "h w"]:
    """1 where nothing of a cell is ignored, and 0 elsewhere."""
    return np.ones(shape, np.float32) if ignored is None else (resize_map(ignored, *shape) < 0.1).astype("f4")


def is_still(stillness: Float[np.ndarray, "h w"]) -> bool:
    """Whether next to nothing moves in a look."""
    return bool(stillness.mean(dtype=np.float32) > 0.97)


def _sorted_by_pixel(pictures: Sequence[np.ndarray]) -> list[np.ndarray]:
    """For so few pictures, this is ten times faster than `np.sort`.

    >>> np.array(_sorted_by_pixel(np.array([[3, 1], [1, 2], [2, 0]]))).tolist()
    [[1, 0], [2, 1], [3, 2]]
    """
    ordered = list(pictures)
    for low, high in combinations(range(len(ordered)), 2):
        pair = ordered[low], ordered[high]
        ordered[low], ordered[high] = np.minimum(*pair), np.maximum(*pair)
    return ordered


class Look(NamedTuple):
    steady: TermInput
    """The median of the latest pictures, in which passers-by fade away."""
    view: View


class Looker:
    """Follows one video.

    Args:
        ignored: a mask over the whole frame.
    """

    def __init__(self, input_spec: InputSpec, ignored: np.ndarray | None) -> None:
        self._input_spec, self._recent = input_spec, deque[tuple[float, np.ndarray]]()
        self.counts = counting(ignored, (THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        self._pixel_counts = counting(ignored, (input_spec.height, input_spec.width)).astype(np.uint8)
        self._timer, self._slot, self._grey = RepeatTimer(), -1, self._pixel_counts
        self.repeat_seconds = 0.0
        """For how long the picture has not changed."""

    def _thumbnail(self, pixels: np.ndarray) -> np.ndarray:
        import cv2  # slow to import

        if pixels.dtype != np.uint8:
            pixels = np.rint(255 * self._input_spec.cut(pixels)[0].clip(0, 1)).astype(np.uint8)
        small = cv2.resize(pixels, (THUMBNAIL_SIDE, THUMBNAIL_SIDE), interpolation=cv2.INTER_AREA)
        return small if small.ndim == 3 else np.dstack([small] * 3)

    def add(self, seconds: float, pixels: np.ndarray) -> bool:
        """Takes any frame. Returns whether there is a new look."""
        if (slot := int(seconds * _RATE + 0.25)) == self._slot:
            return False
        self._slot, self._grey = slot, self._input_spec.grey_bytes(pixels)
        self.repeat_seconds = self._timer.add(seconds, self._grey * self._pixel_counts)
        self._recent.append((seconds, self._thumbnail(pixels)))
        while len(self._recent) > 1 and seconds - self._recent[1][0] >= _STEADY_SECONDS:
            self._recent.popleft()
        return True

    def look(self) -> Look:
        times, pictures = zip(*self._recent, strict=True)
        ordered = _sorted_by_pixel(pictures)
        change = reduce(np.maximum, np.moveaxis(ordered[-1] - ordered[0], -1, 0)).astype(np.float32)
        stillness = ((_MOVING - change) / (_MOVING - _STILL)).clip(0, 1)
        if times[-1] - times[0] < _STEADY_SECONDS:
            stillness[:] = 0
        picture = ordered[len(ordered) // 2] / np.float32(255)
        return Look(
            TermInput(picture, part=self.counts, stillness=stillness), view_of(self._grey, self.counts)
        )
