"""Which training patches each row of the bank is the mean of.

φ and Q's heads are affine, so a row follows from the mean input of its group. The groups are formed
once, and rebuilding the bank after an epoch is one matrix product.
"""

from collections.abc import Callable, Iterable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from anomaly_jax.ops.coreset import greedy_coreset
from anomaly_jax.ops.resample import upsampled_rows
from anomaly_jax.search import nearest
from rdcfa_jax.learned import network
from rdcfa_jax.learned.network import Affine, Stages

Images = Callable[[], Iterable[Stages]]
"""Gives the features of a block's images, as often as it is called."""

_SKETCH = 256


@jax.jit
def _inputs(stages: Stages) -> Float[Array, "t i"]:
    """The input of φ for each patch."""
    first, *rest = network.with_coordinates(stages)
    height, width, _ = first.shape
    grids = [first, *(upsampled_rows([x], np.arange(height), height, width) for x in rest)]
    return jnp.concatenate(grids, axis=-1).reshape(height * width, -1)


def mean_stages(images: Images) -> list[np.ndarray]:
    totals: list[np.ndarray] = []
    count = 0
    for stages in images():
        totals = totals or [np.zeros(x.shape, np.float32) for x in stages]
        for total, grid in zip(totals, stages, strict=True):
            total += grid
        count += 1
    return [total / count for total in totals]


def by_position(images: Images, rows: int, seed: int) -> Float[np.ndarray, "rows i"]:
    """As in CFA's code: a group for each position, merged by k-means if there are to be fewer."""
    means = np.asarray(_inputs(mean_stages(images)))
    if rows == len(means):
        return means
    from sklearn.cluster import KMeans  # slow to import

    return KMeans(rows, init="random", n_init=1, random_state=seed).fit(means).cluster_centers_


@partial(jax.jit, static_argnums=3)
def _sketch(projection: Affine, origin: Array, stages: Stages, dtype: str) -> Float[Array, "t s"]:
    return network.merge(projection.parts(network.centred_inputs(stages, origin), dtype)).astype(dtype)


@partial(jax.jit, static_argnums=5, donate_argnums=(0, 1))
def _assign(
    sums: Array, counts: Array, seeds: Array, sketch: Array, stages: Stages, dtype: str
) -> tuple[Array, Array]:
    groups = nearest(sketch.astype(jnp.float32), seeds, 1, dtype=dtype)[1][:, 0]
    return sums.at[groups].add(_inputs(stages)), counts.at[groups].add(1)


def by_appearance(images: Images, rows: int, seed: int, dtype: str) -> Float[np.ndarray, "rows i"]:
    """One step of k-means from patches that cover the rest, so that a part may lie at any angle.

    Distances are taken after a random projection, which keeps them and is far cheaper.
    """
    origin = network.mean_input(next(iter(images())))
    kernel = jax.random.normal(jax.random.key(seed), (len(origin), _SKETCH)) / _SKETCH**0.5
    sketch = partial(_sketch, Affine(kernel, jnp.zeros(_SKETCH)), origin, dtype=dtype)
    seeds = jnp.asarray(greedy_coreset(enumerate(map(sketch, images())), rows, seed, dtype).points)
    sums, counts = jnp.zeros((rows, len(origin))), jnp.zeros(rows)
    for stages in images():
        sums, counts = jax.block_until_ready(_assign(sums, counts, seeds, sketch(stages), stages, dtype))
    # Of identical seeds only one gets patches; the others repeat a group that has some.
    filled = np.resize(np.flatnonzero(counts), rows)
    return np.asarray(sums[filled] / counts[filled, None])
