"""Layers of frozen networks, in the form that each backend runs fastest."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from anomaly_jax.ops.convolution import as_bits, native, prefers_products
from anomaly_jax.ops.precision import matmul


def taps(x: Array, size: int, stride: int) -> list[Array]:
    """What each place of a square window sees of (n, height, width, channels), padded by half its size."""
    n, height, width, channels = x.shape
    margin = (size // 2,) * 2
    padded = jnp.pad(x, ((0, 0), margin, margin, (0, 0)))
    # Older versions of JAX turn an index with a step into a gather.
    return [
        jax.lax.slice(padded, (0, i, j, 0), (n, i + height, j + width, channels), (1, stride, stride, 1))
        for i in range(size)
        for j in range(size)
    ]


class Dense(nn.Module):
    """An affine map whose product is in `dtype` and whose result is float32."""

    features: int
    dtype: str
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: Float[Array, "... i"]) -> Float[Array, "... o"]:
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (x.shape[-1], self.features))
        y = matmul(x, kernel, self.dtype)
        return y + self.param("bias", nn.initializers.zeros, (self.features,)) if self.use_bias else y


class Conv(nn.Module):
    """A square convolution, padded by half its size."""

    features: int
    size: int
    stride: int
    dtype: str

    @nn.compact
    def __call__(self, x: Float[Array, "n h w i"]) -> Float[Array, "n H W o"]:
        shape = (self.size, self.size, x.shape[-1], self.features)
        kernel = self.param("kernel", nn.initializers.he_normal(), shape)
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        margin, stride = (self.size // 2,) * 2, self.stride
        # A narrow input's windows cost more to gather than their faster product saves.
        if not prefers_products(self.dtype) or (self.size > 1 and x.shape[-1] <= 64):
            return bias + native(x, kernel, stride, margin, self.dtype)
        windows = jnp.concatenate(taps(as_bits(x), self.size, stride), axis=-1).view(self.dtype)
        return bias + matmul(windows, kernel.reshape(-1, self.features), self.dtype)
