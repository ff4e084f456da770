"""Chooses the good data that a model is not trained on, and that sets its threshold."""

import numpy as np
from jaxtyping import Bool, Int


def held_out(groups: Int[np.ndarray, " n"], count: int, seed: int) -> Bool[np.ndarray, " n"]:
    """Whether each sample is in one of `count` random groups. Near-copies thus stay on one side.

    >>> held_out(np.array([0, 0, 1, 1, 2, 2]), count=1, seed=0).tolist()
    [False, False, False, False, True, True]
    """
    return np.isin(groups, np.random.default_rng(seed).permutation(np.unique(groups))[:count])
