"""Notices a camera that is covered, blurred, moved or frozen."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from anomaly_jax.models.events import BLURRED, COVERED, FROZEN, MOVED
from anomaly_jax.ops.coreset import farthest_points

_SIDE = 64
_VIEWS = 16
_LOWEST = 0.02
"""This share of the training frames may be faulty itself."""
_COVERED, _BLURRED, _TURNED = 0.3, 0.7, 0.5
"""The share of its lowest usual value below which a measure shows a fault."""
_SHIFT_GAIN = 0.15
"""A shifted view must be so much more like a usual one than the view as it is."""
_FAINT = 0.3
_LASTING_SECONDS = 0.55
_SAME_PIXEL = 2
_FROZEN_SECONDS, _STILL_SECONDS = 5.0, 10.0


class View(NamedTuple):
    """What the checks see of a frame."""

    edges: Float[np.ndarray, "64 64"]
    """It has a length of 1, so it does not depend on the exposure."""
    detail: float
    sharpness: float
    """Fine detail as a share of coarse detail."""


def view_of(grey: np.ndarray, counts: Float[np.ndarray, "64 64"]) -> View:
    """Of an 8-bit picture. `counts` is 0 in the zones that are ignored."""
    import cv2  # slow to import

    picture = cv2.resize(grey, (2 * _SIDE, 2 * _SIDE), interpolation=cv2.INTER_AREA).astype(np.float32)
    sharp, soft, smooth = (cv2.GaussianBlur(picture, (0, 0), sigma)[::2, ::2] for sigma in (0.7, 1.4, 4))
    edges = (soft - smooth) * counts
    detail = float(np.abs(edges).mean())
    sharpness = float(np.abs((sharp - soft) * counts).mean()) / (detail + 1e-6)
    # Faint edges count as much as strong ones, so that a few people cannot outweigh the background.
    edges = np.tanh(edges / (_FAINT * detail + 1e-6))
    return View(edges / (np.linalg.norm(edges) + 1e-6), detail, sharpness)


class RepeatTimer:
    """Measures for how long the picture has not changed at all. A living camera always has some noise."""

    def __init__(self) -> None:
        self._picture: np.ndarray | None = None
        self._since = 0.0

    def add(self, seconds: float, grey: np.ndarray) -> float:
        import cv2  # slow to import

        if self._picture is None or cv2.absdiff(grey, self._picture).max() > _SAME_PIXEL:
            self._picture, self._since = grey, seconds
        return seconds - self._since


class UsualCamera(NamedTuple):
    """What the training footage showed."""

    views: Float[np.ndarray, "n 64 64"]
    lowest: Float[np.ndarray, " 3"]
    """The detail, the sharpness, and the likeness to the nearest of the views."""
    frozen_after: Float[np.ndarray, ""]
    """Seconds without any change. It is infinite for a camera whose still scenes have no noise."""

    @classmethod
    def of(cls, views: Sequence[View], longest_repeat: float, seconds: float) -> "UsualCamera":
        """
        Args:
            longest_repeat: the longest time in the footage for which the picture did not change.
            seconds: the length of the footage.
        """
        edges = np.array([view.edges.ravel() for view in views], np.float32)
        evenly = np.linspace(0, len(edges) - 1, _VIEWS // 2).astype(int)
        chosen = edges[np.union1d(evenly, farthest_points(edges, _VIEWS // 2))]
        # In the mean of the frames that are most like one of those, the passers-by fade away.
        nearest = (edges @ chosen.T).argmax(axis=1)
        sums = np.array([edges[nearest == index].sum(axis=0) for index in np.unique(nearest)])
        chosen = sums / (np.linalg.norm(sums, axis=1, keepdims=True) + 1e-6)
        measures = np.column_stack([[view[1:] for view in views], (edges @ chosen.T).max(axis=1)])
        is_noiseless = longest_repeat > min(_STILL_SECONDS, seconds / 2)
        frozen_after = np.inf if is_noiseless else max(_FROZEN_SECONDS, 2 * longest_repeat)
        lowest = np.quantile(measures, _LOWEST, axis=0)
        return cls(chosen.reshape(-1, _SIDE, _SIDE).astype(np.float16), lowest, np.array(frozen_after))

    def joined(self, other: "UsualCamera", *, with_repeats: bool) -> "UsualCamera":
        frozen_after = (
            np.maximum(self.frozen_after, other.frozen_after) if with_repeats else self.frozen_after
        )
        return UsualCamera(
            np.vstack([self.views, other.views]), np.minimum(self.lowest, other.lowest), frozen_after
        )


class CameraCheck:
    """Follows one video. A fault must last, because somebody who passes close by also hides the view."""

    def __init__(self, usual: UsualCamera, counts: Float[np.ndarray, "64 64"]) -> None:
        views = usual.views.astype(np.float32) * counts
        self._usual, self._views = usual, views / (np.linalg.norm(views, axis=(1, 2), keepdims=True) + 1e-6)
        self._spectra = np.fft.rfft2(self._views).conj()
        self._faulty_since: float | None = None

    def _fault_of(self, view: View) -> str:
        detail, sharpness, likeness = self._usual.lowest
        as_it_is = float(np.tensordot(self._views, view.edges).max())
        is_unlike = as_it_is < _TURNED * likeness
        is_blurred = view.sharpness < _BLURRED * sharpness
        if is_unlike and (is_blurred or view.detail < _COVERED * detail):
            return COVERED
        if is_blurred:
            return BLURRED
        if is_unlike:
            return MOVED
        if as_it_is > likeness - _SHIFT_GAIN:
            return ""
        shifted = np.fft.irfft2(self._spectra * np.fft.rfft2(view.edges)).max()
        return MOVED if shifted > as_it_is + _SHIFT_GAIN else ""

    def add(self, seconds: float, view: View, repeat_seconds: float) -> str:
        """The fault at this time, or "".

        Args:
            repeat_seconds: for how long the picture has not changed.
        """
        if not (fault := self._fault_of(view)):
            self._faulty_since = None
        elif self._faulty_since is None:
            self._faulty_since = seconds
        if self._faulty_since is not None and seconds - self._faulty_since >= _LASTING_SECONDS:
            return fault
        return FROZEN if repeat_seconds > self._usual.frozen_after else ""
