"""From the scores of patches to a smooth anomaly map, and from that to one score."""

import math
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from ml_collections import ConfigDict

from anomaly_jax.data.images import resize_map
from anomaly_jax.ops.resample import blur_matrix, cubic_matrix, linear_matrix, resample

Ignored = np.ndarray | None

_SIMILAR_COLOUR = 0.03
"""The difference in each channel, where white is 1, beyond which two pixels lie on two sides of an edge."""


class ScoredMap(NamedTuple):
    score: Float[Array, ""]
    """The mean of the map's highest pixels."""
    level: Float[Array, ""]
    """The lowest of them."""
    values: Float[Array, "H W"]


def _kept(shape: tuple[int, ...], zoom: int, ignored: tuple[Ignored, ...]) -> list[np.ndarray] | None:
    """The patches, and the map's pixels, that are neither under nor next to any of the masks."""
    if not (masks := [mask for mask in ignored if mask is not None]):
        return None
    return [np.all([resize_map(x, n * shape[0], n * shape[1]) == 0 for x in masks], 0) for n in (1, zoom)]


@partial(jax.jit, static_argnums=(2, 3))
def _smooth(patch_scores: Float[Array, "h w"], kept: Any, zoom: int, sigma: float) -> Float[Array, "H W"]:
    def matrix(n: int) -> np.ndarray:
        if sigma:
            return blur_matrix(zoom * n, sigma) @ linear_matrix(n, zoom * n)
        return cubic_matrix(n, zoom * n, True)

    before, after = kept or (1, 1)
    values = resample((patch_scores * before)[..., None], *map(matrix, patch_scores.shape))
    return values[..., 0].clip(min=0) * after


def anomaly_map(patch_scores: Float[Array | np.ndarray, "h w"], config: ConfigDict) -> Float[Array, "H W"]:
    """Upsamples by `config.zoom`, and blurs by `config.sigma` of the new pixels; cubically, if that is 0."""
    return _smooth(patch_scores, None, config.zoom, config.sigma)


def follow_edges(
    values: Float[Array, "H W"], view: Float[Array, "h w 3"], radius: int
) -> Float[Array, "H W"]:
    """A joint bilateral filter: averages each pixel of a map with those nearby that have a similar colour."""
    height, width = values.shape
    colours = resample(view, *map(linear_matrix, view.shape, values.shape)).transpose(2, 0, 1)
    # No colour is near that of the padding, so the padding gets no weight.
    padded_colours = jnp.pad(colours, ((0, 0), (radius, radius), (radius, radius)), constant_values=-1)
    padded_values = jnp.pad(values, radius)
    total = weights = jnp.zeros_like(values)
    for top, left in product(range(2 * radius + 1), repeat=2):
        if (distance := ((top - radius) ** 2 + (left - radius) ** 2) / radius**2) > 1.2:
            continue
        window = np.s_[..., top : top + height, left : left + width]
        red, green, blue = (padded_colours[window] - colours) ** 2
        weight = jnp.exp(-(red + green + blue) / (6 * _SIMILAR_COLOUR**2) - distance)
        total, weights = total + weight * padded_values[window], weights + weight
    return total / weights


def sharpen(values: Float[Array, "H W"], window: int, power: int = 2) -> Float[Array, "H W"]:
    """Narrows the peaks of a calibrated map, which coarse patches leave wider than their defects.

    A pixel's excess over 1 is scaled by a power of its share of the highest excess in the window,
    so peaks and good pixels stay as they are.

    >>> sharpen(jnp.array([[0.5, 2.0, 3.0]]), window=3).tolist()
    [[0.5, 1.25, 3.0]]
    """
    highest = excess = jnp.maximum(values - 1, 0)
    for shape in ((window, 1), (1, window)):
        highest = jax.lax.reduce_window(highest, -jnp.inf, jax.lax.max, shape, (1, 1), "SAME")
    return values - excess * (1 - math.prod([excess / (highest + 1e-12)] * power))


class _Settings(NamedTuple):
    """`config.map`, in a form that can be hashed."""

    zoom: int
    sigma: float
    top_pixels: int
    sharpen: int
    sharpen_power: int = 2
    edge_radius: int = 0


@partial(jax.jit, static_argnums=4)
def _score(scores: Array, kept: Any, scale: float, view: Array | None, settings: _Settings) -> ScoredMap:
    values = _smooth(scores, kept, settings.zoom, settings.sigma) / scale
    highest = jax.lax.top_k(values.ravel(), min(settings.top_pixels, values.size))[0]
    if view is not None:
        values = follow_edges(values, view, settings.edge_radius) * (kept[1] if kept else 1)
    if settings.sharpen:
        values = sharpen(values, settings.sharpen, settings.sharpen_power)
    return ScoredMap(highest.mean(), highest.min(), values)


def scored_map(
    patch_scores: Float[Array | np.ndarray, "h w"],
    config: ConfigDict,
    scale: float,
    *ignored: Ignored,
    view: Float[Array | np.ndarray, "h w 3"] | None = None,
) -> ScoredMap:
    """The `anomaly_map` divided by `scale`, with zeros where a mask ignores it, scored and then sharpened.

    Args:
        view: the image, if the map is to follow its edges. This does not change the score.

    >>> config = ConfigDict(dict(zoom=1, sigma=0.0, top_pixels=2, sharpen=0))
    >>> [x.item() for x in scored_map(np.array([[2.0, 4.0], [6.0, 10.0]]), config, scale=2.0)[:2]]
    [4.0, 3.0]
    """
    settings, kept = _Settings(**config.to_dict()), _kept(patch_scores.shape, config.zoom, ignored)
    return _score(patch_scores, kept, scale, view if settings.edge_radius else None, settings)
