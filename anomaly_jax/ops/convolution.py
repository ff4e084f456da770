"""Two-dimensional convolutions, in the form that each backend runs fastest.

On a CPU, bfloat16 does not speed up a convolution, but it does speed up a matrix product. So there a
bfloat16 convolution is written as matrix products.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from anomaly_jax.ops.precision import matmul

Padding = tuple[int, int]
"""The number of zeros before and after the image. Rows and columns get the same padding."""

_CHUNK_PIXELS = 4096


def prefers_products(dtype: str) -> bool:
    """Whether a convolution in `dtype` is faster as matrix products on this backend."""
    return dtype != "float32" and jax.default_backend() == "cpu"


def native(
    x: Float[Array, "n h w i"], kernel: Float[Array, "k k i o"], stride: int, padding: Padding, dtype: str
) -> Float[Array, "n H W o"]:
    """The backend's own convolution.

    Args:
        x: a batch of images.
        kernel: the weights.
        stride: for rows and columns.
        padding: for rows and columns.
        dtype: the precision of the products. A CPU always uses float32, which is no slower there.

    Returns:
        The output in float32.
    """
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
    """Rounds to bfloat16 and returns the bits as integers.

    XLA copies integers as they are, but it would convert bfloat16 to float32 and back for each copy.
    """
    return x.astype(jnp.bfloat16).view(jnp.uint16)


def _shifted_copies(bits: Array, axis: int, padding: Padding, onto: int) -> Array:
    """One shifted copy for each kernel position along `axis`. The copies are joined along the axis `onto`."""
    padded = jnp.pad(bits, [padding if a == axis else (0, 0) for a in range(bits.ndim)])
    copies = [
        jax.lax.slice_in_dim(padded, i, i + bits.shape[axis], axis=axis) for i in range(sum(padding) + 1)
    ]
    return jnp.concatenate(copies, axis=onto).view(jnp.bfloat16)


def _kernel_matrix(kernel: Float[Array, "k k i o"]) -> Float[Array, "column_i row_o"]:
    return kernel.astype(jnp.bfloat16).transpose(1, 2, 0, 3).reshape(-1, len(kernel) * kernel.shape[-1])


def _apply_kernel_rows(shifted: Float[Array, "n h w column_i"], matrix: Array, padding: Padding) -> Array:
    """Applies all rows of the kernel in one product, then shifts each row's result and adds them up.

    For a kernel of side k this copies the image 2k times. Gathering whole windows would copy it k² times.
    """
    rows = jnp.split(matmul(shifted, matrix, "bfloat16"), sum(padding) + 1, axis=-1)
    offsets = range(padding[0], -padding[1] - 1, -1)
    moved = [
        jax.lax.pad(y, 0.0, [(0, 0, 0), (i, -i, 0), (0, 0, 0), (0, 0, 0)])
        for i, y in zip(offsets, rows, strict=True)
    ]
    return sum(moved[1:], moved[0])


def _chunks(x: Array) -> Array:
    """Splits a batch into equal parts that fit in the CPU's cache."""
    limit = max(1, _CHUNK_PIXELS // (x.shape[1] * x.shape[2]))
    size = next(size for size in range(limit, 0, -1) if x.shape[0] % size == 0)
    return x.reshape(-1, size, *x.shape[1:])


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _conv_by_matmul(x: Array, kernel: Array, padding: Padding) -> Array:
    matrix = _kernel_matrix(kernel)
    result = jax.lax.map(
        lambda chunk: _apply_kernel_rows(_shifted_copies(as_bits(chunk), 2, padding, 3), matrix, padding),
        _chunks(x),
    )
    return result.reshape(*x.shape[:-1], -1)


def _backward(padding: Padding, saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    x, kernel = saved
    side, _, inputs, outputs = kernel.shape
    matrix = _kernel_matrix(kernel[::-1, ::-1].swapaxes(2, 3))

    def add(kernel_gradient: Array, chunk: tuple[Array, Array]) -> tuple[Array, Array]:
        # Without the barrier, XLA folds the transposition into a product that has no fast CPU kernel.
        planes = jax.lax.optimization_barrier(as_bits(chunk[0]).transpose(3, 0, 1, 2))
        by_row = _shifted_copies(planes, 2, padding, 0).reshape(side * inputs, -1)
        by_column = _shifted_copies(as_bits(chunk[1]), 2, padding[::-1], 3)
        kernel_gradient += matmul(by_row, by_column.reshape(-1, side * outputs), "bfloat16")
        return kernel_gradient, _apply_kernel_rows(by_column, matrix, padding[::-1])

    kernel_gradient, x_gradient = jax.lax.scan(
        add, jnp.zeros(matrix.shape[::-1]), (_chunks(x), _chunks(cotangent))
    )
    return x_gradient.reshape(x.shape), kernel_gradient.reshape(side, inputs, side, outputs).swapaxes(1, 2)[
        :, ::-1
    ]


_conv_by_matmul.defvjp(
    lambda x, kernel, padding: (_conv_by_matmul(x, kernel, padding), (x, kernel)), _backward
)


def conv2d_same(
    x: Float[Array, "n h w i"], kernel: Float[Array, "k k i o"], padding: Padding, dtype: str
) -> Float[Array, "n h w o"]:
    """A convolution with a stride of 1 that keeps the image's size. Its backward pass is fast too.

    Args:
        x: a batch of images.
        kernel: the weights, with a side of k.
        padding: its two numbers must add up to k - 1.
        dtype: the precision of the products, "float32" or "bfloat16".

    Returns:
        The output in float32.
    """
    if len(kernel) == 1:
        return matmul(x, kernel[0, 0], dtype)
    if prefers_products(dtype):
        return _conv_by_matmul(x, kernel, padding)
    return native(x, kernel, 1, padding, dtype)
