"""The memory, which rebuilds a code from a few learnt slots."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from anomaly_jax.ops.precision import contract

__all__ = ["Memory", "shrink"]


def shrink(weights: Float[Array, "... slots"], threshold: float) -> Float[Array, "... slots"]:
    """Drops the weights at or below λ, but never the largest, and renormalises (eq. 12).

    >>> shrink(jnp.array([0.375, 0.375, 0.25]), threshold=0.25).tolist()
    [0.5, 0.5, 0.0]
    """
    kept = jnp.where((weights > threshold) | (weights == weights.max(axis=-1, keepdims=True)), weights, 0)
    return kept / kept.sum(axis=-1, keepdims=True)


def _direction(x: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.square(x).sum(axis=-1, keepdims=True) + 1e-12)


class Memory(nn.Module):
    """Returns the code that the slots recall, and their weights.

    Attributes:
        slots: their number, N.
        threshold: λ.
        addressing: "dot", as in the authors' code; "cosine", as in the paper; or "centred", the cosine
            about the slots' mean. Codes are positive, so their plain cosines hardly differ.
        temperature: multiplies the similarity before the softmax.
    """

    slots: int
    threshold: float
    addressing: str = "dot"
    temperature: float = 1.0

    @nn.compact
    def __call__(self, z: Float[Array, "... d"]) -> tuple[Float[Array, "... d"], Float[Array, "... slots"]]:
        if self.addressing not in ("dot", "cosine", "centred"):
            raise ValueError(f'the addressing is "dot", "cosine" or "centred", not {self.addressing!r}')
        keys = slots = self.param("slots", nn.initializers.uniform(1.0), (self.slots, z.shape[-1]))
        if self.addressing != "dot":
            centre = slots.mean(axis=0) * (self.addressing == "centred")
            z, keys = _direction(z - centre), _direction(slots - centre)
        weights = shrink(nn.softmax(self.temperature * contract("...d,nd->...n", z, keys)), self.threshold)
        return contract("...n,nd->...d", weights, slots), weights
