"""Finds outliers among the training samples before the autoencoder can learn to rebuild them."""

import math

import numpy as np
from jaxtyping import Bool, Int

from anomaly_jax.models.screening import screen
from cman_jax.scoring import Samples

_SKETCH, _REFERENCES, _CHUNK = 256, 2048, 256
_LEAST_RATIO = 2.5
"""Distances between whole samples vary far more among good ones than the scores of patches do."""


def _sketches(samples: Samples, seed: int) -> np.ndarray:
    """A random projection of each sample, which keeps their distances in far less memory."""
    count, *shape = samples.shape
    projection = np.random.default_rng(seed).standard_normal((math.prod(shape), _SKETCH), np.float32)
    chunks = np.array_split(np.arange(count), math.ceil(count / _CHUNK))
    sketches = np.concatenate([samples[some].reshape(len(some), -1) @ projection for some in chunks])
    return sketches - np.median(sketches, axis=0)


def find_outliers(samples: Samples, groups: Int[np.ndarray, " n"], seed: int) -> Bool[np.ndarray, " n"]:
    """Whether each sample lies far from the two nearest others, which must not be its near-copies."""
    if len(np.unique(groups)) < 3:
        return np.zeros(len(groups), bool)
    sketches = _sketches(samples, seed)
    references = np.unique(groups, return_index=True)[1]
    references = np.random.default_rng(seed).permutation(references)[:_REFERENCES]
    lengths, distances = np.square(sketches).sum(axis=1), []
    for some in np.array_split(np.arange(len(groups)), math.ceil(len(groups) / _CHUNK)):
        squared = lengths[some, None] + lengths[references] - 2 * sketches[some] @ sketches[references].T
        squared[groups[some, None] == groups[references]] = np.inf
        distances.append(np.sqrt(np.partition(squared, 1, axis=1)[:, 1].clip(min=0)))
    return screen(np.concatenate(distances), groups, sketches, least_ratio=_LEAST_RATIO).outlier
