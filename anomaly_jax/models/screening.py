"""Finds the training images that are clearly not like the others."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from anomaly_jax.models.calibration import FEWEST_FOR_QUANTILES, fit_upper_half

_DEVIATIONS = 3.7
"""An outlier's log score lies this many deviations above the median, as 1 in 10,000 normal values does."""
_FAR_DEVIATIONS = 6.0
"""The limit for few images. It is also where a rare variant would start to hide the others' defects."""
_LEAST_RATIO_OF_FEW = 1.5
_MOST_OUTLIERS = 0.1
_FEWEST_GROUPS = 5
_REFERENCES = 256


class Screening(NamedTuple):
    """What to do with each training image."""

    outlier: Bool[np.ndarray, " n"]
    """Whether to leave it out of the model."""
    calibrates: Bool[np.ndarray, " n"]
    """Whether its score counts towards the threshold. Of a group of near-copies, only the worst does."""
    close: Bool[np.ndarray, " n"]
    """Whether it is an outlier by so little that it may be a good part. A group counts once."""


def _worst_of_each(groups: Int[np.ndarray, " n"], scores: Float[np.ndarray, " n"]) -> np.ndarray:
    order = np.argsort(-scores, kind="stable")
    return order[np.unique(groups[order], return_index=True)[1]]


def _is_variant(embeddings: Float[np.ndarray, "n e"], index: int) -> bool:
    """Whether an image is far from most others, but near to at least two."""

    def distances(origin: np.ndarray, others: np.ndarray) -> np.ndarray:
        return np.linalg.norm(others - origin, axis=1)

    some = embeddings[:: math.ceil(len(embeddings) / _REFERENCES)]
    usual = np.median([np.median(distances(origin, some)) for origin in some])
    own = np.sort(distances(embeddings[index], embeddings))
    return bool(np.median(own) > 1.5 * usual and own[2] < 0.6 * np.median(own))


def screen(
    scores: Float[np.ndarray, " n"],
    groups: Int[np.ndarray, " n"],
    embeddings: Float[np.ndarray, "n e"] | None = None,
    *,
    least_ratio: float = 1.2,
) -> Screening:
    """Judges the training images of one class. At most a tenth of them are outliers.

    Args:
        scores: each image's, from a model that has seen neither it nor its near-copies.
        groups: the number of each image's group of near-copies.
        embeddings: each image as one vector. With them, several odd images that resemble each other are
            a variant of the product, and stay in the model.
        least_ratio: an outlier scores at least this many times the median, however alike the others are.

    >>> screen(np.array([1.0, 1.1, 0.9, 1.0, 5.0, 1.05, 0.95]), np.arange(7)).outlier.nonzero()[0].tolist()
    [4]
    """
    worst = _worst_of_each(groups, scores)
    is_worst = np.isin(np.arange(len(scores)), worst)
    outlier, calibrates = np.zeros(len(scores), bool), is_worst.copy()
    if len(worst) < _FEWEST_GROUPS:
        return Screening(outlier, calibrates, outlier.copy())
    room = math.ceil(_MOST_OUTLIERS * len(worst))
    # Few scores have no upper quantiles that are free of the highest one.
    few = len(worst) < FEWEST_FOR_QUANTILES
    centre, deviation = fit_upper_half(np.sort(scores[worst])[: -1 if few else None])
    limit, far = np.exp(centre + deviation * np.array([_DEVIATIONS, _FAR_DEVIATIONS]))
    if few:
        limit, least_ratio = far, max(least_ratio, _LEAST_RATIO_OF_FEW)
    limit = max(limit, least_ratio * np.exp(centre))
    for place in np.argsort(-scores[worst])[: np.count_nonzero(scores[worst] > limit)]:
        image = worst[place]
        if embeddings is not None and _is_variant(embeddings[worst], place):
            calibrates[image] = scores[image] <= far
        elif room:
            outlier[groups == groups[image]], calibrates[image] = True, False
            room -= 1
    return Screening(outlier, calibrates, outlier & is_worst & (scores <= far))
