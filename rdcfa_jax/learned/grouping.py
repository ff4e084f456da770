"""Divides the training patches into groups, one for each row of the memory bank.

φ and Q are affine, so a row can be computed from the mean input of its group. The groups are formed
once, and rebuilding the bank after an epoch is then one matrix product.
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
from rdcfa_jax.learned import stagewise
from rdcfa_jax.learned.stagewise import Stages

ReadImages = Callable[[], Iterable[Stages]]
"""Reads the features of a bank's training images. It can be called more than once."""

_PROJECTED_WIDTH = 256


@jax.jit
def _patch_inputs(stages: Stages) -> Float[Array, "t i"]:
    """The input of φ for each patch."""
    first, *rest = stagewise.with_coordinates(stages)
    height, width, _ = first.shape
    upsampled = [upsampled_rows([grid], np.arange(height), height, width) for grid in rest]
    return jnp.concatenate([first, *upsampled], axis=-1).reshape(height * width, -1)


def mean_stages(images: ReadImages) -> list[np.ndarray]:
    """Each feature grid, averaged over the images."""
    totals: list[np.ndarray] = []
    count = 0
    for stages in images():
        if not totals:
            totals = [np.zeros(grid.shape, np.float32) for grid in stages]
        for total, grid in zip(totals, stages, strict=True):
            total += grid
        count += 1
    return [total / count for total in totals]


def by_position(images: ReadImages, rows: int, seed: int) -> Float[np.ndarray, "rows i"]:
    """Makes a group for each position in the image, as CFA's code does, and returns their mean inputs.

    If there are more positions than `rows`, k-means merges them.
    """
    means = np.asarray(_patch_inputs(mean_stages(images)))
    if rows == len(means):
        return means
    from sklearn.cluster import KMeans  # slow to import

    return KMeans(rows, init="random", n_init=1, random_state=seed).fit(means).cluster_centers_


@partial(jax.jit, static_argnames="dtype")
def _project(kernel: Array, origin: Array, stages: Stages, dtype: str) -> Float[Array, "t s"]:
    inputs = stagewise.centred_inputs(stages, origin)
    return stagewise.sum_stages(stagewise.stage_products(kernel, inputs, dtype)).astype(dtype)


@partial(jax.jit, static_argnames="dtype", donate_argnames="totals")
def _add_to_groups(
    totals: tuple[Array, Array], centres: Array, projected: Array, stages: Stages, dtype: str
) -> tuple[Array, Array]:
    """Adds each patch of an image to the sum and the count of the group with the nearest centre."""
    sums, counts = totals
    _, indices = nearest(projected.astype(jnp.float32), centres, 1, dtype=dtype)
    groups = indices[:, 0]
    return sums.at[groups].add(_patch_inputs(stages)), counts.at[groups].add(1)


def by_appearance(images: ReadImages, rows: int, seed: int, dtype: str) -> Float[np.ndarray, "rows i"]:
    """Groups patches that look alike, so that a part may lie at any angle, and returns their mean inputs.

    This is one step of k-means that starts from a coreset. Distances are measured after a random
    projection, which changes them little and makes them much cheaper.
    """
    origin = stagewise.mean_input(next(iter(images())))
    kernel = jax.random.normal(jax.random.key(seed), (len(origin), _PROJECTED_WIDTH)) / _PROJECTED_WIDTH**0.5
    project = partial(_project, kernel, origin, dtype=dtype)
    coreset = greedy_coreset(enumerate(map(project, images())), rows, seed, dtype)
    centres = jnp.asarray(coreset.points)
    totals = jnp.zeros((rows, len(origin))), jnp.zeros(rows)
    for stages in images():
        totals = jax.block_until_ready(_add_to_groups(totals, centres, project(stages), stages, dtype))
    sums, counts = totals
    # Of several identical centres, only one gets patches. The empty groups repeat groups that have some.
    filled = np.resize(np.flatnonzero(counts), rows)
    return np.asarray(sums[filled] / counts[filled, None])
