"""A term for a wrong colour, which pretrained networks have learnt to overlook."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from anomaly_jax.models.terms import Arrays, Term, TermInput, Values, pooled
from anomaly_jax.ops.coreset import farthest_points

_OPPONENTS = np.array([[1, -1, 0], [0.5, 0.5, -1]], np.float32).T / np.sqrt([2, 1.5], dtype=np.float32)
"""From RGB to red against green, and yellow against blue."""
_DARK = 0.15
"""Added to the brightness, as the colour of a dark pixel is mostly noise."""
_GAINS = 0.8, 0.9, 1.0, 1.1, 1.2
"""The changes of light that are learnt as normal. More light changes a colour that it clips."""
_STEP, _PALETTE = 0.01, 512
_TOLERANCE = 0.6
"""Added to each distance. Without it, the steadier the colours were, the smaller a change would alarm."""


def _chromaticity(colours: Float[Values, "... 3"]) -> Float[Values, "... 2"]:
    return (colours @ _OPPONENTS) / (colours.mean(axis=-1, keepdims=True) + _DARK)


class Colour(Term):
    """How far each cell's colour is from every colour that good images have, whatever its brightness.

    A description is each cell's mean colour, followed by how much of the cell counts.
    """

    defaults: ClassVar = {"cells": 16}

    def describe(self, image: TermInput) -> Float[Array, "cells cells 4"]:
        cells = self.settings.cells
        return jnp.concatenate([pooled(image.thumbnail, cells), image.part_in(cells)], axis=-1)

    def _palette(self, descriptions: np.ndarray, known: Float[np.ndarray, "n 2"]) -> Arrays:
        colours = descriptions[..., :3].reshape(-1, 3).astype(np.float32)
        lit = [np.minimum(gain * colours, np.maximum(colours, 1)) for gain in _GAINS]
        points = np.concatenate([known, *map(_chromaticity, lit)])
        # As complex numbers, the pairs are quick to sort.
        rounded = np.unique(np.rint(points / _STEP).astype(np.float32).view(np.complex64))
        distinct = _STEP * rounded.view(np.float32).reshape(-1, 2)
        return {"palette": np.resize(distinct[farthest_points(distinct, _PALETTE)], (_PALETTE, 2))}

    def fit(self, descriptions: Float[np.ndarray, "n cells cells 4"]) -> Arrays:
        return self._palette(descriptions, np.zeros((0, 2), np.float32))

    def extend(self, arrays: Arrays, descriptions: Float[np.ndarray, "n cells cells 4"]) -> Arrays:
        return self._palette(descriptions, arrays["palette"])

    def anomaly_map(
        self, arrays: Arrays, description: Float[Array, "cells cells 4"]
    ) -> Float[Array, "cells cells"]:
        offsets = _chromaticity(description[..., :3])[..., None, :] - arrays["palette"]
        return (_TOLERANCE + jnp.sqrt((offsets**2).sum(axis=-1).min(axis=-1))) * description[..., 3]
