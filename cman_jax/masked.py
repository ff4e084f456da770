"""Masked autoregressive layers, and the density estimator that is built of them."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from anomaly_jax.ops.precision import matmul

__all__ = ["Estimator", "MaskedDense", "MaskedTemporal"]

_INIT = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


def _product(x: Array, kernel: Array, dtype: str | None) -> Array:
    return x @ kernel if dtype is None else matmul(x, kernel, dtype)


class MaskedDense(nn.Module):
    """A dense layer in which position i sees the positions j < i (type A) or j ≤ i (type B).

    The positions are cut into blocks. Only weights within a block need a mask, and those from later
    blocks do not exist, so 8 blocks store and update 56% of a full kernel.

    Attributes:
        features: the output channels of each position.
        mask: "A" or "B".
        blocks: the most blocks to cut.
        dtype: "float32" or "bfloat16" fixes the precision of the products and trains faster on a CPU,
            but rules out forward-mode differentiation.

    >>> import jax
    >>> layer, x = MaskedDense(features=5, mask="A"), jnp.ones((2, 16, 3))
    >>> layer.apply(layer.init(jax.random.key(0), x), x).shape
    (2, 16, 5)
    """

    features: int
    mask: str
    blocks: int = 8
    dtype: str | None = None

    @nn.compact
    def __call__(self, x: Float[Array, "... position i"]) -> Float[Array, "... position o"]:
        if self.mask not in ("A", "B"):
            raise ValueError(f'the mask is "A" or "B", not {self.mask!r}')
        *leading, positions, channels = x.shape
        flat, outputs = x.reshape(*leading, -1), []
        for index, block in enumerate(np.array_split(np.arange(positions), min(self.blocks, positions))):
            start, stop = block[0] * channels, (block[-1] + 1) * channels
            visible = block[:, None] < block + (self.mask == "B")
            mask = visible.repeat(channels, axis=0).repeat(self.features, axis=1)
            y = _product(
                flat[..., start:stop], self.param(f"own{index}", _INIT, mask.shape) * mask, self.dtype
            )
            if start:
                earlier = self.param(f"earlier{index}", _INIT, (start, mask.shape[1]))
                y += _product(flat[..., :start], earlier, self.dtype)
            outputs.append(y)
        y = jnp.concatenate(outputs, axis=-1) + self.param(
            "bias", nn.initializers.zeros, (positions * self.features,)
        )
        return y.reshape(*leading, positions, self.features)


class MaskedTemporal(MaskedDense):
    """The paper's masked kernel over three time steps: it sees all of t − 1, t as masked, and no t + 1."""

    @nn.compact
    def __call__(self, x: Float[Array, "... time position i"]) -> Float[Array, "... time position o"]:
        now = MaskedDense(self.features, self.mask, self.blocks, self.dtype, name="now")(x)
        flat = x.reshape(*x.shape[:-2], -1)
        before = jnp.concatenate([jnp.zeros_like(flat[..., :1, :]), flat[..., :-1, :]], axis=-2)
        shape = flat.shape[-1], x.shape[-2] * self.features
        kernel = self.param("before", _INIT, shape)
        return now + _product(before, kernel, self.dtype).reshape(now.shape)


class Estimator(nn.Module):
    """For each value of a code, the logits of its bin given the values before it.

    Attributes:
        channels: of the hidden layers.
        bins: into which the range from 0 to 1 is cut.
        temporal: whether the codes have a time axis before their own.
    """

    channels: tuple[int, ...] = (32, 32, 32, 32)
    bins: int = 100
    temporal: bool = False
    dtype: str | None = None

    @nn.compact
    def __call__(self, z: Float[Array, "... d"]) -> Float[Array, "... d bins"]:
        layer = MaskedTemporal if self.temporal else MaskedDense
        first, *rest = *self.channels, self.bins
        x = layer(first, "A", 1, self.dtype, name="layer0")(z[..., None])
        for index, features in enumerate(rest, start=1):
            # Small kernels gain nothing from being cut.
            blocks = min(8, -(-features * x.shape[-1] // 128))
            x = layer(features, "B", blocks, self.dtype, name=f"layer{index}")(nn.leaky_relu(x))
        return x
