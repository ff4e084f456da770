"""The layers of the frozen networks. They multiply in `dtype`, and return float32."""

from collections.abc import Mapping
from typing import TypeAlias

import flax.linen as nn
import numpy as np
from jaxtyping import Array, Float

from anomaly_jax.ops.frozen_convolution import frozen_conv2d
from anomaly_jax.ops.precision import matmul

Weights: TypeAlias = Mapping[str, "np.ndarray | Weights"]
"""The parameters of a frozen network, as a Flax parameter tree."""


class Dense(nn.Module):
    """A dense layer."""

    features: int
    dtype: str
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: Float[Array, "... i"]) -> Float[Array, "... o"]:
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (x.shape[-1], self.features))
        y = matmul(x, kernel, self.dtype)
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,))
        return y


class Conv(nn.Module):
    """A square convolution, padded by half its size."""

    features: int
    size: int
    stride: int = 1
    dtype: str = "float32"

    @nn.compact
    def __call__(self, x: Float[Array, "n h w i"]) -> Float[Array, "n H W o"]:
        shape = (self.size, self.size, x.shape[-1], self.features)
        kernel = self.param("kernel", nn.initializers.he_normal(), shape)
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        return bias + frozen_conv2d(x, kernel, stride=self.stride, dtype=self.dtype)
