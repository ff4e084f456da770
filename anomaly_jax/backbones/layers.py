"""Layers of frozen networks, in the form that each backend runs fastest."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from anomaly_jax.convolution import as_bits, correlate, native, prefers_products
from anomaly_jax.precision import matmul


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
        if stride == 1:
            return bias + correlate(x, kernel, margin, self.dtype)
        # A narrow input's windows cost more to gather than their faster product saves.
        if not prefers_products(self.dtype) or (self.size > 1 and x.shape[-1] <= 64):
            return bias + native(x, kernel, stride, margin, self.dtype)
        _, height, width, _ = x.shape
        padded = jnp.pad(as_bits(x), ((0, 0), margin, margin, (0, 0)))
        taps = [
            padded[:, i : i + height : stride, j : j + width : stride]
            for i in range(self.size)
            for j in range(self.size)
        ]
        windows = jnp.concatenate(taps, axis=-1).view(self.dtype)
        return bias + matmul(windows, kernel.reshape(-1, self.features), self.dtype)
