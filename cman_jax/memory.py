"""The memory, which rebuilds a code from a few learned slots."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from anomaly_jax.ops.precision import contract
from cman_jax.initialisers import unit_uniform

__all__ = ["Memory", "shrink"]


def shrink(weights: Float[Array, "... slots"], threshold: float) -> Float[Array, "... slots"]:
    """Hard shrinkage (eq. 12): sets small weights to zero. The largest weight is always kept.

    Args:
        weights: the weight of each slot.
        threshold: λ. Weights at or below it become zero.

    Returns:
        The remaining weights, scaled so that they add up to 1.

    >>> shrink(jnp.array([0.375, 0.375, 0.25]), threshold=0.25).tolist()
    [0.5, 0.5, 0.0]
    """
    is_largest = weights == weights.max(axis=-1, keepdims=True)
    kept = jnp.where((weights > threshold) | is_largest, weights, 0)
    return kept / kept.sum(axis=-1, keepdims=True)


def _l2_normalise(x: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.square(x).sum(axis=-1, keepdims=True) + 1e-12)


class Memory(nn.Module):
    """Rebuilds each code as a weighted mean of the slots that are most similar to it.

    Attributes:
        slots: the number of slots, N.
        threshold: λ. Slots whose weight is at or below it are not used.
        addressing: the measure of similarity. The authors' code has "dot", and the paper has "cosine".
            "centred" is the cosine after the mean slot is subtracted. It separates codes better: all
            their values are positive, so their plain cosines are almost equal.
        temperature: multiplies the similarity before the softmax.
    """

    slots: int
    threshold: float
    addressing: str = "dot"
    temperature: float = 1.0

    @nn.compact
    def __call__(self, z: Float[Array, "... d"]) -> tuple[Float[Array, "... d"], Float[Array, "... slots"]]:
        """Reads the memory.

        Args:
            z: codes.

        Returns:
            The rebuilt codes, and the weight of each slot in them.
        """
        if self.addressing not in ("dot", "cosine", "centred"):
            raise ValueError(f'the addressing must be "dot", "cosine" or "centred", not {self.addressing!r}')
        keys = slots = self.param("slots", unit_uniform, (self.slots, z.shape[-1]))
        if self.addressing == "centred":
            centre = slots.mean(axis=0)
            z, keys = z - centre, keys - centre
        if self.addressing != "dot":
            z, keys = _l2_normalise(z), _l2_normalise(keys)
        weights = shrink(nn.softmax(self.temperature * contract("...d,nd->...n", z, keys)), self.threshold)
        return contract("...n,nd->...d", weights, slots), weights
