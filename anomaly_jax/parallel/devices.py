"""Data parallelism over the devices. Only this module knows about `jax.pmap`."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import cycle, islice
from operator import itemgetter
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from anomaly_jax.parallel.prefetch import prefetch

Tree = TypeVar("Tree")
Result = TypeVar("Result")

_AXIS = "devices"


def pmap(step: Callable[..., Any], donate: bool = True) -> Callable[..., Any]:
    """Compiles `step` to run on every device. With `donate`, its result may overwrite its first argument."""
    return jax.pmap(step, axis_name=_AXIS, donate_argnums=(0,) if donate else ())


def in_place(update: Callable[..., Any]) -> Callable[..., Any]:
    """Like `pmap`, for an elementwise update of large arrays, which `pmap` would copy on a CPU."""
    return jax.jit(jax.vmap(update), donate_argnums=0)


def psum(tree: Tree) -> Tree:
    """Inside a parallel step: the sum over devices."""
    # On a CPU, XLA would copy every array even for a sum over one device.
    return jax.lax.psum(tree, _AXIS) if jax.lax.axis_size(_AXIS) > 1 else tree


def pmean(x: Array) -> Array:
    """Inside a parallel step: the mean over devices."""
    return psum(x) / jax.lax.axis_size(_AXIS)


def all_gather(tree: Tree) -> Tree:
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
        # Depending on JAX's version, a device's part has no axis of devices, or one of any length.
        part = np.array(x.addressable_data(0))
        return part[0, ...] if part.ndim == x.ndim else part

    return jax.tree.map(first, tree)


def own_positions(batch_size: int) -> np.ndarray:
    """This host's places in a batch that is padded until the devices of all hosts divide it."""
    padded = batch_size + -batch_size % jax.device_count()
    return np.arange(padded).reshape(jax.process_count(), -1)[jax.process_index()]


def shard(batch: Tree) -> Tree:
    """Splits this host's share of a batch between its devices."""
    return jax.tree.map(lambda x: x.reshape(jax.local_device_count(), -1, *x.shape[1:]), batch)


def _chosen() -> Any:
    return jax.config.jax_default_device  # type: ignore[attr-defined]


def available() -> list[Any]:
    """The local devices, unless this thread was given one."""
    return [_chosen()] if _chosen() else jax.local_devices()


def map_over_devices(function: Callable[[Tree], Result], items: Iterable[Tree]) -> Iterator[Result]:
    """`map`, in order, with the local devices taking the items in turn, each in a thread."""
    if len(places := available()) == 1:
        return map(function, items)

    def call(turn: tuple[Any, Tree]) -> Result:
        with jax.default_device(turn[0]):
            return function(turn[1])

    return prefetch(call, zip(cycle(places), items), len(places))


def map_overlapped(function: Callable[[Tree], Result], items: Iterable[Tree]) -> Iterator[Result]:
    """Like `map_over_devices`, but a single device gets two items at a time, which keeps it busy."""
    if len(available()) > 1 or _chosen():
        yield from map_over_devices(function, items)
    else:
        rest = iter(items)
        # The first compiles what the others need.
        yield from map(function, islice(rest, 1))
        yield from prefetch(function, rest, 2)


def per_device(make: Callable[..., Tree]) -> Callable[..., Tree]:
    """Keeps the arrays that `make` gives for its arguments on each device that asks for them."""

    @cache
    def placed(_device: Any, *args: Any) -> Tree:
        with jax.ensure_compile_time_eval():
            return jax.device_put(make(*args))

    return lambda *args: placed(_chosen(), *args)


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
