"""The losses of CMAN, as pure functions that leave leading axes unreduced."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

__all__ = ["autoregression_loss", "cman_loss", "entropy_loss", "reconstruction_loss"]


def reconstruction_loss(
    x: Float[Array, "n ..."], x_hat: Float[Array, "n ..."], axis: int | tuple[int, ...] | None = None
) -> Float[Array, " n"]:
    """The squared error of each sample (eq. 6).

    It is a sum, because a mean would be too small beside the other losses.

    Args:
        x: a batch of samples of any shape, or a single vector.
        x_hat: their reconstructions.
        axis: the axes of one sample, if they are not all those after the first.

    Returns:
        The sum of squared differences for each sample.

    >>> reconstruction_loss(jnp.zeros((2, 3, 3)), jnp.full((2, 3, 3), 2.0)).tolist()
    [36.0, 36.0]
    """
    error = jnp.square(x - x_hat)
    if axis is None and error.ndim > 1:
        axis = tuple(range(1, error.ndim))
    return error.sum(axis=axis)


def autoregression_loss(logits: Float[Array, "... d bins"], z: Float[Array, "... d"]) -> Float[Array, "..."]:
    """The negative log-likelihood of a code (eq. 8). The choice of a bin carries no gradient.

    Args:
        logits: for each value of the code, its distribution over equal bins from 0 to 1.
        z: the code.

    Returns:
        The loss of each code, summed over its values.

    >>> round(autoregression_loss(jnp.zeros((3, 2)), jnp.array([0.1, 0.5, 1.0])).item(), 4)  # 3 ln 2
    2.0794
    """
    bins = logits.shape[-1]
    target = jnp.floor(jax.lax.stop_gradient(z) * bins).clip(0, bins - 1)
    target_logit = jnp.where(target[..., None] == jnp.arange(bins), logits, 0).sum(axis=-1)
    return (jax.nn.logsumexp(logits, axis=-1) - target_logit).sum(axis=-1)


def entropy_loss(weights: Float[Array, "... slots"]) -> Float[Array, "..."]:
    """The entropy of the memory's weights (eq. 13). A weight of zero adds nothing, and has no gradient.

    Args:
        weights: the weight of each slot. They add up to 1.

    Returns:
        The entropy in nats.

    >>> round(entropy_loss(jnp.array([0.5, 0.5, 0.0])).item(), 4)  # ln 2
    0.6931
    """
    return -(weights * jnp.log(jnp.where(weights > 0, weights, 1))).sum(axis=-1)


def cman_loss(
    reconstruction: Float[Array, "..."],
    autoregression: Float[Array, "..."] | float,
    entropy: Float[Array, "..."] | float,
    lambda_ar: float = 0.1,
    lambda_mem: float = 0.0025,
) -> Float[Array, "..."]:
    """The whole objective, with the paper's weights as defaults.

    Args:
        reconstruction: the result of `reconstruction_loss`.
        autoregression: the result of `autoregression_loss`, or 0 if there is no estimator.
        entropy: the result of `entropy_loss`, or 0 if there is no memory.
        lambda_ar: the weight of the autoregression loss.
        lambda_mem: the weight of the entropy loss.

    Returns:
        The weighted sum for each sample.

    >>> cman_loss(jnp.array(1.0), 10.0, 400.0).item()
    3.0
    """
    return reconstruction + lambda_ar * autoregression + lambda_mem * entropy
