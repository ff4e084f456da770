"""The autoencoders of Abati et al. (CVPR 2019), for clips, images and vectors.

Inside them every sample is a clip whose time steps are folded into its channels. An image has one time
step, and a vector has one time step and one pixel.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from anomaly_jax.ops.folded_convolution import FoldedClips, fold_time, output_time_steps
from cman_jax.network.layers import BatchNorm, Conv, Dense

Direction = Literal["down", "up", "same"]


class BlockSpec(NamedTuple):
    """The output channels and the strides of a residual block."""

    channels: int
    time_stride: int = 1
    space_stride: int = 2


@dataclass(frozen=True, kw_only=True)
class AutoencoderSpec:
    """The sizes of an autoencoder.

    Attributes:
        sample_shape: (time, height, width, channels) for a clip, (height, width, channels) for an image,
            or (features,) for a vector.
        down: the encoder's residual blocks. Vectors have none.
        up: the decoder's residual blocks. Vectors have none.
        stem_channels: if not 0, the encoder starts with an unpadded convolution of this many channels,
            and the encoder and the decoder each get one more residual block, which keeps the size.
        hidden_size: if not 0, there is a dense layer of this width on each side of the code.
        code_size: the number of values in a code.

    Raises:
        ValueError: if the decoder cannot produce `sample_shape`.
    """

    sample_shape: tuple[int, ...]
    down: tuple[BlockSpec, ...] = ()
    up: tuple[BlockSpec, ...] = ()
    stem_channels: int = 0
    hidden_size: int = 0
    code_size: int = 64

    def __post_init__(self) -> None:
        frames, height, width, _ = self.clip_shape
        time_factor = math.prod(block.time_stride for block in self.up)
        divides = frames % time_factor == height % self.upscaling == width % self.upscaling == 0
        same_in_time = time_factor == math.prod(block.time_stride for block in self.down)
        if not (divides and same_in_time and bool(self.down) == bool(self.up)):
            raise ValueError(
                f"autoencoder does not fit inputs of the shape {self.sample_shape}: the total stride of its "
                "up blocks must divide that shape, and its up and down blocks must have the same total "
                "stride in time"
            )

    @property
    def temporal(self) -> bool:
        """Whether the samples are clips."""
        return len(self.sample_shape) == 4

    @property
    def clip_shape(self) -> tuple[int, ...]:
        """The shape of a sample as a clip: (time, height, width, channels)."""
        return (1,) * (4 - len(self.sample_shape)) + self.sample_shape

    @property
    def upscaling(self) -> int:
        """The factor by which the decoder's blocks enlarge the height and the width."""
        return math.prod(block.space_stride for block in self.up)


class ResidualBlock(nn.Module, kw_only=True):
    """Two convolutions and a skip connection.

    Attributes:
        spec: the channels and the strides.
        direction: "down" makes the input smaller, "up" makes it larger, and "same" keeps its shape.
        temporal: whether the kernels extend over time.
        dtype: the precision of the products.
        axis_name: for the batch norms.
    """

    spec: BlockSpec
    direction: Direction
    temporal: bool
    dtype: str
    axis_name: str | None

    @nn.compact
    def __call__(self, x: FoldedClips, time_steps: int, *, training: bool) -> tuple[FoldedClips, int]:
        """Returns the output and its number of time steps."""
        channels, time_stride, space_stride = self.spec
        up = self.direction == "up"
        # A kernel size is (time, space). A length of 2 keeps the encoder from seeing later frames.
        if self.temporal:
            first, second, skip = ((5, 5), (3, 3), (5, 5)) if up else ((2, 3), (2, 3), (1, 1))
        else:
            first, second, skip = ((1, 5), (1, 3), (1, 1)) if up else ((1, 3), (1, 3), (1, 1))
        new_steps = output_time_steps(time_steps, time_stride, transposed=up)
        conv = partial(Conv, features=channels, dtype=self.dtype)
        strided = partial(conv, time_steps=time_steps, strides=(time_stride, space_stride), transposed=up)
        norm = partial(BatchNorm, time_steps=new_steps, axis_name=self.axis_name)

        y = strided(kernel_size=first, name="first")(x)
        y = nn.leaky_relu(norm(name="first_norm")(y, training=training))
        y = conv(kernel_size=second, time_steps=new_steps, name="second")(y)
        y = norm(name="second_norm")(y, training=training)
        if self.direction != "same":
            x = strided(kernel_size=skip, name="skip")(x)
            x = norm(name="skip_norm")(x, training=training)
        return nn.leaky_relu(y + x), new_steps


