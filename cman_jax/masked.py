"""Masked autoregressive layers, and the density estimator that is built from them."""

import math

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from anomaly_jax.ops.precision import matmul
from cman_jax.initialisers import pytorch_uniform, zeros

__all__ = ["Estimator", "MaskedDense", "MaskedTemporal"]


def _product(x: Array, kernel: Array, dtype: str | None) -> Array:
    return x @ kernel if dtype is None else matmul(x, kernel, dtype)


class MaskedDense(nn.Module):
    """A dense layer in which position i sees the positions j < i (type A) or j ≤ i (type B).

    It maps `[..., position, channel]` to `[..., position, features]`.

    The kernel is stored as a block-triangular matrix. Only the blocks on the diagonal need a mask, and the
    blocks that would be all zero are left out. With 8 blocks a side, 56% of a full kernel is stored.

    Attributes:
        features: the output channels of each position.
        mask: "A" or "B".
        blocks: the largest number of groups into which the positions are split.
        dtype: "float32" or "bfloat16" sets the precision of the products, and trains faster on a CPU.
            Forward-mode differentiation works only with None.

    >>> import jax
    >>> layer, x = MaskedDense(features=5, mask="A", blocks=1), jnp.ones((2, 16, 3))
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
            raise ValueError(f'the mask must be "A" or "B", not {self.mask!r}')
        *leading, positions, channels = x.shape
        flat = x.reshape(*leading, -1)
        blocks = np.array_split(np.arange(positions), min(self.blocks, positions))
        # All blocks belong to one layer, so they share one fan-in: the mean over all output positions.
        inputs_seen = [(block[-1] + 1) * channels for block in blocks]
        init = pytorch_uniform(
            fan_in=float(np.average(inputs_seen, weights=[len(block) for block in blocks]))
        )
        outputs = []
        for index, block in enumerate(blocks):
            start, stop = block[0] * channels, (block[-1] + 1) * channels
            visible = block[:, None] < block if self.mask == "A" else block[:, None] <= block
            mask = visible.repeat(channels, axis=0).repeat(self.features, axis=1)
            own = self.param(f"own{index}", init, mask.shape) * mask
            y = _product(flat[..., start:stop], own, self.dtype)
            if start:
                earlier = self.param(f"earlier{index}", init, (start, mask.shape[1]))
                y += _product(flat[..., :start], earlier, self.dtype)
            outputs.append(y)
        bias = self.param("bias", zeros, (positions * self.features,))
        y = jnp.concatenate(outputs, axis=-1) + bias
        return y.reshape(*leading, positions, self.features)


class MaskedTemporal(MaskedDense):
    """The paper's masked layer for sequences of codes. It has the attributes of `MaskedDense`.

    It maps `[..., time, position, channel]` to `[..., time, position, features]`. The output at time t
    sees all positions at t − 1, the positions at t that the mask allows, and nothing later.
    """

    @nn.compact
    def __call__(self, x: Float[Array, "... time position i"]) -> Float[Array, "... time position o"]:
        now = MaskedDense(self.features, self.mask, blocks=self.blocks, dtype=self.dtype, name="now")(x)
        flat = x.reshape(*x.shape[:-2], -1)
        before = jnp.concatenate([jnp.zeros_like(flat[..., :1, :]), flat[..., :-1, :]], axis=-2)
        shape = flat.shape[-1], x.shape[-2] * self.features
        kernel = self.param("before", pytorch_uniform(fan_in=shape[0]), shape)
        return now + _product(before, kernel, self.dtype).reshape(now.shape)


class Estimator(nn.Module):
    """The autoregressive density estimator: it predicts each value of a code from the values before it.

    It maps codes `[..., d]` to logits `[..., d, bins]`.

    Attributes:
        channels: the channels of each hidden layer.
        bins: the number of equal bins into which the range from 0 to 1 is divided.
        temporal: whether the codes are sequences, of the shape `[..., time, d]`.
        dtype: as in `MaskedDense`.
    """

    channels: tuple[int, ...] = (32, 32, 32, 32)
    bins: int = 100
    temporal: bool = False
    dtype: str | None = None

    @nn.compact
    def __call__(self, z: Float[Array, "... d"]) -> Float[Array, "... d bins"]:
        layer = MaskedTemporal if self.temporal else MaskedDense
        first, *rest = *self.channels, self.bins
        x = layer(first, "A", blocks=1, dtype=self.dtype, name="layer0")(z[..., None])
        for index, features in enumerate(rest, start=1):
            # Small kernels gain nothing from being split.
            blocks = min(8, math.ceil(features * x.shape[-1] / 128))
            x = layer(features, "B", blocks=blocks, dtype=self.dtype, name=f"layer{index}")(nn.leaky_relu(x))
        return x
