"""Exact nearest-neighbour search in bounded memory."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from anomaly_jax.ops.precision import contract

Result = TypeVar("Result")
Found = tuple[Float[Array, "q k"], Int[Array, "q k"]]


def default_chunk(rows: int) -> int:
    """As many queries as have distances that fit a CPU's cache (4 MB), or keep an accelerator busy."""
    return max(1, (2**20 if jax.default_backend() == "cpu" else 2**26) // rows)


def _take(values: Array, indices: Array) -> Array:
    return jnp.take_along_axis(values, indices, axis=-1, mode="promise_in_bounds")


def _top(costs: Float[Array, "q n"], k: int) -> Found:
    # XLA turns a top_k whose values are sliced into a full sort, so only its indices are used.
    indices = jax.lax.top_k(-jax.lax.stop_gradient(costs), k)[1]
    return _take(costs, indices), indices


def smallest(costs: Float[Array, "q n"], k: int) -> Found:
    """The k smallest costs of each query, ascending, and their indices.

    They lie in the k groups whose minima are smallest. A minimum is far cheaper than a `top_k`,
    which therefore only sees the groups' minima, and then the members of those k groups.
    """
    queries, n = costs.shape
    if not 1 <= k <= n:
        raise ValueError(f"cannot find {k} neighbours among {n} rows")
    if k == 1:
        return costs.min(axis=-1, keepdims=True), costs.argmin(axis=-1, keepdims=True)
    if n <= 16 * k:
        return _top(costs, k)
    ideal = math.isqrt(n // k)
    members = min(range(ideal // 2, 2 * ideal), key=lambda size: (n % size > 0, abs(size - ideal)))
    groups = -(-n // members)
    padded = jnp.pad(costs, ((0, 0), (0, members * groups - n)), constant_values=jnp.inf)
    _, best = _top(padded.reshape(queries, members, groups).min(axis=1), k)
    candidates = (best[:, :, None] + groups * jnp.arange(members)).reshape(queries, -1)
    values, chosen = _top(_take(padded, candidates), k)
    return values, _take(candidates, chosen)


def in_chunks(function: Callable[[Any], Result], queries: Any, chunk: int) -> Result:
    """Applies a function of many queries to at most `chunk` at a time.

    Its argument and its result are arrays, or trees of them, with a query on the first axis.
    """
    total = len(jax.tree.leaves(queries)[0])
    fewest = -(-total // chunk)
    count = min(range(fewest, fewest + fewest // 4 + 1), key=lambda n: -total % n)
    if count == 1:
        return function(queries)

    def split(x: Array) -> Array:
        return jnp.pad(x, [(0, -total % count), *[(0, 0)] * (x.ndim - 1)]).reshape(count, -1, *x.shape[1:])

    results = jax.lax.map(function, jax.tree.map(split, queries))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:total], results)


def nearest(
    queries: Float[Array, "q d"],
    bank: Float[Array, "n d"],
    k: int,
    chunk: int | None = None,
    dtype: str = "float32",
) -> Found:
    """The squared distances to the k nearest rows of `bank`, ascending, and their indices.

    Both sides are centred on the bank's mean first: far from the origin, a rounded product
    would cancel the digits that tell neighbours apart. `chunk` queries are searched at a time,
    which bounds the memory and leaves the answer alone.

    >>> distances, indices = nearest(jnp.array([[4.0]]), jnp.array([[0.0], [3.0], [6.0]]), k=2)
    >>> distances.tolist(), indices.tolist()
    ([[1.0, 4.0]], [[1, 2]])
    """
    centre = bank.mean(axis=0)
    return _search(queries - centre, bank - centre, True, k, chunk, dtype)


@partial(jax.jit, static_argnums=3)
def nearest_row(
    queries: Float[Array, "q d"], bank: Float[Array, "n d"], allowed: Array | bool, dtype: str
) -> tuple[Float[Array, " q"], Int[Array, " q"]]:
    """The squared distance to the nearest `allowed` row, and its index, for points centred beforehand."""
    # A plain minimum is so cheap that packing the bank anew for each chunk would dominate small ones.
    distances, indices = _search(queries, bank, allowed, 1, 5 * default_chunk(len(bank)), dtype)
    return distances[:, 0], indices[:, 0]


def _squared_lengths(points: Array) -> Array:
    return (points.astype(jnp.float32) ** 2).sum(axis=-1)


def _search(
    queries: Array, bank: Array, allowed: Array | bool, k: int, chunk: int | None, dtype: str
) -> Found:
    norms = jnp.where(allowed, _squared_lengths(bank), jnp.inf)
    rounded = bank.astype(dtype)

    def search(some: Array) -> Found:
        costs, indices = smallest(norms - 2 * contract("qd,nd->qn", some, rounded, dtype), k)
        return jnp.maximum(costs + _squared_lengths(some)[:, None], 0), indices

    return in_chunks(search, queries, chunk or default_chunk(len(bank)))
