"""Building the memory bank of [φ, μ, Σ], and searching it."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from anomaly_jax.ops.precision import contract
from anomaly_jax.ops.resample import upsampled_rows
from anomaly_jax.search import Neighbours, Result, default_chunk, in_chunks, smallest
from rdcfa_jax.learned.stagewise import dense
from rdcfa_jax.learned.state import MemoryBank, Params
from rdcfa_jax.network import Gaussian


@partial(jax.jit, static_argnames="extra_features")
def build_bank(params: Params, group_means: Float[Array, "n i"], *, extra_features: bool) -> MemoryBank:
    """Builds a memory bank with one row for each group of training patches.

    Args:
        params: the current parameters.
        group_means: the mean input of φ in each group.
        extra_features: whether a row is [φ, μ, Σ] rather than φ.

    Returns:
        A bank whose rows hold each group's mean φ, mean μ and geometric mean Σ.
    """
    phi = dense(params["descriptor"], group_means)
    extra = jnp.zeros((len(phi), 0))
    if extra_features:
        extra = Gaussian(*jnp.split(dense(params["discriminator"], phi), 2, axis=-1)).extra_features()
    phi_mean, extra_mean = phi.mean(axis=0), extra.mean(axis=0)
    phi, extra = phi - phi_mean, extra - extra_mean
    return MemoryBank(
        origin=group_means.mean(axis=0),
        phi_mean=phi_mean,
        extra_mean=extra_mean,
        phi=phi,
        extra=extra,
        norms=(phi**2).sum(axis=1) + (extra**2).sum(axis=1),
    )


def fold_kernel(kernel: Float[Array, "i d"], rows: Float[Array, "n d"], dtype: str) -> Float[Array, "n i"]:
    """Multiplies the bank's rows c by φ's kernel W, so that no patch p has to be: (pW)·c = p·(Wc)."""
    return contract("nd,id->ni", rows, kernel, dtype)


def row_costs(bank: MemoryBank, offset: Float[Array, " d"]) -> Float[Array, " n"]:
    """The part of |z + offset - c|² that depends on the row c alone: |c|² - 2 offset·c."""
    return bank.norms - 2 * contract("nd,d->n", bank.phi, offset)


def map_products(
    function: Callable[[Float[Array, "q n"]], Result],
    grids: Sequence[Array],
    rows: Sequence[Array],
    bias: Float[Array, " n"],
    dtype: str,
) -> Result:
    """Applies `function` to `z·c + bias`, for every patch z and every row c.

    Each grid is multiplied at its own size, and only the products are upsampled. That is done for
    a few rows of patches at a time, which bounds the memory.

    Args:
        function: maps the products of some patches to a result for each of them.
        grids: the parts of z, the finest first.
        rows: for each grid, the part of the rows that it is multiplied by.
        bias: a value for each row.
        dtype: the precision of the products.

    Returns:
        The results of `function` for all patches of the finest grid.
    """

    def product(grid: Array, part: Array) -> Array:
        products = contract("qd,nd->qn", grid.reshape(-1, grid.shape[-1]), part, dtype)
        return products.reshape(*grid.shape[:2], -1)

    height, width, _ = grids[0].shape
    fine_grids, fine_parts, coarse_products = [], [], []
    for grid, part in zip(grids, rows, strict=True):
        if grid.shape[:2] == (height, width):
            fine_grids.append(grid)
            fine_parts.append(part)
        else:
            coarse_products.append(product(grid, part))
    fine_grid = jnp.concatenate(fine_grids, axis=-1).astype(dtype)
    fine_part = jnp.concatenate(fine_parts, axis=-1).astype(dtype)

    def apply_to_band(band: tuple[Array, Array]) -> Result:
        patches, row_numbers = band
        products = product(patches, fine_part) + bias
        if coarse_products:
            products += upsampled_rows(coarse_products, row_numbers, height, width)
        results = function(products.reshape(-1, len(bias)))
        return jax.tree.map(lambda x: x.reshape(-1, width, *x.shape[1:]), results)

    band_height = max(1, default_chunk(len(bias)) // width)
    results = in_chunks(apply_to_band, (fine_grid, jnp.arange(height)), band_height)
    return jax.tree.map(lambda x: x.reshape(height * width, *x.shape[2:]), results)


def search_bank(
    grids: Sequence[Array],
    extra: Float[Array, "t e"],
    rows: Sequence[Array],
    costs: Float[Array, " n"],
    *,
    k: int,
    dtype: str,
) -> Neighbours:
    """Finds the k rows c with the lowest `costs - 2 z·c`, for each patch z.

    Args:
        grids: the parts of z that come from φ, the finest first.
        extra: the part of z that comes from Q.
        rows: the part of the rows for each grid, and then the part for `extra`.
        costs: the result of `row_costs`.
        k: the number of rows to find.
        dtype: the precision of the products.

    Returns:
        The squared distances minus the squared length of the patch, ascending, and the rows' indices.
    """
    queries = [*grids, extra.reshape(*grids[0].shape[:2], extra.shape[-1])]
    halves, indices = map_products(lambda x: smallest(-x, k), queries, rows, -costs / 2, dtype)
    return 2 * halves, indices
