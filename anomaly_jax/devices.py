"""Data parallelism over the local devices. Only this module knows about `jax.pmap`."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import Array

Tree = TypeVar("Tree")

_AXIS = "devices"


def parallel(step: Callable[..., Any], donate: bool = True) -> Callable[..., Any]:
    """Compiles `step` to run on every device. With `donate`, its result may overwrite its first argument."""
    return jax.pmap(step, axis_name=_AXIS, donate_argnums=(0,) if donate else ())


def in_place(update: Callable[..., Any]) -> Callable[..., Any]:
    """Like `parallel`, for an elementwise update of large arrays, which `pmap` would copy on a CPU."""
    return jax.jit(jax.vmap(update), donate_argnums=0)


def total(tree: Tree) -> Tree:
    """Inside a parallel step: the sum over devices."""
    # On a CPU, XLA would copy every array even for a sum over one device.
    return jax.lax.psum(tree, _AXIS) if jax.lax.axis_size(_AXIS) > 1 else tree


def average(x: Array) -> Array:
    """Inside a parallel step: the mean over devices."""
    return total(x) / jax.lax.axis_size(_AXIS)


def whole_batch(tree: Tree) -> Tree:
    """Inside a parallel step: every device's share of a batch, joined in order."""
    return jax.lax.all_gather(tree, _AXIS, tiled=True)


@jax.pmap
def _place(tree: Tree) -> Tree:
    return tree


def replicate(tree: Tree) -> Tree:
    """A copy of `tree` on every device."""
    count = jax.local_device_count()
    return _place(jax.tree.map(lambda x: np.broadcast_to(x, (count, *np.shape(x))), tree))


def unreplicate(tree: Tree) -> Tree:
    """One device's copy of `tree`, in NumPy."""

    def first(x: Array) -> np.ndarray:
        return np.array(x.addressable_data(0)).reshape(x.shape[1:])

    return jax.tree.map(first, tree)


def padded_size(batch_size: int) -> int:
    """The smallest batch, of at least this size, that the devices divide."""
    return batch_size + -batch_size % jax.local_device_count()


def shard(batch: Tree) -> Tree:
    """Splits a padded batch between the devices."""
    return jax.tree.map(lambda x: x.reshape(jax.local_device_count(), -1, *x.shape[1:]), batch)
