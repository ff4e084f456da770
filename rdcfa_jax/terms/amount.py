"""A term for a missing part or a second one. Every patch of such an image can look normal."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from anomaly_jax.models.terms import Arrays, Term, TermInput

_CELLS = 16
_ROOM = 1.3
"""The part may cover this many times more of the image, or less, than it does in any good image."""
_MOST = 0.5
"""No amount is more wrong than this, which keeps the score in proportion to those of other defects."""


class Amount(Term):
    """How far the share of the image that the part covers is outside its usual range.

    A description is how much each cell counts, followed by that share.
    """

    def describe(self, image: TermInput) -> Float[Array, "cells cells 2"]:
        cells = image.part_in(_CELLS)
        return jnp.concatenate([cells, jnp.full_like(cells, image.part_share)], axis=-1)

    def suits(self, descriptions: Float[np.ndarray, "n cells cells 2"]) -> bool:
        """Only if there is a part on a background."""
        return bool(0 < np.median(descriptions[:, 0, 0, 1]) < 1)

    def fit(self, descriptions: Float[np.ndarray, "n cells cells 2"]) -> Arrays:
        shares = descriptions[:, 0, 0, 1].astype(np.float32)
        # An empty frame among the good images must not make a missing part normal.
        return {"range": np.array([max(shares.min(), np.median(shares) / 4), shares.max()], np.float32)}

    def extend(self, arrays: Arrays, descriptions: Float[np.ndarray, "n cells cells 2"]) -> Arrays:
        both = np.append(arrays["range"], descriptions[:, 0, 0, 1])
        return {"range": np.array([both.min(), both.max()], np.float32)}

    def anomaly_map(
        self, arrays: Arrays, description: Float[Array, "cells cells 2"]
    ) -> Float[Array, "cells cells"]:
        least, most = arrays["range"][0], arrays["range"][1]
        share = description[0, 0, 1].astype(jnp.float32) + 1e-4
        factor = jnp.maximum(least / share, share / most) / _ROOM
        return factor.clip(1, 1 + _MOST) * description[..., 0]
