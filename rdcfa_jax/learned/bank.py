"""The memory bank of [φ, μ, Σ], and the search in it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from anomaly_jax.ops.precision import contract
from anomaly_jax.ops.resample import upsampled_rows
from anomaly_jax.search import Found, Result, default_chunk, in_chunks, smallest
from rdcfa_jax.learned import network
from rdcfa_jax.learned.network import Affine, Params, Stages


class Block(NamedTuple):
    """The rows of one class, or of all if the bank is pooled, stored less their mean.

    Without extra features, the arrays of [μ, Σ] have no columns.
    """

    origin: Float[Array, " i"]
    """The mean input of φ over the rows."""
    phi_mean: Float[Array, " d"]
    extra_mean: Float[Array, " e"]
    phi: Float[Array, "n d"]
    extra: Float[Array, "n e"]
    norms: Float[Array, " n"]
    """The squared length of each stored row."""


@partial(jax.jit, static_argnums=2)
def build_block(params: Params, means: Float[Array, "n i"], extra_features: bool) -> Block:
    """[φ, μ, Σ], or φ alone, of the mean input of each group of patches.

    That is the group's mean φ, mean μ and geometric mean Σ.
    """
    phi, extra = network.descriptor(params)(means), jnp.zeros((len(means), 0))
    if extra_features:
        extra = network.extra_features(*jnp.split(Affine(**params["discriminator"])(phi), 2, axis=-1))
    phi_mean, extra_mean = phi.mean(axis=0), extra.mean(axis=0)
    phi, extra = phi - phi_mean, extra - extra_mean
    return Block(
        means.mean(axis=0), phi_mean, extra_mean, phi, extra, (phi**2).sum(axis=1) + (extra**2).sum(axis=1)
    )


def fold(kernel: Float[Array, "i d"], rows: Float[Array, "n d"], dtype: str) -> Float[Array, "n i"]:
    """Moves φ's kernel from the query to the rows, as (pW)·c = p·(Wc)."""
    return contract("nd,id->ni", rows, kernel, dtype)


def map_products(
    function: Callable[[Float[Array, "q n"]], Result],
    grids: Stages,
    rows: Sequence[Array],
    bias: Array,
    dtype: str,
) -> Result:
    """Applies `function` to `z·c + bias`, for every patch z of a sum of upsampled grids and every row c.

    Each grid meets its part of `rows` at its own size, and only the products are upsampled. They
    exist at full size for one band of patches at a time.
    """

    def product(grid: Array, part: Array) -> Array:
        return contract("qd,nd->qn", grid.reshape(-1, grid.shape[-1]), part, dtype).reshape(
            *grid.shape[:2], -1
        )

    height, width, _ = grids[0].shape
    pairs = list(zip(grids, rows, strict=True))
    fine = [pair for pair in pairs if pair[0].shape[:2] == (height, width)]
    fine_grid, fine_rows = (jnp.concatenate(xs, axis=-1).astype(dtype) for xs in zip(*fine, strict=True))
    coarse = [product(*pair) for pair in pairs if pair[0].shape[:2] != (height, width)]

    def band(some: tuple[Array, Array]) -> Result:
        products = product(some[0], fine_rows) + bias
        if coarse:
            products += upsampled_rows(coarse, some[1], height, width)
        results = function(products.reshape(-1, len(bias)))
        return jax.tree.map(lambda x: x.reshape(-1, width, *x.shape[1:]), results)

    results = in_chunks(band, (fine_grid, jnp.arange(height)), max(1, default_chunk(len(bias)) // width))
    return jax.tree.map(lambda x: x.reshape(height * width, *x.shape[2:]), results)


def search(
    grids: Stages, extra: Float[Array, "t e"], rows: Sequence[Array], bias: Array, k: int, dtype: str
) -> Found:
    """The k rows c with the lowest `bias - 2 z·c`, for each patch z. The last of `rows` meets `extra`."""
    queries = [*grids, extra.reshape(*grids[0].shape[:2], extra.shape[-1])]
    halves, indices = map_products(lambda x: smallest(-x, k), queries, rows, -bias / 2, dtype)
    return 2 * halves, indices
