"""Gives a window of the frame more than its share of the pixels.

Nothing is cropped. What lies outside the window is squeezed into the pixels that remain, so a second part or
a loose piece is still seen. Each axis is stretched by itself, with a matrix that JAX can trace.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from anomaly_jax.ops.resample import cubic_kernel, resample

Shape = tuple[int, int]


class Window(NamedTuple):
    """Each field has a value for the vertical axis, and one for the horizontal axis."""

    start: Float[Array | np.ndarray, " 2"]
    """As a share of the frame."""
    size: Float[np.ndarray, " 2"]
    """As a share of the frame, below 1."""
    zoom: Float[np.ndarray, " 2"]
    """How many times as many pixels it gets. `size * zoom` is below 1."""

    def enlarged(self, shape: tuple[int, ...]) -> Shape:
        """The size that the whole frame has at the resolution of the window."""
        return round(shape[0] * float(self.zoom[0])), round(shape[1] * float(self.zoom[1]))

    def zoomed(self, frame: Float[Array | np.ndarray, "H W c"], shape: Shape) -> Float[Array, "h w c"]:
        """A frame, best of the `enlarged` size, as a picture of this shape."""
        return _stretched(frame, self._from_frame, shape)

    def restored(self, values: Float[Array | np.ndarray, "h w"]) -> Float[Array, "H W"]:
        """A map of a `zoomed` picture, lined up with the frame again."""
        to_frame = _Stretch(self.start, self.size, self.zoom, self._squeeze)
        return _stretched(values[..., None], to_frame, self.enlarged(values.shape))[..., 0]

    def areas(self, shape: Shape) -> Float[Array, "h w"]:
        """How much of the frame each cell of a `zoomed` picture shows. Without the zoom, it would be 1."""
        return _areas(self._from_frame, shape)

    @property
    def _from_frame(self) -> "_Stretch":
        return _Stretch(self.start * self._squeeze, self.size * self.zoom, 1 / self.zoom, 1 / self._squeeze)

    @property
    def _squeeze(self) -> Float[np.ndarray, " 2"]:
        """The zoom outside the window, which is at most 1."""
        return (1 - self.size * self.zoom) / (1 - self.size)


class _Stretch(NamedTuple):
    """A resizing by one factor inside a window, and by another outside it. It has values for both axes."""

    start: Float[Array | np.ndarray, " 2"]
    """Where the window starts, as a share of the result."""
    size: Float[np.ndarray, " 2"]
    """The window's share of the result."""
    inner: Float[np.ndarray, " 2"]
    """The share of the source that is passed for each share of the result, inside the window."""
    outer: Float[np.ndarray, " 2"]
    """The same outside the window."""

    def sources(self, axis: int, cells: int) -> Float[Array, " cells+1"]:
        """Where the borders of the result's cells lie, as shares of the source."""
        borders = jnp.asarray(np.linspace(0, 1, cells + 1, dtype=np.float32))
        within = (borders - self.start[axis]).clip(0, self.size[axis])
        return within * self.inner[axis] + (borders - within) * self.outer[axis]


def _matrix(sources: Float[Array, " new+1"], old: int) -> Float[Array, "new old"]:
    """Cubic interpolation with antialiasing, along one axis."""
    centres, widths = old * (sources[1:] + sources[:-1]) / 2 - 0.5, jnp.maximum(old * jnp.diff(sources), 1)
    weights = cubic_kernel((centres[:, None] - np.arange(old, dtype=np.float32)) / widths[:, None], a=-0.5)
    return weights / weights.sum(axis=1, keepdims=True)


@partial(jax.jit, static_argnums=2)
def _stretched(grid: Float[Array, "h w c"], stretch: _Stretch, shape: Shape) -> Float[Array, "H W c"]:
    return resample(grid, *(_matrix(stretch.sources(axis, shape[axis]), grid.shape[axis]) for axis in (0, 1)))


@partial(jax.jit, static_argnums=1)
def _areas(stretch: _Stretch, shape: Shape) -> Float[Array, "h w"]:
    heights, widths = (cells * jnp.diff(stretch.sources(axis, cells)) for axis, cells in enumerate(shape))
    return heights[:, None] * widths
