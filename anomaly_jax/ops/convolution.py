"""Two-dimensional convolutions, in the form that each backend runs fastest.

On a CPU, a convolution gains nothing from bfloat16, but the same one written as a matrix product does.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from anomaly_jax.ops.precision import matmul

Padding = tuple[int, int]
"""The zeros before and after, on both axes."""

_CHUNK_PIXELS = 4096


def prefers_products(dtype: str) -> bool:
    return dtype != "float32" and jax.default_backend() == "cpu"


def native(
    x: Float[Array, "n h w i"], kernel: Float[Array, "k k i o"], stride: int, padding: Padding, dtype: str
) -> Float[Array, "n H W o"]:
    """The backend's own convolution, with a float32 result."""
    dtype = "float32" if prefers_products(dtype) else dtype
    return jax.lax.conv_general_dilated(
        x.astype(dtype),
        kernel.astype(dtype),
        (stride, stride),
        (padding, padding),
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        precision="highest" if dtype == "float32" else None,
    ).astype(jnp.float32)


def as_bits(x: Array) -> Array:
    """Rounded to bfloat16. Moving values about as integers stops XLA from widening them and back."""
    return x.astype(jnp.bfloat16).view(jnp.uint16)


def _shifts(bits: Array, axis: int, padding: Padding, onto: int) -> Array:
    """A copy for each of the kernel's taps along one axis, joined along another."""
    padded = jnp.pad(bits, [padding if a == axis else (0, 0) for a in range(bits.ndim)])
    copies = [
        jax.lax.slice_in_dim(padded, i, i + bits.shape[axis], axis=axis) for i in range(sum(padding) + 1)
    ]
    return jnp.concatenate(copies, axis=onto).view(jnp.bfloat16)


def _matrix(kernel: Float[Array, "k k i o"]) -> Float[Array, "column_i row_o"]:
    return kernel.astype(jnp.bfloat16).transpose(1, 2, 0, 3).reshape(-1, len(kernel) * kernel.shape[-1])


def _finish(shifted: Float[Array, "n h w column_i"], matrix: Array, padding: Padding) -> Array:
    """One product applies every row of the kernel, and their results are then added at their offsets.

    That moves 2k copies of the image, where gathering whole windows would move k².
    """
    rows = jnp.split(matmul(shifted, matrix, "bfloat16"), sum(padding) + 1, axis=-1)
    offsets = range(padding[0], -padding[1] - 1, -1)
    moved = [
        jax.lax.pad(y, 0.0, [(0, 0, 0), (i, -i, 0), (0, 0, 0), (0, 0, 0)])
        for i, y in zip(offsets, rows, strict=True)
    ]
    return sum(moved[1:], moved[0])


def _chunks(x: Array) -> Array:
    """Equal parts of a batch, small enough for the cache."""
    most = max(1, _CHUNK_PIXELS // (x.shape[1] * x.shape[2]))
    return x.reshape(-1, next(size for size in range(most, 0, -1) if x.shape[0] % size == 0), *x.shape[1:])


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _by_products(x: Array, kernel: Array, padding: Padding) -> Array:
    matrix = _matrix(kernel)
    result = jax.lax.map(
        lambda some: _finish(_shifts(as_bits(some), 2, padding, 3), matrix, padding), _chunks(x)
    )
    return result.reshape(*x.shape[:-1], -1)


def _backward(padding: Padding, saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    x, kernel = saved
    side, _, inputs, outputs = kernel.shape
    matrix = _matrix(kernel[::-1, ::-1].swapaxes(2, 3))

    def add(total: Array, chunk: tuple[Array, Array]) -> tuple[Array, Array]:
        # Without the barrier, XLA folds the transposition into a product that has no fast CPU kernel.
        planes = jax.lax.optimization_barrier(as_bits(chunk[0]).transpose(3, 0, 1, 2))
        by_row = _shifts(planes, 2, padding, 0).reshape(side * inputs, -1)
        by_column = _shifts(as_bits(chunk[1]), 2, padding[::-1], 3)
        total += matmul(by_row, by_column.reshape(-1, side * outputs), "bfloat16")
        return total, _finish(by_column, matrix, padding[::-1])

    total, by_x = jax.lax.scan(add, jnp.zeros(matrix.shape[::-1]), (_chunks(x), _chunks(cotangent)))
    return by_x.reshape(x.shape), total.reshape(side, inputs, side, outputs).swapaxes(1, 2)[:, ::-1]


_by_products.defvjp(lambda x, kernel, padding: (_by_products(x, kernel, padding), (x, kernel)), _backward)


def conv2d_same(
    x: Float[Array, "n h w i"], kernel: Float[Array, "k k i o"], padding: Padding, dtype: str
) -> Float[Array, "n h w o"]:
    """A convolution that keeps the size, and is fast to train. The padding adds up to `k - 1`."""
    if len(kernel) == 1:
        return matmul(x, kernel[0, 0], dtype)
    if prefers_products(dtype):
        return _by_products(x, kernel, padding)
    return native(x, kernel, 1, padding, dtype)
