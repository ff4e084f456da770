"""The autoencoders of Abati et al. (CVPR 2019), for clips, images and vectors."""

import math
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from anomaly_jax.backbones.layers import Dense
from cman_jax.network.layers import BatchNorm, Conv, Folded

Level = tuple[int, int, int]
"""A block's channels, and its strides in time and in space."""


class Layout(NamedTuple):
    """The sizes of an autoencoder."""

    shape: tuple[int, ...]
    """Of a sample: (time, height, width, channels), the last three of those, or (features,)."""
    down: tuple[Level, ...]
    up: tuple[Level, ...]
    stem: int
    """If not 0, the channels of an unpadded convolution at the start, and of a residual block at each end."""
    hidden: int
    """If not 0, the width of a dense layer on each side of the code."""
    code: int

    @property
    def temporal(self) -> bool:
        return len(self.shape) == 4

    @property
    def clip(self) -> tuple[int, ...]:
        return (1,) * (4 - len(self.shape)) + self.shape

    @property
    def reduction(self) -> tuple[int, int]:
        """How many frames, and how many pixels a side, the decoder makes of one step and one cell."""
        return math.prod(level[1] for level in self.up), math.prod(level[2] for level in self.up)


class Block(nn.Module):
    """A residual block that goes "down", goes "up" or stays the "same" size."""

    direction: str
    level: Level
    steps: int
    temporal: bool
    dtype: str

    @nn.compact
    def __call__(self, x: Folded, training: bool) -> tuple[Folded, int]:
        features, pace, stride = self.level
        up = self.direction == "up"
        steps = self.steps * pace if up else self.steps // pace
        if self.temporal:
            first, second, skip = ((5, 5), (3, 3), (5, 5)) if up else ((2, 3), (2, 3), (1, 1))
        else:
            first, second, skip = (1, 5 if up else 3), (1, 3), (1, 1)

        def resized(size: tuple[int, int], name: str) -> Array:
            y = Conv(features, size, self.steps, (pace, stride), up, self.dtype, name=name)(x)
            return BatchNorm(steps, name=f"{name}_norm")(y, training)

        main = Conv(features, second, steps, dtype=self.dtype, name="second")(
            nn.leaky_relu(resized(first, "first"))
        )
        main = BatchNorm(steps, name="second_norm")(main, training)
        return nn.leaky_relu(main + (x if self.direction == "same" else resized(skip, "skip"))), steps


class _Half(nn.Module):
    layout: Layout
    dtype: str = "float32"

    @nn.nowrap
    def blocks(
        self, x: Folded, steps: int, direction: str, levels: tuple[Level, ...], training: bool
    ) -> tuple[Folded, int]:
        for index, level in enumerate(levels):
            block = Block(
                direction, level, steps, self.layout.temporal, self.dtype, name=f"{direction}{index}"
            )
            x, steps = block(x, training)
        return x, steps

    @nn.nowrap
    def dense(self, x: Array, features: int, name: str, training: bool) -> Array:
        # Before a batch norm, a bias has only rounding for a gradient, which Adam would follow at full speed.
        x = Dense(features, self.dtype, use_bias=self.layout.temporal, name=name)(x)
        if not self.layout.temporal:
            return nn.leaky_relu(BatchNorm(name=f"{name}_norm")(x, training))
        return nn.tanh(x) if name == "hidden" else nn.leaky_relu(x)


class Encoder(_Half):
    """A code from 0 to 1 for each sample, or for each few frames of a clip, from those and earlier frames."""

    @nn.compact
    def __call__(self, samples: Float[Array, "n ..."], training: bool = False) -> Float[Array, "n ... code"]:
        layout, n = self.layout, len(samples)
        steps, height, width, _ = layout.clip
        x = jnp.moveaxis(samples.reshape(n, *layout.clip), 1, 3).reshape(n, height, width, -1)
        if layout.stem:
            x = Conv(layout.stem, (1, 3), steps, dtype=self.dtype, name="stem")(x)[:, 1:-1, 1:-1]
            x, _ = self.blocks(nn.leaky_relu(x), steps, "same", ((layout.stem, 1, 1),), training)
        x, steps = self.blocks(x, steps, "down", layout.down, training)
        x = x.reshape(n, -1, steps, x.shape[-1] // steps).swapaxes(1, 2).reshape(n, steps, -1)
        if layout.hidden:
            x = self.dense(x, layout.hidden, "hidden", training)
        z = nn.sigmoid(Dense(layout.code, "float32", name="code")(x))
        return z if layout.temporal else z[:, 0]


class Decoder(_Half):
    """Samples from their codes."""

    @nn.compact
    def __call__(self, z: Float[Array, "n ... code"], training: bool = False) -> Float[Array, "n ..."]:
        layout, n = self.layout, len(z)
        frames, height, width, channels = layout.clip
        x, rows, columns = (
            z.reshape(n, -1, layout.code),
            *(side // layout.reduction[1] for side in (height, width)),
        )
        if layout.hidden:
            x = self.dense(x, layout.hidden, "hidden", training)
        steps = x.shape[1]
        if layout.down:
            x = self.dense(x, rows * columns * layout.down[-1][0], "grid", training)
        x = x.reshape(n, steps, rows * columns, -1).swapaxes(1, 2).reshape(n, rows, columns, -1)
        x, steps = self.blocks(x, steps, "up", layout.up, training)
        if layout.stem:
            x, _ = self.blocks(x, steps, "same", ((layout.up[-1][0], 1, 1),), training)
        x = Dense(channels, self.dtype, name="output")(x.reshape(n, height, width, frames, -1))
        return jnp.moveaxis(x, 3, 1).reshape(n, *layout.shape)
