"""Convolutions with frozen weights, in the form that each backend runs fastest."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from anomaly_jax.ops.convolution import as_bits, native, prefers_products
from anomaly_jax.ops.precision import matmul

_NARROW = 64
"""With this many channels or fewer, gathering the windows costs more than the faster product saves."""


def window_slices(x: Float[Array, "n h w c"], *, size: int, stride: int) -> list[Float[Array, "n H W c"]]:
    """The input as each position of a sliding square window sees it.

    Their maximum or their mean is pooling, which a CPU runs much faster in this form.

    Args:
        x: a batch of grids. It is padded with `size // 2` zeros on every side.
        size: the side of the window, an odd number.
        stride: the step of the window.

    Returns:
        A shifted copy of `x` for each of the size² positions, row by row.
    """
    n, height, width, channels = x.shape
    margin = (size // 2, size // 2)
    padded = jnp.pad(x, ((0, 0), margin, margin, (0, 0)))
    # Older versions of JAX turn an index with a step into a gather.
    return [
        jax.lax.slice(padded, (0, i, j, 0), (n, i + height, j + width, channels), (1, stride, stride, 1))
        for i in range(size)
        for j in range(size)
    ]


def frozen_conv2d(
    x: Float[Array, "n h w i"], kernel: Float[Array, "k k i o"], *, stride: int, dtype: str
) -> Float[Array, "n H W o"]:
    """A square convolution, padded by half its size, for inference only.

    On a CPU, a convolution is no faster in bfloat16, but a matrix product is. So there, each window
    becomes a row of a matrix (im2col).

    Args:
        x: a batch of grids.
        kernel: the weights, with an odd side.
        stride: the step of the window.
        dtype: the precision of the products.

    Returns:
        The result in float32.
    """
    size, _, inputs, outputs = kernel.shape
    if not prefers_products(dtype) or (size > 1 and inputs <= _NARROW):
        return native(x, kernel, stride, (size // 2, size // 2), dtype)
    windows = jnp.concatenate(window_slices(as_bits(x), size=size, stride=stride), axis=-1).view(dtype)
    return matmul(windows, kernel.reshape(-1, outputs), dtype)
