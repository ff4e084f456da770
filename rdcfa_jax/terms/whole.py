"""A term for what is wrong with the whole: a component that is missing, extra, swapped or misplaced."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from anomaly_jax.models.terms import Arrays, Term, TermInput, pooled
from anomaly_jax.ops.precision import contract

_SHRINKAGE = 0.1
"""A component whose scatter is this share of one image's squared distance from the mean is half explained."""
_MOST_IMAGES = 400


class Whole(Term):
    """Rebuilds the image's coarse features from the principal components of good images.

    The components span all cells together, so a label can be wrong for its bottle although each is normal
    alone. The map is what they leave unexplained in each cell.

    A description is the cells' features, followed by how much of each cell counts.
    """

    defaults: ClassVar = {"grids": (1,), "cells": 8, "rank": 64}

    def describe(self, image: TermInput) -> Float[Array, "cells cells d"]:
        grids = [image.grids[min(index, len(image.grids) - 1)] for index in self.settings.grids]
        cells = self.settings.cells
        return jnp.concatenate([*(pooled(grid, cells) for grid in grids), image.part_in(cells)], axis=-1)

    def suits(self, descriptions: Float[np.ndarray, "n cells cells d"]) -> bool:
        """Only if the cells differ from each other more than one cell differs between images.

        In a texture, or on a part that turns, no cell has a look of its own, and this term is only noise.
        """
        features = descriptions[:: -(-len(descriptions) // _MOST_IMAGES), ..., :-1].astype(np.float32)
        return bool(features.mean(axis=0).var(axis=(0, 1)).sum() > features.var(axis=0).sum(axis=-1).mean())

    def fit(self, descriptions: Float[np.ndarray, "n cells cells d"]) -> Arrays:
        features = descriptions[:: -(-len(descriptions) // _MOST_IMAGES), ..., :-1].astype(np.float32)
        mean = features.mean(axis=0)
        offsets = (features - mean).reshape(len(features), -1)
        scatters, mixtures = np.linalg.eigh(offsets @ offsets.T)
        floor = _SHRINKAGE * scatters.mean() + 1e-12
        kept = slice(-self.settings.rank, None)
        # A component's length is the root of the share of it that is explained.
        components = mixtures[:, kept].T @ offsets / np.sqrt(scatters[kept].clip(min=0) + floor)[:, None]
        # Rows of zeros give every class one shape, so nothing is compiled twice.
        components = np.pad(components, ((0, self.settings.rank - len(components)), (0, 0)))
        return {"mean": mean, "components": components.astype(np.float16)}

    def extend(self, arrays: Arrays, descriptions: Float[np.ndarray, "n cells cells d"]) -> Arrays:
        """Adds components that rebuild exactly what the old ones leave unexplained of these images."""
        old = arrays["components"].astype(np.float32)
        offsets = (descriptions[..., :-1] - arrays["mean"]).reshape(len(descriptions), -1).astype(np.float32)
        unexplained = offsets - offsets @ old.T @ old
        scatters, mixtures = np.linalg.eigh(unexplained @ offsets.T)
        kept = np.flatnonzero(scatters > 1e-4 * scatters[-1])[-self.settings.rank :]
        new = mixtures[:, kept].T @ unexplained / np.sqrt(scatters[kept])[:, None]
        return arrays | {"components": np.vstack([old, new]).astype(np.float16)}

    def anomaly_map(
        self, arrays: Arrays, description: Float[Array, "cells cells d"]
    ) -> Float[Array, "cells cells"]:
        offset = description[..., :-1] - arrays["mean"]
        weights = contract("rd,d->r", arrays["components"], offset.ravel())
        rebuilt = contract("r,rd->d", weights, arrays["components"]).reshape(offset.shape)
        return jnp.sqrt(((offset - rebuilt) ** 2).sum(axis=-1)) * description[..., -1]
