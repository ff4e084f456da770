"""Resizing and blurring as products with constant matrices, which give the same result on every backend."""

from collections.abc import Sequence
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from anomaly_jax.ops.precision import contract

Values = TypeVar("Values", np.ndarray, Array)


def _source_positions(old: int, new: int) -> np.ndarray:
    """Where the centre of each new pixel lies among the old ones."""
    return (np.arange(new)[:, None] + 0.5) * old / new - 0.5


def linear_matrix(old: int, new: int) -> Float[np.ndarray, "new old"]:
    """The matrix that resizes `old` pixels to `new` by linear interpolation, antialiased if it shrinks."""
    weights = np.maximum(0, 1 - np.abs(_source_positions(old, new) - np.arange(old)) / max(old / new, 1))
    return weights / weights.sum(axis=1, keepdims=True)


def cubic_kernel(x: Values, a: float) -> Values:
    """Keys' kernel with the parameter `a`, of NumPy or JAX arrays."""
    x = abs(x)
    near, far = ((a + 2) * x - (a + 3)) * x**2 + 1, a * (((x - 5) * x + 8) * x - 4)
    return near * (x < 1) + far * (x >= 1) * (x < 2)


def cubic_matrix(old: int, new: int, antialias: bool) -> Float[np.ndarray, "new old"]:
    """The matrix that resizes `old` pixels to `new` by cubic interpolation.

    It follows PyTorch, where `antialias` also changes the kernel and the handling of the edges.
    """
    if antialias:
        weights = cubic_kernel((_source_positions(old, new) - np.arange(old)) / max(old / new, 1), a=-0.5)
        return weights / weights.sum(axis=1, keepdims=True)
    taps = np.arange(-2, old + 2)
    return cubic_kernel(_source_positions(old, new) - taps, a=-0.75) @ np.eye(old)[taps.clip(0, old - 1)]


def blur_matrix(size: int, sigma: float) -> Float[np.ndarray, "size size"]:
    """The matrix of a Gaussian blur. Each row sums to 1, so a defect at the edge keeps its strength."""
    offsets = np.abs(np.arange(size)[:, None] - np.arange(size)) / sigma
    weights = np.where(offsets <= 4, np.exp(-0.5 * offsets**2), 0)
    return weights / weights.sum(axis=1, keepdims=True)


def _along_columns(matrix: np.ndarray, grid: Float[Array, "h w c"]) -> Float[Array, "h W c"]:
    return contract("hWw,hwc->hWc", jnp.broadcast_to(matrix, (len(grid), *matrix.shape)), grid)


def _down_rows(matrix: np.ndarray | Array, grid: Float[Array, "h w c"]) -> Float[Array, "H w c"]:
    rows = contract("Hh,hx->Hx", jnp.asarray(matrix), grid.reshape(len(grid), -1))
    return rows.reshape(-1, *grid.shape[1:])


def resample(
    grid: Float[Array, "h w c"],
    rows: Float[np.ndarray | Array, "H h"],
    columns: Float[np.ndarray | Array, "W w"],
) -> Float[Array, "H W c"]:
    """Resizes or blurs a grid.

    Args:
        grid: an image or a feature grid.
        rows: the matrix for the vertical direction, such as a `linear_matrix`.
        columns: the matrix for the horizontal direction.

    Returns:
        The new grid, in float32.
    """
    return contract("Ww,Hwc->HWc", jnp.asarray(columns), _down_rows(rows, grid))


def upsampled_rows(
    grids: Sequence[Float[Array, "h w c"]], rows: Int[Array, " b"] | np.ndarray, height: int, width: int
) -> Float[Array, "b width c"]:
    """Upsamples grids bilinearly and adds them, but computes only some rows of the sum.

    Args:
        grids: grids of any sizes, with the same number of channels.
        rows: the indices of the rows to compute.
        height: the height of the whole sum.
        width: the width of the sum.

    Returns:
        Those rows of the sum.
    """
    tall = [_down_rows(jnp.asarray(linear_matrix(len(x), height))[rows], x) for x in grids]
    columns = np.concatenate([linear_matrix(x.shape[1], width) for x in grids], axis=1)
    return _along_columns(columns, jnp.concatenate(tall, axis=1))


Shapes = tuple[tuple[int, ...], ...]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sum_pyramid(shapes: Shapes, grids: list[Array]) -> Array:
    height, width, _ = shapes[0]
    return grids[0] + upsampled_rows(grids[1:], np.arange(height), height, width)


def _sum_pyramid_backward(shapes: Shapes, _residuals: None, cotangent: Array) -> tuple[list[Array]]:
    # The automatic transpose contracts over axes that have no fast CPU kernel.
    (height, width, _), *coarse = shapes
    rows = np.concatenate([linear_matrix(shape[0], height) for shape in coarse], axis=1)
    boundaries = np.cumsum([shape[0] for shape in coarse])[:-1]
    short_grids = jnp.split(_down_rows(rows.T, cotangent), boundaries)
    gradients = [cotangent]
    for (_, coarse_width, _), grid in zip(coarse, short_grids, strict=True):
        gradients.append(_along_columns(linear_matrix(coarse_width, width).T, grid))
    return (gradients,)


_sum_pyramid.defvjp(lambda shapes, grids: (_sum_pyramid(shapes, grids), None), _sum_pyramid_backward)


def sum_pyramid(grids: Sequence[Float[Array, "h w c"]]) -> Float[Array, "H W c"]:
    """The sum of grids, each upsampled bilinearly to the size of the first."""
    first = sum((x for x in grids[1:] if x.shape == grids[0].shape), grids[0])
    levels = [first, *(x for x in grids if x.shape != first.shape)]
    return _sum_pyramid(tuple(x.shape for x in levels), levels) if len(levels) > 1 else first
