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
from rdcfa_jax.closed_form.state import BankState, ClosedFormClass
from rdcfa_jax.features import Features

Classes = dict[str, ClosedFormClass]


@partial(jax.jit, static_argnums=(2, 3))
def _distances(
    bank: BankState, grid: Float[Array, "h w d"], damping: float, dtype: str
) -> Float[Array, "h w"]:
    """Patches that are far from the mean, such as edges and reflections, also vary most when they are good.

    So beyond the usual length of φ, a distance is divided by a power of that length.
    """
    patches = describe(Descriptor(bank.mean, bank.kernel), grid, dtype)
    distances = jnp.sqrt(nearest_row(patches, bank.rows, True, dtype)[0])
    if damping and bank.usual_length is not None:
        lengths = jnp.sqrt((patches.astype(jnp.float32) ** 2).sum(axis=-1))
        distances *= jnp.exp(-damping * jnp.log(jnp.maximum(lengths / bank.usual_length, 1)))
    return distances.reshape(grid.shape[:2])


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
def _scoring(damping: float, dtype: str) -> Callable[..., Array]:
    def score(banks: Sequence[BankState], grids: Sequence[Array]) -> Float[Array, "h w"]:
        return _fuse(
            [_distances(bank, grid, damping, dtype) for bank, grid in zip(banks, grids, strict=True)]
        )

    return score


@jax.jit
def _recognise(prototypes: Float[Array, "n e"], owners: Array, features: Features) -> Array:
    distances = ((prototypes - features.embedding) ** 2).sum(axis=-1)
    return jnp.where(distances == distances.min(), owners, 0).max()


def _prototypes(classes: Classes) -> tuple[np.ndarray, np.ndarray]:
    own = [state.prototypes for state in classes.values()]
    return np.concatenate(own), np.repeat(np.arange(len(own)), [len(x) for x in own])


def _banks(classes: Classes, dtype: str, name: str) -> list[BankState]:
    return [bank._replace(rows=bank.rows.astype(jnp.dtype(dtype))) for bank in classes[name].banks]


class ClosedFormHead:
    """Takes each class's own arrays; the classes share none."""

    def __init__(self, config: ConfigDict, classes: Classes) -> None:
        self._dtype = resolve_precision(config.precision)
        self._damping = config.descriptor.damping
        self._prototypes = devices.per_device(partial(_prototypes, classes))
        self._banks = devices.per_device(partial(_banks, classes, self._dtype))

    def recogniser(self) -> Partial:
        """The class of the nearest of the embeddings that stand for the training images."""
        return Partial(_recognise, *self._prototypes())

    def scorer(self, name: str) -> Partial:
        """The mean over the grids of each patch's distance to the nearest row of that grid's bank."""
        return Partial(_scoring(self._damping, self._dtype), self._banks(name))
