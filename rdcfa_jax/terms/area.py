"""A term for defects that are wide and faint."""

from typing import ClassVar

import jax
import numpy as np
from jaxtyping import Array, Float

from anomaly_jax.models.terms import Arrays, Term, TermInput


class Area(Term):
    """The mean score of the ten worst patches. The `patch` term looks only at the worst one or two."""

    defaults: ClassVar = {"patches": 10}
    has_own_map = False

    def describe(self, image: TermInput) -> Float[Array, "1 1"]:
        assert image.patch_scores is not None
        scores = image.patch_scores.ravel()
        return jax.lax.top_k(scores, min(self.settings.patches, len(scores)))[0].mean().reshape(1, 1)

    def fit(self, descriptions: Float[np.ndarray, "n 1 1"]) -> Arrays:
        return {}

    def extend(self, arrays: Arrays, descriptions: Float[np.ndarray, "n 1 1"]) -> Arrays:
        return arrays

    def anomaly_map(self, arrays: Arrays, description: Float[Array, "1 1"]) -> Float[Array, "1 1"]:
        return description
