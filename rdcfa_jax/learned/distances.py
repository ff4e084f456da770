"""The squared distances from an image's patches to their nearest rows of the bank, with a fast gradient."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from anomaly_jax.search import Neighbours
from rdcfa_jax.learned import stagewise
from rdcfa_jax.learned.bank import fold_kernel, row_costs, search_bank
from rdcfa_jax.learned.state import DenseParams, MemoryBank

_PhiAndExtra = tuple[Float[Array, "n d"], Float[Array, "n e"]]


class Patches(NamedTuple):
    """The patches of one image, centred like the rows of the bank, with the steps that led to their φ."""

    inputs: Sequence[Array]
    """The centred input of φ for each stage."""
    products: Sequence[Array]
    """What each stage adds to φ."""
    offset: Float[Array, " d"]
    """What is added to the sum of `products`."""
    phi: Float[Array, "t d"]
    extra: Float[Array, "t e"]
    """[μ, Σ], or no columns."""


def _search(kernel: Array, patches: Patches, bank: MemoryBank, k: int, dtype: str) -> Neighbours:
    """Searches with each stage's input or with its product, whichever needs fewer multiplications."""
    queries, rows = [], []
    kernels = stagewise.split_by_stage(kernel, stagewise.channels(patches.inputs))
    for grid, product, stage_kernel in zip(patches.inputs, patches.products, kernels, strict=True):
        count = grid.shape[0] * grid.shape[1]
        channels, features = stage_kernel.shape
        # φ changes at every step, so the cost of folding it into the rows is paid for every image.
        if channels * (features + count) < count * features:
            queries.append(grid)
            rows.append(fold_kernel(stage_kernel, bank.phi, dtype))
        else:
            queries.append(product)
            rows.append(bank.phi)
    costs = row_costs(bank, patches.offset)
    return search_bank(queries, patches.extra, [*rows, bank.extra], costs, k=k, dtype=dtype)


@jax.custom_vjp
def _distances(query: _PhiAndExtra, rows: _PhiAndExtra, found: Neighbours) -> Float[Array, "t k"]:
    """Completes the costs that the search found. Only the gradient needs `rows`."""
    costs, _ = found
    return jnp.maximum(costs + sum((part**2).sum(axis=-1, keepdims=True) for part in query), 0)


_Residuals = tuple[_PhiAndExtra, _PhiAndExtra, Array]


def _distances_forward(
    query: _PhiAndExtra, rows: _PhiAndExtra, found: Neighbours
) -> tuple[Array, _Residuals]:
    _, indices = found
    return _distances(query, rows, found), (query, rows, indices)


def _distances_backward(
    residuals: _Residuals, cotangent: Float[Array, "t k"]
) -> tuple[_PhiAndExtra, None, None]:
    """The gradient of |z - c|² is 2 (z - c). One neighbour at a time, no array of (t, k, d) is needed."""
    query, rows, indices = residuals

    def gradient(z: Array, centres: Array) -> Array:
        terms = [cotangent[:, i, None] * (z - centres[indices[:, i]]) for i in range(indices.shape[1])]
        return 2 * sum(terms[1:], terms[0])

    return (gradient(query[0], rows[0]), gradient(query[1], rows[1])), None, None


_distances.defvjp(_distances_forward, _distances_backward)


def nearest_distances(
    descriptor: DenseParams, patches: Patches, bank: MemoryBank, *, k: int, dtype: str
) -> Float[Array, "t k"]:
    """The input of eqs. 1 and 2.

    Args:
        descriptor: the parameters of φ that `patches` were computed with.
        patches: the patches of one image.
        bank: the bank of the image's class.
        k: the number of neighbours.
        dtype: the precision of the search.

    Returns:
        The squared distances to the k nearest rows, ascending. Their gradient flows to `patches.phi`
        and `patches.extra` only.
    """
    kernel, constant_patches = jax.lax.stop_gradient((descriptor["kernel"], patches))
    found = _search(kernel, constant_patches, bank, k, dtype)
    return _distances((patches.phi, patches.extra), (bank.phi, bank.extra), found)
