"""An extra term for the tests: one file, and nothing else."""

import jax.numpy as jnp
import numpy as np

from anomaly_jax.models.terms import Term


class Tint(Term):
    """How far the mean colour of each quarter of the image is from the nearest good one."""

    def describe(self, image):
        return image.thumbnail.reshape(2, 32, 2, 32, 3).mean(axis=(1, 3))

    def fit(self, descriptions):
        return {"colours": descriptions[:: -(-len(descriptions) // 4)]}

    def extend(self, arrays, descriptions):
        return {"colours": np.concatenate([arrays["colours"], descriptions])}

    def anomaly_map(self, arrays, description):
        return 0.1 + jnp.abs(description - arrays["colours"]).sum(axis=-1).min(axis=0)
