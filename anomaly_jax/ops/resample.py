"""Resizing and blurring as products with constant matrices, which every backend computes alike."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from anomaly_jax.ops.precision import contract


def _sources(old: int, new: int) -> np.ndarray:
    """Where the centre of each new pixel lies among the old ones."""
    return (np.arange(new)[:, None] + 0.5) * old / new - 0.5


def linear_matrix(old: int, new: int) -> Float[np.ndarray, "new old"]:
    """Linear interpolation between pixel centres, antialiased where it shrinks."""
    weights = np.maximum(0, 1 - np.abs(_sources(old, new) - np.arange(old)) / max(old / new, 1))
    return weights / weights.sum(axis=1, keepdims=True)


def _cubic(x: np.ndarray, a: float) -> np.ndarray:
    x = np.abs(x)
    return np.select([x < 1, x < 2], [((a + 2) * x - (a + 3)) * x**2 + 1, a * (((x - 5) * x + 8) * x - 4)])


def cubic_matrix(old: int, new: int, antialias: bool) -> Float[np.ndarray, "new old"]:
    """Cubic interpolation as in PyTorch, whose two modes differ in kernel and in edge handling."""
    if antialias:
        weights = _cubic((_sources(old, new) - np.arange(old)) / max(old / new, 1), a=-0.5)
        return weights / weights.sum(axis=1, keepdims=True)
    taps = np.arange(-2, old + 2)
    return _cubic(_sources(old, new) - taps, a=-0.75) @ np.eye(old)[taps.clip(0, old - 1)]


def blur_matrix(size: int, sigma: float) -> Float[np.ndarray, "size size"]:
    """A Gaussian blur that renormalises at the edges, so that a defect there keeps its strength."""
    offsets = np.abs(np.arange(size)[:, None] - np.arange(size)) / sigma
    weights = np.exp(-0.5 * offsets**2) * (offsets <= 4)
    return weights / weights.sum(axis=1, keepdims=True)


def _along_columns(matrix: np.ndarray, grid: Float[Array, "h w c"]) -> Float[Array, "h W c"]:
    return contract("hWw,hwc->hWc", jnp.broadcast_to(matrix, (len(grid), *matrix.shape)), grid)


def _down_rows(matrix: np.ndarray | Array, grid: Float[Array, "h w c"]) -> Float[Array, "H w c"]:
    return contract("Hh,hx->Hx", jnp.asarray(matrix), grid.reshape(len(grid), -1)).reshape(
        -1, *grid.shape[1:]
    )


def resample(
    grid: Float[Array, "h w c"], rows: Float[np.ndarray, "H h"], columns: Float[np.ndarray, "W w"]
) -> Float[Array, "H W c"]:
    """Applies one matrix down the rows of a grid and another along its columns."""
    return contract("Ww,Hwc->HWc", jnp.asarray(columns), _down_rows(rows, grid))


def upsampled_rows(
    grids: Sequence[Float[Array, "h w c"]], rows: Int[Array, " b"] | np.ndarray, height: int, width: int
) -> Float[Array, "b width c"]:
    """Some rows of the sum of grids, each upsampled bilinearly to `height` by `width`."""
    tall = [_down_rows(jnp.asarray(linear_matrix(len(x), height))[rows], x) for x in grids]
    columns = np.concatenate([linear_matrix(x.shape[1], width) for x in grids], axis=1)
    return _along_columns(columns, jnp.concatenate(tall, axis=1))


Shapes = tuple[tuple[int, ...], ...]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sum_pyramid(shapes: Shapes, grids: list[Array]) -> Array:
    height, width, _ = shapes[0]
    return grids[0] + upsampled_rows(grids[1:], np.arange(height), height, width)


def _spread(shapes: Shapes, _: None, cotangent: Array) -> tuple[list[Array]]:
    # The automatic transpose contracts over axes that have no fast CPU kernel.
    (height, width, _channels), *coarse = shapes
    rows = np.concatenate([linear_matrix(shape[0], height) for shape in coarse], axis=1)
    wide = jnp.split(_down_rows(rows.T, cotangent), np.cumsum([shape[0] for shape in coarse])[:-1])
    narrow = [_along_columns(linear_matrix(s[1], width).T, x) for s, x in zip(coarse, wide, strict=True)]
    return ([cotangent, *narrow],)


_sum_pyramid.defvjp(lambda shapes, grids: (_sum_pyramid(shapes, grids), None), _spread)


def sum_pyramid(grids: Sequence[Float[Array, "h w c"]]) -> Float[Array, "H W c"]:
    """The sum of grids, each upsampled bilinearly to the size of the first."""
    first = sum((x for x in grids[1:] if x.shape == grids[0].shape), grids[0])
    levels = [first, *(x for x in grids if x.shape != first.shape)]
    return _sum_pyramid(tuple(x.shape for x in levels), levels) if len(levels) > 1 else first
