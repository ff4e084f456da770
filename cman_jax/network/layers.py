"""The autoencoder's layers: thin Flax modules over the fast functions in `anomaly_jax.ops`."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from anomaly_jax.ops.batch_norm import batch_norm, batch_statistics
from anomaly_jax.ops.folded_convolution import FoldedClips, folded_conv3d
from anomaly_jax.ops.precision import matmul
from cman_jax.initialisers import ones, pytorch_uniform, zeros


class Dense(nn.Module, kw_only=True):
    """A dense layer with a float32 result.

    Attributes:
        features: the number of outputs.
        use_bias: whether to add a bias.
        dtype: the precision of the product, "float32" or "bfloat16".
    """

    features: int
    use_bias: bool = True
    dtype: str = "float32"

    @nn.compact
    def __call__(self, x: Float[Array, "... i"]) -> Float[Array, "... o"]:
        kernel = self.param("kernel", pytorch_uniform(fan_in=x.shape[-1]), (x.shape[-1], self.features))
        y = matmul(x, kernel, self.dtype)
        if self.use_bias:
            y += self.param("bias", zeros, (self.features,))
        return y


class Conv(nn.Module, kw_only=True):
    """A convolution over time and space without a bias. See `folded_conv3d`.

    Attributes:
        features: the number of output channels for each time step.
        kernel_size: the kernel's length in time and its side in space.
        time_steps: how many time steps are folded into the input's channels.
        strides: the stride in time and the stride in space.
        transposed: if true, the strides make the output larger instead of smaller.
        dtype: the precision of the products, "float32" or "bfloat16".
    """

    features: int
    kernel_size: tuple[int, int]
    time_steps: int = 1
    strides: tuple[int, int] = (1, 1)
    transposed: bool = False
    dtype: str = "float32"

    @nn.compact
    def __call__(self, x: FoldedClips) -> FoldedClips:
        length, side = self.kernel_size
        channels = x.shape[-1] // self.time_steps
        init = pytorch_uniform(fan_in=length * side * side * channels)
        kernel = self.param("kernel", init, (length, side, side, channels, self.features))
        return folded_conv3d(x, kernel, strides=self.strides, transposed=self.transposed, dtype=self.dtype)


class BatchNorm(nn.Module, kw_only=True):
    """Batch normalisation that pools all time steps of a channel.

    Attributes:
        time_steps: how many time steps are folded into the input's channels.
        momentum: the share of the running statistics that each training batch leaves as it is.
        axis_name: inside `jax.pmap`, the name of the axis of devices that share the batch.
    """

    time_steps: int = 1
    momentum: float = 0.9
    axis_name: str | None = None

    @nn.compact
    def __call__(self, x: Float[Array, "... c"], *, training: bool = False) -> Float[Array, "... c"]:
        shape = (x.shape[-1] // self.time_steps,)
        scale = self.param("scale", ones, shape)
        bias = self.param("bias", zeros, shape)
        # Running statistics need no random key.
        running_mean = self.variable("batch_stats", "mean", zeros, None, shape)
        running_variance = self.variable("batch_stats", "variance", ones, None, shape)
        batches = self.variable("batch_stats", "batches", zeros, None, ())
        mean, variance = running_mean.value, running_variance.value
        if training and not self.is_initializing():
            mean, variance = batch_statistics(x, time_steps=self.time_steps, axis_name=self.axis_name)
            # The first batches get a plain average, so that the initial values leave no trace.
            share = jnp.maximum(1 - self.momentum, 1 / (batches.value + 1))
            running_mean.value += share * (mean - running_mean.value)
            running_variance.value += share * (variance - running_variance.value)
            batches.value += 1
        return batch_norm(x, mean=mean, variance=variance, scale=scale, bias=bias)
