"""Chooses the good data that a model is not trained on, and that sets its threshold."""

import numpy as np
from jaxtyping import Bool, Int


def held_out(
    groups: Int[np.ndarray, " n"], *, shares: tuple[float, float], wanted: int = 0, seed: int | None = None
) -> Bool[np.ndarray, " n"]:
    """Whether each sample is held out. A group is held out whole, as its samples are nearly the same.

    Args:
        groups: the number of each sample's group, such as its near-copies or its segment of video.
        shares: the least and the most of the groups to hold out.
        wanted: how many to hold out within those limits. It is never fewer than two.
        seed: for a random choice. Without one, the groups are evenly spaced, up to the last one, which
            suits footage that changes over time.

    >>> held_out(np.arange(8), shares=(0.25, 0.25)).nonzero()[0].tolist()
    [3, 7]
    """
    numbers = np.unique(groups)
    least, most = (round(share * len(numbers)) for share in shares)
    if seed is None:
        return np.isin(groups, numbers[:: -round(1 / shares[1])])
    return np.isin(
        groups, np.random.default_rng(seed).permutation(numbers)[: max(2, least, min(most, wanted))]
    )
