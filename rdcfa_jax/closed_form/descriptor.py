"""φ in closed form.

It whitens the ways in which good patches differ from their nearest neighbours in other images. Normal
variation shrinks, as the attraction loss would make it, and whatever is new stands out.
"""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from anomaly_jax.errors import UserError
from anomaly_jax.ops.coreset import greedy_coreset
from anomaly_jax.ops.precision import contract
from anomaly_jax.search import nearest_row

FOLDS = 8
"""An image's fold is its number modulo this."""

_SAMPLE = 32768
_PILOT_ROWS = 1024


class Descriptor(NamedTuple):
    """φ(p) is (p - mean) @ kernel."""

    mean: Float[np.ndarray, " d"]
    kernel: Float[np.ndarray, "d d"]


@partial(jax.jit, static_argnums=2)
def describe(phi: Descriptor, grid: Float[Array, "h w d"], dtype: str) -> Float[Array, "t d"]:
    """φ of each patch, rounded as the search will round it."""
    return contract("td,de->te", grid.reshape(-1, len(phi.mean)) - phi.mean, phi.kernel, dtype).astype(dtype)


def _whitening(covariance: np.ndarray, shrinkage: float) -> np.ndarray:
    variances, axes = np.linalg.eigh(covariance)
    if not variances.mean() > 1e-12:
        raise UserError("the good images are too much alike to learn from")
    shrunk = variances + shrinkage * variances.mean()
    # Residuals get a mean squared length of 1, which puts every bank on one scale.
    return (axes / np.sqrt(shrunk * (variances / shrunk).sum())).astype(np.float32)


def fit_descriptor(
    grids: Iterable[tuple[int, np.ndarray]], count: int, shrinkage: float, seed: int, dtype: str
) -> tuple[Descriptor, list[Descriptor]]:
    """From a sample of the patches of `count` numbered images: φ, and φ without each fold."""
    random, sample = np.random.default_rng(seed), []
    for number, grid in grids:
        patches = grid.reshape(-1, grid.shape[-1])
        chosen = random.permutation(len(patches))[: -(-_SAMPLE // count)]
        sample.append((number, patches[chosen].astype(np.float32)))
    mean = np.mean([patches.mean(axis=0) for _, patches in sample], axis=0)
    pilot = greedy_coreset(((number, patches - mean) for number, patches in sample), _PILOT_ROWS, seed, dtype)

    rows = jax.device_put(pilot.points)
    scatters = np.zeros((FOLDS, len(mean), len(mean)))
    counts = np.zeros(FOLDS)
    for number, patches in sample:
        _, indices = nearest_row(patches - mean, rows, pilot.owners != number, dtype)
        residuals = patches - mean - pilot.points[np.asarray(indices)]
        scatters[number % FOLDS] += residuals.T @ residuals
        counts[number % FOLDS] += len(residuals)

    def without(scatter: np.ndarray | int, count: float) -> Descriptor:
        return Descriptor(
            mean, _whitening((scatters.sum(axis=0) - scatter) / (counts.sum() - count), shrinkage)
        )

    return without(0, 0), list(map(without, scatters, counts))
