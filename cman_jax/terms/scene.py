"""A term of video for things that are normal alone, but not together, such as a person at a dark desk."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from anomaly_jax.models.terms import TermInput
from cman_jax.video.keyframes import KeyframeTerm, halved, window_means
from cman_jax.video.looks import is_still


class Scene(KeyframeTerm):
    """Compares each quarter of the frame as a whole with the keyframes."""

    defaults: ClassVar = {"keyframes": 256}
    least_limit: ClassVar = 0.08
    margin: ClassVar = 1.2
    power: ClassVar = 3.0

    def describe(self, image: TermInput) -> Float[Array, "5 s s"]:
        return halved(super().describe(image))

    def suits(self, descriptions: Float[np.ndarray, "n 5 s s"]) -> bool:
        """Only where mostly nothing moves. A crowd is never twice in the same places."""
        return sum(map(is_still, descriptions[:, 4])) > len(descriptions) / 2

    def distances(self, differences: Float[Array, "n 3 s s"], counts: Array, stillness: Array) -> Array:
        squares = halved(differences[:, 0] ** 2 * counts)
        means = window_means(squares, side=8, stride=2)
        score = jnp.sqrt(means.min(axis=0).max())
        # The map shows the differences from the keyframe that is nearest in the worst quarter.
        worst = means.reshape(len(means), -1)[:, means.min(axis=0).argmax()]
        shown = jnp.sqrt(squares[worst.argmin()])
        return score * shown / jnp.maximum(shown.max(), 1e-6)
