"""Layers over clips whose time steps are folded into their channels: (n, height, width, time × channel).

An image is a clip of one step. A convolution of any stride, over space and time, transposed or not,
then becomes a plain 2D one with many channels, which is the only kind that a CPU runs well.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from anomaly_jax.ops.convolution import Padding, conv2d_same
from anomaly_jax.parallel import devices

Folded = Float[Array, "n h w time_channel"]

_MOMENTUM, _EPSILON = 0.9, 1e-5


def _taps(sources: np.ndarray, targets: np.ndarray, size: int, stride: int, transposed: bool) -> np.ndarray:
    """The index of the kernel's tap that joins each source to each target, or `size` where none does."""
    sources = sources[..., None]
    tap = (targets - stride * sources if transposed else sources - stride * targets) + size // 2
    return np.where((tap >= 0) & (tap < size), tap, size)


def _space_taps(size: int, stride: int, transposed: bool) -> tuple[np.ndarray, Padding]:
    """By offset, input phase and output phase. The finer side's pixels are grouped `stride` at a time."""
    offsets = np.arange(-size, size + 1)
    phases_in, phases_out = (1, stride) if transposed else (stride, 1)
    taps = _taps(
        phases_in * offsets[:, None] + np.arange(phases_in), np.arange(phases_out), size, stride, transposed
    )
    used = (taps < size).any(axis=(1, 2))
    return taps[used], (-int(offsets[used][0]), int(offsets[used][-1]))


def _to_channels(x: Array, stride: int) -> Array:
    x = jnp.pad(x, ((0, 0), (0, -x.shape[1] % stride), (0, -x.shape[2] % stride), (0, 0)))
    n, height, width = len(x), x.shape[1] // stride, x.shape[2] // stride
    return x.reshape(n, height, stride, width, -1).swapaxes(2, 3).reshape(n, height, width, -1)


def _to_space(x: Array, stride: int) -> Array:
    n, height, width, _ = x.shape
    return (
        x.reshape(n, height, width, stride, -1).swapaxes(2, 3).reshape(n, height * stride, width * stride, -1)
    )


class Conv(nn.Module):
    """A convolution without a bias, padded by half its size. If transposed, its strides enlarge.

    Attributes:
        size: the kernel's length in time and its side. An even length is causal: it lacks the future tap.
        steps: the input's time steps.
        strides: in time and in space.
    """

    features: int
    size: tuple[int, int]
    steps: int = 1
    strides: tuple[int, int] = (1, 1)
    transposed: bool = False
    dtype: str = "float32"

    @nn.compact
    def __call__(self, x: Folded) -> Folded:
        length, side = self.size
        pace, stride = self.strides
        channels = x.shape[-1] // self.steps
        shape = length, side, side, channels, self.features
        kernel = self.param("kernel", nn.initializers.lecun_normal(), shape)
        new_steps = self.steps * pace if self.transposed else -(-self.steps // pace)
        time = _taps(np.arange(self.steps), np.arange(new_steps), length, pace, self.transposed)
        space, padding = _space_taps(side, stride, self.transposed)
        # Axes: the offset in rows and columns; the input's two phases and time; the same of the output.
        index = (
            time[None, None, None, None, :, None, None, :],
            space[:, None, :, None, None, :, None, None],
            space[None, :, None, :, None, None, :, None],
        )
        folded = jnp.moveaxis(jnp.pad(kernel, [(0, 1)] * 3 + [(0, 0)] * 2)[index], -2, 5)
        x = x if self.transposed else _to_channels(x, stride)
        y = conv2d_same(x, folded.reshape(len(space), len(space), x.shape[-1], -1), padding, self.dtype)
        return _to_space(y, stride) if self.transposed else y


class BatchNorm(nn.Module):
    """Normalises each channel over all time steps, and while training over the batch of all devices.

    Flax's would need the few channels on an axis of their own, which a CPU cannot vectorise.
    """

    steps: int = 1

    @nn.compact
    def __call__(self, x: Folded, training: bool) -> Folded:
        channels = x.shape[-1] // self.steps
        running = [
            self.variable("batch_stats", name, start, channels)
            for name, start in (("mean", jnp.zeros), ("variance", jnp.ones))
        ]
        batches = self.variable("batch_stats", "batches", jnp.zeros, ())
        mean, variance = (moment.value for moment in running)
        if training:
            rows = x.reshape(-1, x.shape[-1])
            sums = jnp.stack([rows.mean(axis=0), jnp.square(rows).mean(axis=0)])
            mean, square = devices.pmean(sums.reshape(2, self.steps, channels).mean(axis=1))
            variance = jnp.maximum(square - mean**2, 0)
            # Until there have been ten batches, their plain mean leaves no trace of the starting values.
            share = jnp.maximum(1 - _MOMENTUM, 1 / (batches.value + 1))
            batches.value += 1
            for moment, new in zip(running, (mean, variance), strict=True):
                moment.value += share * (new - moment.value)
        gain = self.param("scale", nn.initializers.ones, (channels,)) * jax.lax.rsqrt(variance + _EPSILON)
        shift = self.param("bias", nn.initializers.zeros, (channels,)) - mean * gain
        return x * jnp.tile(gain, self.steps) + jnp.tile(shift, self.steps)
