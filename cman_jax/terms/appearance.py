"""A term of video for a thing that stays: an object that is left or taken away, or a person who lies down."""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float

from cman_jax.video.keyframes import KeyframeTerm, halved, window_means


class Appearance(KeyframeTerm):
    """Compares each place, about 1% of the frame, with the keyframe in which it looks most alike.

    Only the pixels that stand still count. The keyframes never follow the video, so the term goes on
    alarming for as long as the thing stays.
    """

    least_limit: ClassVar = 0.18
    margin: ClassVar = 1.1
    power: ClassVar = 6.0

    def distances(self, differences: Float[Array, "n 3 s s"], counts: Array, stillness: Array) -> Array:
        squares = halved((differences**2).sum(axis=1) * counts * stillness)
        return jnp.pad(jnp.sqrt(window_means(squares, side=3, stride=1).min(axis=0)), 1)