class _AutoencoderBase(nn.Module, kw_only=True):
    """The attributes and the layers that the encoder and the decoder have in common."""

    spec: AutoencoderSpec
    dtype: str = "float32"
    axis_name: str | None = None

    @nn.nowrap
    def residual_blocks(
        self, x: FoldedClips, steps: int, direction: Direction, specs: tuple[BlockSpec, ...], training: bool
    ) -> tuple[FoldedClips, int]:
        for index, spec in enumerate(specs):
            block = ResidualBlock(
                spec=spec,
                direction=direction,
                temporal=self.spec.temporal,
                dtype=self.dtype,
                axis_name=self.axis_name,
                name=f"{direction}{index}",
            )
            x, steps = block(x, steps, training=training)
        return x, steps

    @nn.nowrap
    def dense_layer(self, x: Array, features: int, name: str, training: bool) -> Array:
        if self.spec.temporal:
            x = Dense(features=features, dtype=self.dtype, name=name)(x)
            return nn.tanh(x) if name == "hidden" else nn.leaky_relu(x)
        # The gradient of a bias before a batch norm is only rounding error, which Adam would amplify.
        x = Dense(features=features, use_bias=False, dtype=self.dtype, name=name)(x)
        return nn.leaky_relu(BatchNorm(axis_name=self.axis_name, name=f"{name}_norm")(x, training=training))


class Encoder(_AutoencoderBase, kw_only=True):
    """Turns samples into codes. Its attributes are `spec`, `dtype` and `axis_name`, as in `CmanNetwork`."""

    @nn.compact
    def __call__(self, x: Float[Array, "n ..."], *, training: bool = False) -> Float[Array, "n ... code"]:
        """Encodes a batch.

        Args:
            x: samples of the shape `spec.sample_shape`.
            training: whether the batch norms use this batch's statistics and update their running ones.

        Returns:
            Codes with values from 0 to 1. An image or a vector gets one code. A clip gets a sequence of
            codes, and none of them depends on later frames.
        """
        spec, n = self.spec, len(x)
        steps = spec.clip_shape[0]
        x = fold_time(x.reshape(n, *spec.clip_shape))
        if spec.stem_channels:
            stem = Conv(
                features=spec.stem_channels,
                kernel_size=(1, 3),
                time_steps=steps,
                dtype=self.dtype,
                name="stem",
            )
            x = nn.leaky_relu(stem(x)[:, 1:-1, 1:-1])
            x, _ = self.residual_blocks(x, steps, "same", (BlockSpec(spec.stem_channels, 1, 1),), training)
        x, steps = self.residual_blocks(x, steps, "down", spec.down, training)
        # Flatten each time step into one vector.
        x = x.reshape(n, -1, steps, x.shape[-1] // steps).swapaxes(1, 2).reshape(n, steps, -1)
        if spec.hidden_size:
            x = self.dense_layer(x, spec.hidden_size, "hidden", training)
        z = nn.sigmoid(Dense(features=spec.code_size, dtype="float32", name="code")(x))
        return z if spec.temporal else z[:, 0]


class Decoder(_AutoencoderBase, kw_only=True):
    """Turns codes into samples. Its attributes are `spec`, `dtype` and `axis_name`, as in `CmanNetwork`."""

    @nn.compact
    def __call__(self, z: Float[Array, "n ... code"], *, training: bool = False) -> Float[Array, "n ..."]:
        """Decodes a batch.

        Args:
            z: codes, in the shape that the encoder gives.
            training: whether the batch norms use this batch's statistics and update their running ones.

        Returns:
            Samples of the shape `spec.sample_shape`.
        """
        spec, n = self.spec, len(z)
        frames, height, width, channels = spec.clip_shape
        rows, columns = height // spec.upscaling, width // spec.upscaling
        x = z.reshape(n, -1, spec.code_size)
        steps = x.shape[1]
        if spec.hidden_size:
            x = self.dense_layer(x, spec.hidden_size, "hidden", training)
        if spec.down:
            x = self.dense_layer(x, rows * columns * spec.down[-1].channels, "grid", training)
        # Arrange each time step's vector as a grid, and fold time into the channels.
        x = x.reshape(n, steps, rows * columns, -1).swapaxes(1, 2).reshape(n, rows, columns, -1)
        x, steps = self.residual_blocks(x, steps, "up", spec.up, training)
        if spec.stem_channels:
            x, _ = self.residual_blocks(x, steps, "same", (BlockSpec(spec.up[-1].channels, 1, 1),), training)
        x = Dense(features=channels, dtype=self.dtype, name="output")(x.reshape(n, height, width, frames, -1))
        return jnp.moveaxis(x, 3, 1).reshape(n, *spec.sample_shape)
