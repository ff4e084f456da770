"""Batch normalisation of arrays whose last axis holds time × channels.

Flax's batch norm needs the channels on an axis of their own. A CPU cannot vectorise such a short axis.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

PerChannel = Float[Array, " channels"]


def batch_statistics(
    x: Float[Array, "... time_channels"], *, time_steps: int = 1, axis_name: str | None = None
) -> tuple[PerChannel, PerChannel]:
    """The statistics of each channel, over all leading axes and all time steps.

    Args:
        x: a batch.
        time_steps: how many time steps are folded into the last axis.
        axis_name: inside `jax.pmap`, the name of the axis of devices that share the batch.

    Returns:
        The mean and the variance.
    """
    rows = x.reshape(-1, x.shape[-1])
    moments = jnp.stack([rows.mean(axis=0), jnp.square(rows).mean(axis=0)])
    moments = moments.reshape(2, time_steps, -1).mean(axis=1)
    # On a CPU, XLA would copy the array even for a mean over one device.
    if axis_name is not None and jax.lax.axis_size(axis_name) > 1:
        moments = jax.lax.pmean(moments, axis_name)
    mean, mean_square = moments
    return mean, jnp.maximum(mean_square - mean**2, 0)


def batch_norm(
    x: Float[Array, "... time_channels"],
    *,
    mean: PerChannel,
    variance: PerChannel,
    scale: PerChannel,
    bias: PerChannel,
    epsilon: float = 1e-5,
) -> Float[Array, "... time_channels"]:
    """Normalises each channel in the same way at every time step.

    Args:
        x: a batch.
        mean: from `batch_statistics`, or a running average of it.
        variance: from the same source as the mean.
        scale: multiplies the normalised values.
        bias: is added last.
        epsilon: is added to the variance, so that nothing is divided by zero.

    Returns:
        `(x - mean) / sqrt(variance + epsilon) * scale + bias`.
    """
    time_steps = x.shape[-1] // len(mean)
    gain = scale * jax.lax.rsqrt(variance + epsilon)
    shift = bias - mean * gain
    return x * jnp.tile(gain, time_steps) + jnp.tile(shift, time_steps)
