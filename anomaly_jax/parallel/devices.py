"""Data parallelism over the devices. Only this module calls `jax.pmap`."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cache
from itertools import cycle, islice
from operator import itemgetter
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from anomaly_jax.parallel.prefetch import prefetch

Tree = TypeVar("Tree")
Result = TypeVar("Result")
Device: TypeAlias = Any
"""A `jax.Device`. JAX publishes no type for it that a type checker can read."""

AXIS_NAME = "devices"
"""The name of the axis of devices inside `pmap`."""


def pmap(step: Callable[..., Result], *, donate: bool = True) -> Callable[..., Result]:
    """Compiles a function to run on every device.

    Args:
        step: a pure function of one device's data.
        donate: whether the result may overwrite the first argument, which then cannot be used again.

    Returns:
        A function whose arguments and results have a leading axis of devices.
    """
    return jax.pmap(step, axis_name=AXIS_NAME, donate_argnums=(0,) if donate else ())


def in_place(update: Callable[..., Result]) -> Callable[..., Result]:
    """Like `pmap`, for an elementwise update that overwrites its first argument.

    On a CPU, `pmap` would copy the arrays first, which is slow when they are large.
    """
    return jax.jit(jax.vmap(update), donate_argnums=0)


def psum(tree: Tree) -> Tree:
    """Inside `pmap`, returns the sum over the devices."""
    # On a CPU, XLA would copy every array even for a sum over one device.
    return jax.lax.psum(tree, AXIS_NAME) if jax.lax.axis_size(AXIS_NAME) > 1 else tree


def all_gather(tree: Tree) -> Tree:
    """Inside `pmap`, returns the whole batch: the parts of all devices, joined in order."""
    return jax.lax.all_gather(tree, AXIS_NAME, tiled=True)


@jax.pmap
def _put_on_devices(tree: Tree) -> Tree:
    return tree


def replicate(tree: Tree) -> Tree:
    """Copies `tree` to every local device. Its arrays get a leading axis of devices."""
    count = jax.local_device_count()
    return _put_on_devices(jax.tree.map(lambda x: np.broadcast_to(x, (count, *np.shape(x))), tree))


def unreplicate(tree: Tree) -> Tree:
    """Returns the first device's copy of a replicated tree, as NumPy arrays."""

    def first(x: Array) -> np.ndarray:
        # Whether a device's part keeps the axis of devices depends on the version of JAX.
        part = np.array(x.addressable_data(0))
        return part[0, ...] if part.ndim == x.ndim else part

    return jax.tree.map(first, tree)


def own_positions(batch_size: int) -> np.ndarray:
    """Returns the positions in a batch that this host works on.

    The batch is first padded to a multiple of the number of devices, so a position can lie past its end.
    """
    padded = batch_size + -batch_size % jax.device_count()
    return np.arange(padded).reshape(jax.process_count(), -1)[jax.process_index()]


def shard(batch: Tree) -> Tree:
    """Splits this host's part of a batch between its devices. The arrays get a leading axis of devices."""
    return jax.tree.map(lambda x: x.reshape(jax.local_device_count(), -1, *x.shape[1:]), batch)


def _thread_device() -> Device | None:
    return jax.config.jax_default_device  # type: ignore[attr-defined]


def available() -> list[Device]:
    """Returns the local devices, or only this thread's device if it was given one."""
    return [_thread_device()] if _thread_device() else jax.local_devices()


def map_over_devices(function: Callable[[Tree], Result], items: Iterable[Tree]) -> Iterator[Result]:
    """Like `map`, but the local devices take the items in turn, each in its own thread.

    Args:
        function: runs with one of the devices as JAX's default device.
        items: they are read only shortly before they are needed.

    Returns:
        The results, in the order of the items.
    """
    local = available()
    if len(local) == 1:
        return map(function, items)

    def call(task: tuple[Device, Tree]) -> Result:
        device, item = task
        with jax.default_device(device):
            return function(item)

    return prefetch(call, zip(cycle(local), items), workers=len(local))


def map_overlapped(function: Callable[[Tree], Result], items: Iterable[Tree]) -> Iterator[Result]:
    """Like `map_over_devices`, but a single device gets two items at a time, which keeps it busy."""
    if len(available()) > 1 or _thread_device():
        yield from map_over_devices(function, items)
    else:
        rest = iter(items)
        # The first item runs alone, so that two threads do not compile the same program.
        yield from map(function, islice(rest, 1))
        yield from prefetch(function, rest, workers=2)


def per_device(make: Callable[..., Tree]) -> Callable[..., Tree]:
    """Caches a function's arrays on each device that uses them.

    Args:
        make: returns a tree of arrays. Its arguments must be hashable.

    Returns:
        A function with the same arguments, which returns the arrays on the calling thread's device.
    """

    @cache
    def on_device(_device: Device | None, *args: Hashable) -> Tree:
        with jax.ensure_compile_time_eval():
            return jax.device_put(make(*args))

    return lambda *args: on_device(_thread_device(), *args)


def is_traced(tree: object) -> bool:
    """Whether any array in `tree` is being traced by JAX, as in an export, and so has no value yet."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


@jax.jit
def _apply_to_stack(function: Callable[[Tree], Result], items: list[Tree]) -> list[Result]:
    results = jax.vmap(function)(jax.tree.map(lambda *leaves: jnp.stack(leaves), *items))
    return [jax.tree.map(itemgetter(index), results) for index in range(len(items))]


def map_batched(function: Callable[[Tree], Result], items: list[Tree]) -> list[Result]:
    """Applies a pure function to each item. Several items run as one compiled program.

    Args:
        function: a `jax.tree_util.Partial`, so that its arrays are passed to the program as arguments.
        items: pytrees that all have the same structure and shapes.

    Returns:
        A pytree for each item. Its arrays are NumPy arrays, unless JAX is tracing them.
    """
    results = _apply_to_stack(function, items) if len(items) > 1 else [function(items[0])]
    return results if is_traced(results) else jax.device_get(results)
