"""Learns what speed is usual where. Near the camera, everything moves over more pixels."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Float

_SLOWEST, _FASTEST, _BINS = 0.1, 20.0, 64
"""In pixels a step."""
_USUAL = 0.9
_REACH = 1.5, 6.0
"""In rows and columns of cells. Perspective changes much more from top to bottom than from left to right."""
_PRIOR = 0.03
"""The weight of the whole frame's speeds, which decide in a place where little has moved."""
_LEAST = 0.25
"""Where only leaves and noise have moved, every small motion would otherwise be very fast."""


def usual_speed(speeds: Iterable[Float[np.ndarray, "rows columns"]], grid: tuple[int, int]) -> np.ndarray:
    """For each cell, the speed that nine in ten of the things near it stay under.

    Args:
        speeds: of each normal frame. Only the local peaks count, so an object counts once, whatever its size.
    """
    from scipy import ndimage  # slow to import

    edges, counts = np.linspace(np.log(_SLOWEST), np.log(_FASTEST), _BINS + 1), np.zeros((*grid, _BINS))
    for speed in speeds:
        if speed.max() > _SLOWEST:
            rows, columns = np.nonzero((speed == ndimage.maximum_filter(speed, 3)) & (speed > _SLOWEST))
            counts[rows, columns, np.digitize(np.log(speed[rows, columns]), edges[1:-1])] += 1
    if not counts.any():
        return np.full(grid, _LEAST, np.float32)
    near = ndimage.gaussian_filter(counts, (*_REACH, 0)) + _PRIOR * counts.mean(axis=(0, 1))
    shares = near.cumsum(axis=-1) / near.sum(axis=-1, keepdims=True)
    logs = np.apply_along_axis(lambda own: np.interp(_USUAL, own, edges[1:]), -1, shares)
    return np.exp(logs).clip(min=_LEAST).astype(np.float32)
