"""Picks points that cover a set."""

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
_CHUNK = 4096
_ROUND = 128
_GREED = 16
"""The power of its squared distance that a patch's odds are proportional to."""


def farthest_points(points: np.ndarray, count: int) -> np.ndarray:
    """The indices of up to `count` points: the most central one, then always the farthest from those.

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
    """Points that leave none of a set far away."""

    points: np.ndarray
    owners: np.ndarray
    """The number of the image that each point came from."""
    radius: float
    """The largest squared distance from a point of the set to the nearest of these."""


@partial(jax.jit, static_argnums=3)
def _shorten(
    gaps: Float[Array, " n"], points: Float[Array, "n d"], new: Float[Array, "m d"], dtype: str
) -> Array:
    return jnp.minimum(gaps, nearest_row(points, new, True, dtype)[0])


def _select(
    points: np.ndarray, count: int, known: Coreset | None, random: np.random.Generator, dtype: str
) -> tuple[np.ndarray, float]:
    """Indices into `points`, and the radius that they reach."""
    total = len(points)
    places = list(zip(range(0, total, _CHUNK), cycle(devices.available())))
    chunks = [
        jax.device_put(points.take(np.arange(i, i + _CHUNK), axis=0, mode="clip"), at) for i, at in places
    ]
    gaps = [jax.device_put(np.full(_CHUNK, 1e30, np.float32), at) for _, at in places]

    def add(new: np.ndarray) -> np.ndarray:
        for start in range(0, len(new), _ROUND):
            some = jnp.asarray(np.resize(new[start : start + _ROUND], (_ROUND, new.shape[1])), dtype)
            gaps[:] = [_shorten(gap, chunk, some, dtype) for gap, chunk in zip(gaps, chunks, strict=True)]
        return np.concatenate(jax.device_get(gaps))[:total]

    remaining, chosen = add(known.points if known else points[:0]), np.zeros(0, int)
    while len(chosen) < min(count, total) and not (known and len(chosen) and remaining.max() <= known.radius):
        # Adding Gumbel noise and taking the top draws without replacement.
        noise = -np.log(random.standard_exponential(total, np.float32).clip(min=1e-12))
        keys = _GREED * np.log(remaining.clip(min=1e-12)) + noise
        keys[chosen] = -np.inf
        size = min(_ROUND, min(count, total) - len(chosen))
        drawn = np.argpartition(keys, -size)[-size:]
        remaining, chosen = add(points[drawn]), np.concatenate([chosen, drawn])
    return chosen, max(0.0, float(remaining.max()))


def greedy_coreset(
    images: Iterable[tuple[int, np.ndarray]], count: int, seed: int, dtype: str, known: Coreset | None = None
) -> Coreset:
    """Up to `count` of many images' patches, picked nearly greedily, in bounded memory.

    Each round draws many patches at once, with odds that grow steeply with their distance from those
    picked so far. When the patches do not all fit in memory, the ones picked from the earlier images
    compete with the later images' patches.

    Args:
        images: each image's number, and its patches, which should be centred near the origin.
        known: points that are there already. Picking stops once their radius is reached.
    """
    random = np.random.default_rng(seed)
    points: list[np.ndarray] = []
    owners: list[np.ndarray] = []

    def reduce() -> float:
        pool, numbers = np.concatenate(points), np.concatenate(owners)
        points.clear()
        chosen, radius = _select(pool, count, known, random, dtype)
        points[:], owners[:] = [pool[chosen]], [numbers[chosen]]
        return radius

    radius, held = 0.0, 0
    for number, patches in images:
        if held > _POOL_BYTES:
            radius, held = max(radius, reduce()), 0
        points.append(np.asarray(patches).astype(jnp.dtype(dtype), copy=False))
        owners.append(np.full(len(patches), number, np.int32))
        held += points[-1].nbytes
    radius = max(radius, reduce())
    return Coreset(points[0].astype(np.float32), owners[0], radius)
