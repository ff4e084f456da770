"""Convolutions over space and time, computed as plain 2D convolutions.

A CPU runs only one kind of convolution fast: 2D, with a stride of 1 and many channels. Two changes of
layout turn every other kind, transposed or not, into that one:

- Time is folded into the channels, so a clip has the shape (n, height, width, time × channels).
  An image is a clip with one time step.
- A stride is folded into the channels too ("space to depth"). The position of a pixel inside its square
  of stride × stride pixels is called its phase.
"""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from anomaly_jax.ops.convolution import Padding, conv2d_same

FoldedClips = Float[Array, "n h w time_channels"]


def fold_time(clips: Float[Array, "n time h w channels"]) -> FoldedClips:
    """Moves the time steps of a batch of clips into their channels."""
    n, _, height, width, _ = clips.shape
    return jnp.moveaxis(clips, 1, 3).reshape(n, height, width, -1)


def output_time_steps(time_steps: int, stride: int, *, transposed: bool) -> int:
    """The number of time steps after a convolution that has this stride in time."""
    return time_steps * stride if transposed else math.ceil(time_steps / stride)


def _kernel_indices(
    inputs: np.ndarray, outputs: np.ndarray, size: int, stride: int, transposed: bool
) -> np.ndarray:
    """Along one axis, the index of the weight that joins each input position to each output position.

    The index is `size` where no weight joins them.
    """
    inputs = inputs[..., None]
    offset = outputs - stride * inputs if transposed else inputs - stride * outputs
    index = offset + size // 2
    return np.where((index >= 0) & (index < size), index, size)


def _spatial_indices(size: int, stride: int, transposed: bool) -> tuple[np.ndarray, Padding]:
    """The kernel's indices by (offset, input phase, output phase), and the padding that the offsets need."""
    offsets = np.arange(-size, size + 1)
    input_phases, output_phases = (1, stride) if transposed else (stride, 1)
    inputs = input_phases * offsets[:, None] + np.arange(input_phases)
    indices = _kernel_indices(inputs, np.arange(output_phases), size, stride, transposed)
    used = (indices < size).any(axis=(1, 2))
    return indices[used], (-int(offsets[used][0]), int(offsets[used][-1]))


def _space_to_depth(x: Array, stride: int) -> Array:
    x = jnp.pad(x, ((0, 0), (0, -x.shape[1] % stride), (0, -x.shape[2] % stride), (0, 0)))
    n, height, width = len(x), x.shape[1] // stride, x.shape[2] // stride
    return x.reshape(n, height, stride, width, -1).swapaxes(2, 3).reshape(n, height, width, -1)


def _depth_to_space(x: Array, stride: int) -> Array:
    n, height, width, _ = x.shape
    rows = x.reshape(n, height, width, stride, -1).swapaxes(2, 3)
    return rows.reshape(n, height * stride, width * stride, -1)


def folded_conv3d(
    x: FoldedClips,
    kernel: Float[Array, "length k k i o"],
    *,
    strides: tuple[int, int] = (1, 1),
    transposed: bool = False,
    dtype: str = "float32",
) -> FoldedClips:
    """A convolution over time and space, with the input padded by half of the kernel's size.

    Args:
        x: clips whose time steps are folded into their channels.
        kernel: the weights. A kernel with a length of 2 is causal: it sees no later time step.
        strides: the stride in time and the stride in space.
        transposed: if true, the strides make the output larger instead of smaller.
        dtype: the precision of the products, "float32" or "bfloat16".

    Returns:
        Folded clips in float32.
    """
    length, side, _, channels, _ = kernel.shape
    time_stride, space_stride = strides
    steps_in = x.shape[-1] // channels
    steps_out = output_time_steps(steps_in, time_stride, transposed=transposed)
    time = _kernel_indices(np.arange(steps_in), np.arange(steps_out), length, time_stride, transposed)
    space, padding = _spatial_indices(side, space_stride, transposed)
    # The axes: row and column offset; row phase, column phase and time of the input; the same of the output.
    index = (
        time[None, None, None, None, :, None, None, :],
        space[:, None, :, None, None, :, None, None],
        space[None, :, None, :, None, None, :, None],
    )
    # Positions that no weight joins read these added zeros.
    padded = jnp.pad(kernel, [(0, 1)] * 3 + [(0, 0)] * 2)
    kernel_2d = jnp.moveaxis(padded[index], -2, 5)
    if not transposed:
        x = _space_to_depth(x, space_stride)
    y = conv2d_same(x, kernel_2d.reshape(len(space), len(space), x.shape[-1], -1), padding, dtype)
    return _depth_to_space(y, space_stride) if transposed else y
