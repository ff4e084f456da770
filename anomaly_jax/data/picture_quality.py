"""Tells a bad picture from a bad part: it measures the light, the contrast and the sharpness of an image."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_SIDE = 256
_BLANK, _BLANK_CONTRAST = 0.1, 0.02
"""A blank picture has less than this share of the usual contrast, or else of its own light."""
_DARK, _BRIGHT, _BLURRED = 0.65, 1.3, 0.55
"""How far a measure may leave the range that it had in training."""
_USUAL = 0.01
"""The range leaves out this share of the training images at each end."""


class Quality(NamedTuple):
    """The highest value of the pixels' type is 1."""

    light: float
    shadows: float
    """The light of the darker half. Unlike a white background, that can still get brighter."""
    contrast: float
    sharpness: float


def measure_quality(pixels: np.ndarray) -> Quality:
    """Of the result of `read_image`. It does not depend on the resolution, if that is above 256 pixels."""
    import cv2  # slow to import

    plane = np.ascontiguousarray(pixels[..., pixels.shape[-1] // 2])
    if min(plane.shape) > _SIDE:
        plane = cv2.resize(plane, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
    plane = plane.astype(np.float32) / np.iinfo(pixels.dtype).max
    some = np.sort(plane[::2, ::2], axis=None)
    light, contrast = float(some.mean()), float(some.std())
    shadows = float(some[: len(some) // 2 + 1].mean()) + 0.1 * light
    # A camera's noise stays when the picture is out of focus, so it is smoothed away first.
    edges = cv2.Laplacian(cv2.GaussianBlur(plane, (3, 3), 0), cv2.CV_32F)
    return Quality(light, shadows, contrast, float(edges.std()) / (contrast + 1e-9))


class UsualQuality(NamedTuple):
    """The range of each measure over a class's training images."""

    lowest: Quality
    highest: Quality

    @classmethod
    def of(cls, qualities: Sequence[Quality]) -> "UsualQuality":
        lowest, highest = np.quantile(qualities, [_USUAL, 1 - _USUAL], axis=0).tolist()
        return cls(Quality(*lowest), Quality(*highest))

    def joined(self, other: "UsualQuality") -> "UsualQuality":
        return UsualQuality(
            Quality(*map(min, self.lowest, other.lowest)), Quality(*map(max, self.highest, other.highest))
        )


def picture_fault(quality: Quality, usual: UsualQuality | None) -> str:
    """Why a picture cannot be trusted: "blank", "too dark", "too bright", "blurred", or "" if it can.

    Args:
        usual: without it, only a blank picture is recognised.
    """
    if usual is None:
        return "blank" if quality.contrast <= _BLANK_CONTRAST * quality.light else ""
    lowest, highest = usual
    if quality.contrast < _BLANK * lowest.contrast:
        return "blank"
    if quality.light < _DARK * lowest.light:
        return "too dark"
    if quality.light > _BRIGHT * highest.light or quality.shadows > _BRIGHT * highest.shadows:
        return "too bright"
    return "blurred" if quality.sharpness < _BLURRED * lowest.sharpness else ""
