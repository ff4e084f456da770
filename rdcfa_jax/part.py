"""Finds the part in an image without labels, so that a speck beside it raises no alarm.

The background is whatever the border of the good images usually shows. The part is what differs from that.
Where nothing differs clearly, as in a texture, the whole image is the part.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from anomaly_jax.ops.precision import contract
from anomaly_jax.ops.resample import linear_matrix, resample

_IMAGES = 16
_PROTOTYPES = 8
_LEAST_SHARE = 0.04
"""A look that less of the border has than this is no background. It may be the part, or its holder."""
_CONTRAST = 4
"""The part is at least this many times as far from the background as the border is."""
_PLAIN_BORDER = 0.85
"""The share of the border that must be background."""
_WINDOW, _LEAST_PATCHES = 5, 6
"""A thing is no speck if it fills this many patches of such a window."""
_GROWTH = 8
"""The patches over which a thin feature, such as a lead or a burr, is followed from the part."""


class PartFinder(NamedTuple):
    prototypes: Float[np.ndarray, "n d"]
    """The directions that the background's features have."""
    level: Float[np.ndarray, ""]
    """The cosine distance from those at which the part begins."""
    usual_place: Float[np.ndarray, "h w"]
    """1 where the part lay in most good images. That counts always, as the part may be missing there."""
    least_area: Float[np.ndarray, ""]
    """In patches. With less of a part than this, the whole image counts."""


class Part(NamedTuple):
    """What was found in one image."""

    counts: Float[Array, "h w"]
    """1 on the part, on anything else that is more than a speck, and around those. Elsewhere 0."""
    share: Float[Array, ""]
    """Of the frame, that those things cover."""


def some_of(count: int) -> list[int]:
    """The indices of as many of `count` good images as `fit_part_finder` needs."""
    return np.unique(np.linspace(0, count - 1, _IMAGES).round().astype(int)).tolist()


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-12)


def _common_directions(patches: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "k d"]:
    """Spherical k-means, without its small clusters."""
    centres = patches[np.random.default_rng(0).permutation(len(patches))[:_PROTOTYPES]]
    for _ in range(10):
        nearest = (patches @ centres.T).argmax(axis=1)
        clusters = [patches[nearest == index] for index in np.unique(nearest)]
        centres = _unit(np.stack([cluster.mean(axis=0) for cluster in clusters]))
    return centres[[len(cluster) > _LEAST_SHARE * len(patches) for cluster in clusters]]


def fit_part_finder(grids: Float[np.ndarray, "n h w d"]) -> PartFinder | None:
    """From the features of some good images. None if they show no part on a background."""
    directions = _unit(grids)
    width = max(1, min(grids.shape[1:3]) // 16)
    border = np.ones(grids.shape[1:3], bool)
    border[width:-width, width:-width] = False
    prototypes = _common_directions(directions[:, border].reshape(-1, grids.shape[-1]))
    distances = 1 - (directions @ prototypes.T).max(axis=-1)
    background, part = np.median(distances[:, border]), np.quantile(distances, 0.98)
    level = background + 0.45 * (part - background)
    found = distances > level
    areas = found.sum(axis=(1, 2))
    if part < _CONTRAST * background or found[:, border].mean() > 1 - _PLAIN_BORDER or not areas.all():
        return None
    usual_place = (found.mean(axis=0) > 0.5).astype(np.float32)
    return PartFinder(
        prototypes, np.array(level, np.float32), usual_place, np.array(areas.min() / 2, np.float32)
    )


def _window_max(values: Float[Array, "h w"], side: int) -> Float[Array, "h w"]:
    return jax.lax.reduce_window(values, -jnp.inf, jax.lax.max, (side, side), (1, 1), "SAME")


def _enclosed(mask: Float[Array, "h w"]) -> Float[Array, "h w"]:
    """With the patches that have the mask both above and below them, such as those in a hole."""
    before = np.tri(len(mask), dtype=np.float32)
    return jnp.minimum(
        jnp.minimum(contract("ij,jw->iw", before, mask), contract("ij,jw->iw", before.T, mask)), 1
    )


@partial(jax.jit, static_argnames=("shape", "margin"))
def find_part(
    finder: PartFinder,
    grid: Float[Array, "h w d"],
    *,
    shape: tuple[int, int],
    margin: int,
    areas: Float[Array, "h w"] | float = 1.0,
) -> Part:
    """Finds the part in a grid of features.

    Args:
        shape: of the map of what counts.
        margin: in patches of `grid`.
        areas: how much of the frame each patch shows. A loose piece is no speck, even if it was squeezed.
    """
    cosines = contract("hwd,nd->hwn", grid, finder.prototypes).max(axis=-1) * jax.lax.rsqrt(
        (grid**2).sum(axis=-1)
    )
    differs = (1 - cosines > finder.level).astype(jnp.float32)
    sizes = differs * jnp.maximum(areas, 1)
    filled = jax.lax.reduce_window(sizes, 0.0, jax.lax.add, (_WINDOW, _WINDOW), (1, 1), "SAME")
    part = differs * (filled >= _LEAST_PATCHES)
    for _ in range(_GROWTH):
        part = differs * _window_max(part, 3)
    is_missing, share = finder.least_area > part.sum(), (part * areas).mean()
    part = jnp.maximum(part, finder.usual_place)
    part = _window_max(jnp.maximum(_enclosed(part), _enclosed(part.T).T), 2 * margin + 1)
    part = jnp.where(is_missing, 1, part)
    return Part(resample(part[..., None], *map(linear_matrix, part.shape, shape))[..., 0], share)


@jax.jit
def without_specks(patch_scores: Float[Array, "h w"], part: Float[Array, "h w"]) -> Float[Array, "h w"]:
    """Cuts the narrow peaks off the scores beside the part, by a morphological opening. Wide ones stay."""
    reach = min(patch_scores.shape) // 5
    side = 2 * reach + 1
    # Only whole windows count. A speck in a corner would fill the quarter of one that lies in the image.
    is_whole = np.pad(np.ones(np.subtract(patch_scores.shape, 2 * reach), np.float32), reach)
    opened = _window_max(-_window_max(-patch_scores, side) * is_whole, side)
    return part * patch_scores + (1 - part) * opened
