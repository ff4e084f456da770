"""Two plain detectors on the same vectors, to judge CMAN against. Higher scores are more anomalous."""

import numpy as np
from jaxtyping import Float

from anomaly_jax.search import nearest

Vectors = Float[np.ndarray, "n d"]


def nearest_neighbour(good: Vectors, queries: Vectors, k: int = 2) -> Float[np.ndarray, " n"]:
    """The mean squared distance to the k nearest good vectors (Bergman et al., 2020).

    >>> nearest_neighbour(np.array([[0.0], [1.0], [8.0]]), np.array([[2.0]])).tolist()
    [2.5]
    """
    return np.asarray(nearest(queries, good, k)[0]).mean(axis=1)  # type: ignore[arg-type]


def gaussian(good: Vectors, queries: Vectors) -> Float[np.ndarray, " n"]:
    """The squared Mahalanobis distance, under Ledoit and Wolf's shrunk covariance (Rippel et al., 2020)."""
    from sklearn.covariance import ledoit_wolf  # slow to import

    offsets = queries - good.mean(axis=0)
    return np.einsum("nd,nd->n", offsets @ np.linalg.inv(ledoit_wolf(good, block_size=4096)[0]), offsets)
