"""Scoring with descriptors and banks that were fitted in closed form."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float
from ml_collections import ConfigDict

from anomaly_jax.ops.precision import resolve_precision
from anomaly_jax.ops.resample import cubic_matrix, resample
from anomaly_jax.parallel import devices
from anomaly_jax.search import nearest_row
from rdcfa_jax.closed_form.descriptor import Descriptor, describe
from rdcfa_jax.closed_form.state import ClosedFormClass
from rdcfa_jax.features import Features

Classes = dict[str, ClosedFormClass]
_Bank = tuple[Descriptor, Float[Array | np.ndarray, "n d"]]


@partial(jax.jit, static_argnums=2)
def _distances(bank: _Bank, grid: Float[Array, "h w d"], dtype: str) -> Float[Array, "h w"]:
    squared, _ = nearest_row(describe(bank[0], grid, dtype), bank[1], True, dtype)
    return jnp.sqrt(squared).reshape(grid.shape[:2])


@jax.jit
def _fuse(maps: Sequence[Float[Array, "h w"]]) -> Float[Array, "H W"]:
    """The mean of maps, on the first one's grid."""
    matrices = [
        [cubic_matrix(*sides, True) for sides in zip(x.shape, maps[0].shape, strict=True)] for x in maps
    ]
    return jnp.dstack([resample(x[..., None], *pair) for x, pair in zip(maps, matrices, strict=True)]).mean(
        -1
    )


@cache
def _scoring(dtype: str) -> Callable[..., Array]:
    def score(banks: Sequence[_Bank], grids: Sequence[Array]) -> Float[Array, "h w"]:
        return _fuse([_distances(bank, grid, dtype) for bank, grid in zip(banks, grids, strict=True)])

    return score


@jax.jit
def _recognise(prototypes: Float[Array, "n e"], owners: Array, features: Features) -> Array:
    distances = ((prototypes - features.embedding) ** 2).sum(axis=-1)
    return jnp.where(distances == distances.min(), owners, 0).max()


def _prototypes(classes: Classes) -> tuple[np.ndarray, np.ndarray]:
    own = [state.prototypes for state in classes.values()]
    return np.concatenate(own), np.repeat(np.arange(len(own)), [len(x) for x in own])


def _banks(classes: Classes, dtype: str, name: str) -> list[_Bank]:
    return [(Descriptor(x.mean, x.kernel), x.rows.astype(jnp.dtype(dtype))) for x in classes[name].banks]


class ClosedFormHead:
    """Takes each class's own arrays; the classes share none."""

    def __init__(self, config: ConfigDict, classes: Classes) -> None:
        self._dtype = resolve_precision(config.precision)
        self._prototypes = devices.per_device(partial(_prototypes, classes))
        self._banks = devices.per_device(partial(_banks, classes, self._dtype))

    def recogniser(self) -> Partial:
        """The class of the nearest of the embeddings that stand for the training images."""
        return Partial(_recognise, *self._prototypes())

    def scorer(self, name: str) -> Partial:
        """The mean over the grids of each patch's distance to the nearest row of that grid's bank."""
        return Partial(_scoring(self._dtype), self._banks(name))
