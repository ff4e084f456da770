"""Gives more weight to an extra term that sees the taught defects best.

A wrong label looks normal patch by patch, so the taught term cannot learn it. The term `whole` sees it, but
has a low weight, because it adds only noise for most products.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from ml_collections import ConfigDict

from anomaly_jax.models.base_model import ProductClass
from anomaly_jax.models.terms import ImageScore

_RAISED_WEIGHT = 0.85
"""At this weight, a term uses about a quarter of a false-alarm rate of 2%."""
_ENOUGH_EXAMPLES = 0.3


def factors_for(
    examples: Sequence[ImageScore], settings: ConfigDict, threshold: float
) -> dict[str, np.ndarray]:
    """The terms that would decide the verdict on enough of the examples, and the factor for each weight.

    Args:
        settings: `config.terms`.
    """
    factors = {}
    for name, term in settings.items():
        if 0 < term.weight < _RAISED_WEIGHT:
            factor = _RAISED_WEIGHT / term.weight
            decides = [float(x.terms[name]) ** factor > max(threshold, float(x.score)) for x in examples]
            if np.mean(decides) >= _ENOUGH_EXAMPLES:
                factors[name] = np.array(factor, np.float32)
    return factors


def raised_score(scored: ImageScore, factors: dict[str, np.ndarray]) -> float:
    return max(
        [float(scored.score), *(float(scored.terms[name] ** factor) for name, factor in factors.items())]
    )


def with_raised_terms(product: ProductClass, factors: dict[str, np.ndarray]) -> ProductClass:
    """Each term's value becomes `value ** factor`, so a typical good image keeps its score of 1."""
    terms, scale = dict(product.terms), product.calibration.scale
    for name in factors.keys() & terms.keys():
        (gain, power, _), factor = terms[name], factors[name]
        terms[name] = terms[name]._replace(
            gain=np.array(scale * (gain / scale) ** factor), power=np.array(power * factor)
        )
    return replace(product, terms=terms)
