"""Matrix products with an explicit precision, so that no result depends on a device's default."""

from functools import cache, partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

PRECISIONS = ("auto", "float32", "bfloat16")


@cache
def resolve_precision(precision: str) -> str:
    """Turns "auto" into bfloat16 where the hardware multiplies it natively, and float32 elsewhere."""
    if precision != "auto":
        return precision
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        cpuinfo = Path("/proc/cpuinfo")
        native = cpuinfo.exists() and "avx512_bf16" in cpuinfo.read_text()
    else:
        native = float(getattr(device, "compute_capability", 8)) >= 8
    return "bfloat16" if native else "float32"


def contract(subscripts: str, a: Array | np.ndarray, b: Array | np.ndarray, dtype: str = "float32") -> Array:
    """An einsum of two arrays.

    Args:
        subscripts: as for `jnp.einsum`.
        a: the first operand.
        b: the second operand.
        dtype: what both are rounded to. "float32" keeps all its digits, which by default a GPU would
            round to TF32, and a TPU to bfloat16.

    Returns:
        The result, which is summed in float32.
    """
    precision = jax.lax.Precision.HIGHEST if dtype == "float32" else jax.lax.Precision.DEFAULT
    return jnp.einsum(
        subscripts, a.astype(dtype), b.astype(dtype), precision=precision, preferred_element_type=jnp.float32
    )


def _matmul(x: Array, kernel: Array, dtype: str) -> Array:
    rows = contract("ni,io->no", x.reshape(-1, x.shape[-1]), kernel, dtype)
    return rows.reshape(*x.shape[:-1], kernel.shape[-1])


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def matmul(x: Float[Array, "... i"], kernel: Float[Array, "i o"], dtype: str) -> Float[Array, "... o"]:
    """`x @ kernel` with operands in `dtype`. So is the backward pass, which JAX would run in float32."""
    return _matmul(x, kernel, dtype)


def _forward(x: Array, kernel: Array, dtype: str) -> tuple[Array, tuple[Array, Array]]:
    return _matmul(x, kernel, dtype), (x, kernel)


def _backward(dtype: str, saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    x, kernel = saved
    # Without the barrier, XLA folds the transposition into a product that has no fast CPU kernel.
    transposed = jax.lax.optimization_barrier(x.reshape(-1, x.shape[-1]).T.astype(dtype))
    kernel_gradient = _matmul(transposed, cotangent.reshape(-1, kernel.shape[-1]), dtype)
    x_gradient = _matmul(cotangent, kernel.T, dtype)
    return x_gradient.astype(x.dtype), kernel_gradient.astype(kernel.dtype)


matmul.defvjp(_forward, _backward)
