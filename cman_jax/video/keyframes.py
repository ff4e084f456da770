"""A memory of what the scene looks like, which the terms `appearance` and `scene` compare a picture with."""

from abc import abstractmethod
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from anomaly_jax.models.terms import Arrays, Term, TermInput
from anomaly_jax.ops.coreset import farthest_points

_GREY = 0.45
"""Each picture is scaled to this mean, which undoes the camera's exposure control."""
_MOST_SHADE = 0.4
"""The log of the most that daylight or a shadow may change one area against the others."""
_AROUND = np.linspace(-0.28, 0.28, 7)
"""The places that a median is taken over, as shares of the frame."""
_COLOURS = np.array([[1, 1, 1], [2.4, 0, -2.4], [-1.4, 2.8, -1.4]], np.float32) / 3
"""From red, green and blue to brightness and two colour differences."""
_NEW_KEYFRAMES = 32


def halved(values: Float[Array, "... h w"]) -> Float[Array, "... h/2 w/2"]:
    return (
        values[..., ::2, ::2] + values[..., 1::2, ::2] + values[..., ::2, 1::2] + values[..., 1::2, 1::2]
    ) / 4


def window_means(values: Float[Array, "n s s"], side: int, stride: int) -> Float[Array, "n w w"]:
    """The mean of each square window."""
    places = np.arange(values.shape[-1]) - np.arange(0, values.shape[-1] - side + 1, stride)[:, None]
    weights = ((places >= 0) & (places < side)).astype(np.float32) / side
    return jnp.einsum("ia,nab,jb->nij", weights, values, weights)


def _median(values: Float[Array, "h n w"]) -> Float[Array, "h w"]:
    """Over the second axis. For so few values, comparing all pairs is much faster than sorting."""
    at_most = (values[:, :, None] >= values[:, None]).sum(axis=2)
    return jnp.where(2 * at_most > values.shape[1], values, jnp.inf).min(axis=1)


def relit(picture: Float[Array, "3 s s"], keyframes: Float[Array, "n 3 s s"], counts: Array) -> Array:
    """The picture in the light of the nearest keyframe.

    The change of light is a median over a wide area. So it follows the edge of a shadow, but not an object.
    """
    own, others = halved(picture[0]), halved(keyframes[:, 0])
    nearest = others[(jnp.abs(own - others) * halved(counts)).sum(axis=(1, 2)).argmin()]
    change = jnp.log((own + 0.02) / (nearest + 0.02)) * halved(counts)
    around = np.rint(np.arange(len(own))[:, None] + len(own) * _AROUND).astype(int).clip(0, len(own) - 1)
    change = _median(_median(change[around]).T[around]).T
    return picture * jnp.exp(-change.clip(-_MOST_SHADE, _MOST_SHADE)).repeat(2, axis=0).repeat(2, axis=1)


def _chosen(descriptions: np.ndarray, count: int) -> np.ndarray:
    """Half are spread evenly over the time, and half are the most unusual ones."""
    pictures, step = descriptions[:, :3], descriptions.shape[-1] // 16
    some = descriptions[..., 1::step, 1::step].astype(np.float32)
    coarse = (some[:, :3] * some[:, 3:4]).reshape(len(pictures), -1)
    evenly = np.linspace(0, len(pictures) - 1, count - count // 2).astype(int)
    return pictures[np.resize(np.concatenate([evenly, farthest_points(coarse, count // 2)]), count)].astype(
        "f4"
    )


class KeyframeTerm(Term):
    """A description's planes are the brightness, two colour differences, what counts, and what is still."""

    defaults: ClassVar = {"keyframes": 128}

    def describe(self, image: TermInput) -> Float[Array, "5 s s"]:
        everywhere = jnp.ones(image.thumbnail.shape[:2])
        counts, stillness = (everywhere if x is None else x for x in (image.part, image.stillness))
        picture = jnp.einsum("cr,hwr->chw", _COLOURS, image.thumbnail)
        light = (picture[0] * counts).sum() / jnp.maximum(counts.sum(), 1)
        return jnp.concatenate([picture * _GREY / jnp.maximum(light, 0.02), counts[None], stillness[None]])

    def fit(self, descriptions: Float[np.ndarray, "n 5 s s"]) -> Arrays:
        return {"keyframes": _chosen(descriptions, self.settings.keyframes)}

    def extend(self, arrays: Arrays, descriptions: Float[np.ndarray, "n 5 s s"]) -> Arrays:
        new = _chosen(descriptions, min(_NEW_KEYFRAMES, 2 * len(descriptions)))
        return {"keyframes": np.concatenate([arrays["keyframes"], new])}

    def anomaly_map(self, arrays: Arrays, description: Float[Array, "5 s s"]) -> Float[Array, "h w"]:
        picture, (counts, stillness) = (
            description[:3].astype(jnp.float32),
            description[3:].astype(jnp.float32),
        )
        keyframes = jnp.asarray(arrays["keyframes"])
        differences = relit(picture, keyframes, counts) - keyframes
        return self.distances(differences, counts, stillness) + 1e-3

    @abstractmethod
    def distances(self, differences: Float[Array, "n 3 s s"], counts: Array, stillness: Array) -> Array:
        """The map, from the picture's differences to each keyframe."""
