"""Picks a coreset: a few points of a set, such that every other point is near one of them."""

from collections.abc import Iterable
from functools import partial
from itertools import cycle
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from anomaly_jax.parallel import devices
from anomaly_jax.search import nearest_row

_POOL_BYTES = 300_000_000
"""When the patches in memory exceed this, they are reduced to a coreset."""
_CHUNK = 4096
"""The number of points that one compiled call measures."""
_ROUND = 128
"""The number of points that are picked at a time."""
_GREED = 16
"""A patch's odds of being picked are proportional to its squared distance to this power."""


def farthest_points(points: np.ndarray, count: int) -> np.ndarray:
    """Picks the most central point, and then always the point that is farthest from those picked.

    Args:
        points: a row for each point.
        count: the most points to pick.

    Returns:
        Their indices, in the order of picking.

    >>> farthest_points(np.array([[0.0], [1.0], [2.0], [9.0]]), 3).tolist()
    [2, 3, 0]
    """
    chosen = [int(((points - points.mean(axis=0)) ** 2).sum(axis=1).argmin())]
    gaps = np.full(len(points), np.inf)
    for _ in range(min(count, len(points)) - 1):
        gaps = np.minimum(gaps, ((points - points[chosen[-1]]) ** 2).sum(axis=1))
        chosen.append(int(gaps.argmax()))
    return np.array(chosen)


class Coreset(NamedTuple):
    """Points that were picked to cover a set."""

    points: np.ndarray
    owners: np.ndarray
    """The number of the image that each point came from."""
    radius: float
    """The largest squared distance from a point of the set to the nearest of these."""


@partial(jax.jit, static_argnums=3)
def _shorten(
    gaps: Float[Array, " n"], points: Float[Array, "n d"], new: Float[Array, "m d"], dtype: str
) -> Array:
    """Updates each point's squared distance to the coreset, after `new` points have joined it."""
    return jnp.minimum(gaps, nearest_row(points, new, True, dtype)[0])


def _select(
    points: np.ndarray, count: int, known: Coreset | None, random: np.random.Generator, dtype: str
) -> tuple[np.ndarray, float]:
    """Picks up to `count` of the points. Returns their indices, and the radius that they reach."""
    total = len(points)
    count = min(count, total)
    chunks, gaps = [], []
    for start, device in zip(range(0, total, _CHUNK), cycle(devices.available())):
        # The last chunk repeats the last point, so that all chunks have the same shape.
        chunk = points.take(np.arange(start, start + _CHUNK), axis=0, mode="clip")
        chunks.append(jax.device_put(chunk, device))
        gaps.append(jax.device_put(np.full(_CHUNK, 1e30, np.float32), device))

    def add(new: np.ndarray) -> np.ndarray:
        """Adds points to the coreset, and returns every point's squared distance to it."""
        for start in range(0, len(new), _ROUND):
            some = jnp.asarray(np.resize(new[start : start + _ROUND], (_ROUND, new.shape[1])), dtype)
            gaps[:] = [_shorten(gap, chunk, some, dtype) for gap, chunk in zip(gaps, chunks, strict=True)]
        return np.concatenate(jax.device_get(gaps))[:total]

    remaining = add(known.points if known else points[:0])
    chosen = np.zeros(0, int)
    while len(chosen) < count:
        # Adding Gumbel noise and taking the top draws without replacement.
        noise = -np.log(random.standard_exponential(total, np.float32).clip(min=1e-12))
        keys = _GREED * np.log(remaining.clip(min=1e-12)) + noise
        keys[chosen] = -np.inf
        size = min(_ROUND, count - len(chosen))
        drawn = np.argpartition(keys, -size)[-size:]
        remaining, chosen = add(points[drawn]), np.concatenate([chosen, drawn])
        if known and remaining.max() <= known.radius:
            break
    return chosen, max(0.0, float(remaining.max()))


def greedy_coreset(
    images: Iterable[tuple[int, np.ndarray]], count: int, seed: int, dtype: str, known: Coreset | None = None
) -> Coreset:
    """Picks a coreset of the patches of many images, nearly greedily and in bounded memory.

    Each round draws many patches at once, with odds that grow steeply with their distance from those
    picked so far. When the patches do not all fit in memory, the ones picked from the earlier images
    compete with the later images' patches.

    Args:
        images: each image's number, and its patches, which should be centred near the origin.
        count: the most patches to pick.
        seed: decides the random draws.
        dtype: the precision of the distances.
        known: a coreset to add to. Picking stops when the patches are covered within its radius.

    Returns:
        The picked patches, without those of `known`.
    """
    random = np.random.default_rng(seed)
    points: list[np.ndarray] = []
    owners: list[np.ndarray] = []

    def reduce_pool() -> float:
        pool, numbers = np.concatenate(points), np.concatenate(owners)
        points.clear()
        chosen, radius = _select(pool, count, known, random, dtype)
        points[:], owners[:] = [pool[chosen]], [numbers[chosen]]
        return radius

    radius, pooled_bytes = 0.0, 0
    for number, patches in images:
        if pooled_bytes > _POOL_BYTES:
            radius, pooled_bytes = max(radius, reduce_pool()), 0
        points.append(np.asarray(patches).astype(jnp.dtype(dtype), copy=False))
        owners.append(np.full(len(patches), number, np.int32))
        pooled_bytes += points[-1].nbytes
    radius = max(radius, reduce_pool())
    return Coreset(points[0].astype(np.float32), owners[0], radius)
