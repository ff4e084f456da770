"""Exact nearest-neighbour search in bounded memory."""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from anomaly_jax.ops.precision import contract

Queries = TypeVar("Queries")
Result = TypeVar("Result")
Neighbours = tuple[Float[Array, "q k"], Int[Array, "q k"]]
"""For each query, the k smallest distances or costs in ascending order, and their indices."""


def default_chunk(rows: int) -> int:
    """How many queries to search at a time in a bank with this many rows.

    On a CPU their distances fit the cache (4 MB). An accelerator needs more of them to be kept busy.
    """
    distances = 2**20 if jax.default_backend() == "cpu" else 2**26
    return max(1, distances // rows)


def _take(values: Array, indices: Array) -> Array:
    return jnp.take_along_axis(values, indices, axis=-1, mode="promise_in_bounds")


def _smallest_by_top_k(costs: Float[Array, "q n"], k: int) -> Neighbours:
    # XLA turns a top_k whose values are sliced into a full sort, so only its indices are used.
    indices = jax.lax.top_k(-jax.lax.stop_gradient(costs), k)[1]
    return _take(costs, indices), indices


def _group_size(n: int, k: int) -> int:
    """A size near √(n/k), which makes both searches equally small. One that divides n needs no padding."""
    ideal = math.isqrt(n // k)
    sizes = range(ideal // 2, 2 * ideal)
    divisors = [size for size in sizes if n % size == 0]
    return min(divisors or sizes, key=lambda size: abs(size - ideal))


def smallest(costs: Float[Array, "q n"], k: int) -> Neighbours:
    """Finds the k smallest costs of each query.

    The costs are divided into groups, and the k smallest must lie in the k groups with the smallest
    minima. A minimum is much cheaper than `top_k`, so `top_k` is only applied to the minima, and
    then to the members of those k groups.

    Args:
        costs: a row for each query.
        k: how many to find, from 1 to n.

    Returns:
        The costs in ascending order, and their indices.
    """
    queries, n = costs.shape
    if not 1 <= k <= n:
        raise ValueError(f"cannot find {k} neighbours among {n} rows")
    if k == 1:
        return costs.min(axis=-1, keepdims=True), costs.argmin(axis=-1, keepdims=True)
    if n <= 16 * k:
        return _smallest_by_top_k(costs, k)
    size = _group_size(n, k)
    groups = math.ceil(n / size)
    padded = jnp.pad(costs, ((0, 0), (0, size * groups - n)), constant_values=jnp.inf)
    _, best_groups = _smallest_by_top_k(padded.reshape(queries, size, groups).min(axis=1), k)
    candidates = (best_groups[:, :, None] + groups * jnp.arange(size)).reshape(queries, -1)
    values, chosen = _smallest_by_top_k(_take(padded, candidates), k)
    return values, _take(candidates, chosen)


def in_chunks(function: Callable[[Queries], Result], queries: Queries, chunk: int) -> Result:
    """Applies a function to a few queries at a time, which bounds its memory.

    Args:
        function: gives a result for each query that it gets, on the first axis.
        queries: an array, or a pytree of arrays, with the queries on the first axis.
        chunk: the most queries that `function` gets at once.

    Returns:
        The same as `function(queries)`.
    """
    total = len(jax.tree.leaves(queries)[0])
    fewest = math.ceil(total / chunk)
    # Up to a quarter more chunks are accepted if they need less padding.
    count = min(range(fewest, fewest + fewest // 4 + 1), key=lambda n: -total % n)
    if count == 1:
        return function(queries)

    def split(x: Array) -> Array:
        padding = [(0, -total % count)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, padding).reshape(count, -1, *x.shape[1:])

    results = jax.lax.map(function, jax.tree.map(split, queries))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:total], results)


def nearest(
    queries: Float[Array | np.ndarray, "q d"],
    bank: Float[Array | np.ndarray, "n d"],
    k: int,
    chunk: int | None = None,
    *,
    dtype: str = "float32",
) -> Neighbours:
    """Finds the k nearest rows of a bank for each query. It works under `jit` and `grad`.

    Args:
        queries: the points to search for.
        bank: the points to search among.
        k: the number of neighbours, from 1 to n.
        chunk: how many queries are searched at a time. It bounds the memory, and does not change
            the result. The default suits the device.
        dtype: the precision of the matrix product, "float32" or "bfloat16".

    Returns:
        The squared distances in ascending order, and the indices of those rows.

    >>> distances, indices = nearest(jnp.array([[4.0]]), jnp.array([[0.0], [3.0], [6.0]]), k=2)
    >>> distances.tolist(), indices.tolist()
    ([[1.0, 4.0]], [[1, 2]])
    """
    # Far from the origin, rounding the product would lose the digits that tell neighbours apart.
    centre = bank.mean(axis=0)
    return _search(queries - centre, bank - centre, allowed=True, k=k, chunk=chunk, dtype=dtype)


@partial(jax.jit, static_argnames="dtype")
def nearest_row(
    queries: Float[Array, "q d"], bank: Float[Array, "n d"], allowed: Array | bool, dtype: str
) -> tuple[Float[Array, " q"], Int[Array, " q"]]:
    """Finds the nearest allowed row of a bank for each query.

    Args:
        queries: points that are already centred near the origin.
        bank: points that are centred in the same way.
        allowed: a boolean for each row, or True for all rows.
        dtype: the precision of the matrix product.

    Returns:
        The squared distance to that row, and its index.
    """
    # The bank is packed again for each chunk. Next to a cheap minimum, that only pays in larger chunks.
    chunk = 5 * default_chunk(len(bank))
    distances, indices = _search(queries, bank, allowed=allowed, k=1, chunk=chunk, dtype=dtype)
    return distances[:, 0], indices[:, 0]


def _squared_lengths(points: Array) -> Array:
    return (points.astype(jnp.float32) ** 2).sum(axis=-1)


def _search(
    queries: Array, bank: Array, *, allowed: Array | bool, k: int, chunk: int | None, dtype: str
) -> Neighbours:
    norms = jnp.where(allowed, _squared_lengths(bank), jnp.inf)
    rounded = bank.astype(dtype)

    def search(some: Array) -> Neighbours:
        costs, indices = smallest(norms - 2 * contract("qd,nd->qn", some, rounded, dtype), k)
        return jnp.maximum(costs + _squared_lengths(some)[:, None], 0), indices

    return in_chunks(search, queries, chunk or default_chunk(len(bank)))
