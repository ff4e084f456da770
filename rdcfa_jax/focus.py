"""Follows a part that fills only some of the frame, so that it can be given more of the resolution.

A glance, which is a cheap pass at a low resolution, finds the centre of the part. A window around that centre
is then enlarged. Its size is the same for all images of a class, so the part always has the same scale.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from anomaly_jax.data.images import resize_map
from anomaly_jax.data.zoom import Window
from anomaly_jax.ops.precision import contract

_MARGIN = 0.025
"""Around the part, as a share of the frame."""
_LEAST_SQUEEZES = 0.4, 0.55
"""The share of its resolution that the background keeps, if one axis is enlarged, and if both are."""
_LEAST_GAIN = 1.5
"""The part must get this many times as many pixels. Less is not worth the time."""
_ZOOM_STEP = 0.125
"""Classes with the same zoom share their compiled programs."""
_RIDGE = 0.1
_NOISE = 0.25
"""A patch that seems to be covered by less of the part than this is taken for background."""


class Focus(NamedTuple):
    weights: Float[np.ndarray, " d"]
    """With `bias`, they estimate from a patch of a glance how much of it the part covers."""
    bias: Float[np.ndarray, ""]
    lead: Float[np.ndarray, " 2"]
    """From the start of the window to the centre of the part, as a share of the frame."""
    size: Float[np.ndarray, " 2"]
    zoom: Float[np.ndarray, " 2"]

    def window(self, start: Float[Array | np.ndarray, " 2"]) -> Window:
        return Window(start, self.size, self.zoom)


def _centre(weights: np.ndarray, bias: np.ndarray, glance: Float[Array, "h w d"]) -> Float[Array, " 2"]:
    """As shares of the frame. Without a part, it is the middle."""
    cover = (contract("hwd,d->hw", glance, weights) + bias - _NOISE).clip(0, 1 - 2 * _NOISE) + 1e-4
    profiles = cover.sum(axis=1), cover.sum(axis=0)
    places = [(np.arange(len(x), dtype=np.float32) + 0.5) / len(x) for x in profiles]
    return jnp.stack([(x * place).sum() / x.sum() for x, place in zip(profiles, places, strict=True)])


@jax.jit
def window_start(focus: Focus, glance: Float[Array, "h w d"]) -> Float[Array, " 2"]:
    """Where the window starts in the image whose glance has this grid of features."""
    return (_centre(focus.weights, focus.bias, glance) - focus.lead).clip(0, 1 - focus.size)


def _bounds(parts: Bool[np.ndarray, "n h w"]) -> tuple[Float[np.ndarray, "n 2"], Float[np.ndarray, "n 2"]]:
    """Where each part starts and ends, as shares of the frame."""
    profiles = parts.max(axis=2), parts.max(axis=1)
    starts = [x.argmax(axis=1) / x.shape[1] for x in profiles]
    ends = [1 - x[:, ::-1].argmax(axis=1) / x.shape[1] for x in profiles]
    return np.stack(starts, axis=1), np.stack(ends, axis=1)


def _largest(values: Float[np.ndarray, "n 2"]) -> Float[np.ndarray, " 2"]:
    """Nearly the largest, so that one odd image does not decide."""
    return np.quantile(values, 0.9, axis=0)


def _zoom_for(size: np.ndarray, max_zoom: np.ndarray) -> np.ndarray:
    for squeeze in _LEAST_SQUEEZES:
        most = np.minimum((1 - squeeze * (1 - size)) / size, max_zoom)
        zoom = np.maximum(np.floor(most / _ZOOM_STEP) * _ZOOM_STEP, 1)
        if zoom.min() == 1:
            break
    return zoom


def _fit_cover(
    glances: Float[np.ndarray, "n h w d"], parts: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Ridge regression, from a patch's features to the share of it that the part covers."""
    patches = glances.reshape(-1, glances.shape[-1])
    cover = np.ravel([resize_map(part, *glances.shape[1:3]) for part in parts])
    mean = patches.mean(axis=0)
    scatter = (patches - mean).T @ (patches - mean)
    ridge = (_RIDGE * np.trace(scatter) / len(mean) + 1e-9) * np.eye(len(mean), dtype=np.float32)
    weights = np.linalg.solve(scatter + ridge, (patches - mean).T @ cover)
    return weights, np.array(cover.mean() - mean @ weights, np.float32)


def _rolled(views: Iterable[np.ndarray], parts: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, ...]]:
    """Each view with its part, in other places. Otherwise the regression learns where the part usually is."""
    random = np.random.default_rng(0)
    for view, part in zip(views, parts, strict=True):
        fine = resize_map(part, *view.shape[:2])
        for shift in random.integers(view.shape[:2], size=(2, 2)):
            yield np.roll(view, shift, (0, 1)), np.roll(fine, shift, (0, 1))


def fit_focus(
    views: Sequence[np.ndarray],
    parts: Bool[np.ndarray, "n h w"],
    glance: Callable[[Iterable[np.ndarray]], Float[np.ndarray, "n h w d"]],
    *,
    max_zoom: Float[np.ndarray, " 2"],
) -> Focus | None:
    """Learns to find the part at a glance, and how large a window it needs.

    Args:
        views: some good images.
        parts: where the part is in each of them.
        glance: gives the features of the glances at views.
        max_zoom: for each axis.

    Returns:
        None if the part fills so much of the frame that there is little to gain.
    """
    starts, ends = _bounds(parts)
    if math.prod(_zoom_for(_largest(ends - starts) + 2 * _MARGIN, max_zoom)) < _LEAST_GAIN:
        return None
    moved_views, moved_parts = zip(*_rolled(views, parts), strict=True)
    glances = glance([*views, *moved_views])
    weights, bias = _fit_cover(glances, [*parts, *moved_parts])
    centres = np.array([_centre(weights, bias, grid) for grid in glances[: len(views)]])
    lead = _largest(centres - starts) + _MARGIN
    size = np.minimum(lead + _largest(ends - centres) + _MARGIN, 0.99)
    zoom = _zoom_for(size, max_zoom)
    if math.prod(zoom) < _LEAST_GAIN:
        return None
    return Focus(weights, bias, *(x.astype(np.float32) for x in (lead, size, zoom)))
