"""The linear ends of the autoencoder for vectors, which are fitted in closed form.

Going in, a vector is reduced to its principal components. Coming out, its error is measured against
how the errors of good vectors vary, so a direction in which they have no error counts the most.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from anomaly_jax.errors import UserError

Vectors = Float[np.ndarray, "n d"]
Components = Float[np.ndarray, "n rank"]


class Subspace(NamedTuple):
    mean: Float[np.ndarray, " d"]
    basis: Float[np.ndarray, "d rank"]
    scale: Float[np.ndarray, ""]
    """The root mean square of good vectors' components."""
    precision: Float[np.ndarray, "rank rank"]
    """The inverse covariance of the errors within the subspace."""
    outside: Float[np.ndarray, ""]
    """The precision of every direction that it leaves out."""

    @classmethod
    def fit(cls, vectors: Vectors, rank: int, seed: int) -> "Subspace":
        """Fits the principal components. The error is a plain squared error until `weighted` is called."""
        from sklearn.utils.extmath import randomized_svd  # slow to import

        mean = vectors.mean(axis=0, dtype=np.float64).astype(np.float32)
        rank = min(rank, *vectors.shape)
        _, singular, rows = randomized_svd(vectors - mean, rank, n_iter=2, random_state=seed)
        scale = np.sqrt(np.square(singular).mean() / len(vectors))
        if not scale > 1e-6 * np.abs(mean).max():
            raise UserError(
                "the good inputs are all alike, so there is nothing to learn from them; add more varied ones"
            )
        return cls(mean, rows.T, scale, np.eye(rank, dtype=np.float32), np.array(1, np.float32))

    def reduce(self, vectors: Vectors) -> Components:
        return (vectors - self.mean) @ self.basis / self.scale

    def restore(self, components: Components) -> Vectors:
        return self.scale * components @ self.basis.T + self.mean

    def weighted(self, vectors: Vectors, rebuilt: Components, shrinkage: float) -> "Subspace":
        """Returns a copy whose precision is fitted to the errors of good vectors."""
        features, rank = self.basis.shape
        components = self.reduce(vectors).astype(np.float64)
        total = np.square((vectors - self.mean) / self.scale).sum(dtype=np.float64) / len(vectors)
        rest = max(0, total - np.square(components).sum() / len(vectors)) / max(1, features - rank)
        floor, errors = shrinkage * total / features, components - rebuilt
        precision = np.linalg.inv(errors.T @ errors / len(errors) + floor * np.eye(rank))
        return self._replace(
            precision=precision.astype(np.float32), outside=np.array(1 / (rest + floor), np.float32)
        )

    def weighted_error(self, errors: Vectors) -> Vectors:
        """The errors times their precision. Its dot product with an error is the squared distance."""
        within = errors @ self.basis
        return (
            (within @ self.precision - self.outside * within) @ self.basis.T + self.outside * errors
        ) / self.scale**2
