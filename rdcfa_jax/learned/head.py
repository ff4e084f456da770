"""Scoring with a trained descriptor, discriminator and memory bank."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int
from ml_collections import ConfigDict

from anomaly_jax.ops.precision import resolve_precision
from anomaly_jax.parallel import devices
from rdcfa_jax.features import Features
from rdcfa_jax.learned import stagewise
from rdcfa_jax.learned.bank import fold_kernel, map_products, row_costs, search_bank
from rdcfa_jax.learned.stagewise import Stages, dense
from rdcfa_jax.learned.state import DenseParams, LearnedClass, LearnedShared, MemoryBank, Params


class _FoldedBank(NamedTuple):
    """All that scoring can compute in advance. φ no longer changes, so it is folded into the rows."""

    origin: Float[Array, " i"]
    kernels: list[Array]
    """φ's kernel for each stage, transposed."""
    offset: Float[Array, " d"]
    """φ(origin) minus the bank's mean φ."""
    q: DenseParams | None
    """Q after φ, if the bank has extra features."""
    extra_mean: Float[Array, " e"]
    rows: list[Array]
    costs: Float[Array, " n"]


@partial(jax.jit, static_argnames=("widths", "extra_features", "dtype"))
def _fold_bank(
    params: Params, bank: MemoryBank, *, widths: tuple[int, ...], extra_features: bool, dtype: str
) -> _FoldedBank:
    phi = params["descriptor"]
    offset = dense(phi, bank.origin) - bank.phi_mean
    kernels = stagewise.split_by_stage(phi["kernel"], widths)
    rows = [fold_kernel(kernel, bank.phi, "float32") for kernel in kernels]
    return _FoldedBank(
        origin=bank.origin,
        kernels=[kernel.T.astype(dtype) for kernel in kernels],
        offset=offset,
        q=stagewise.q_after_phi(params) if extra_features else None,
        extra_mean=bank.extra_mean,
        rows=[part.astype(dtype) for part in (*rows, bank.extra)],
        costs=row_costs(bank, offset),
    )


def _squared_lengths(vectors: Float[Array, "t d"]) -> Float[Array, "t 1"]:
    return (vectors**2).sum(axis=-1, keepdims=True)


@partial(jax.jit, static_argnames="dtype")
def _phi_squared_lengths(bank: _FoldedBank, stages: Stages, dtype: str) -> Float[Array, "t 1"]:
    inputs = stagewise.centred_inputs(stages, bank.origin)
    return map_products(_squared_lengths, inputs, bank.kernels, bank.offset, dtype)


@partial(jax.jit, static_argnames=("k", "dtype"))
def _patch_scores(
    bank: _FoldedBank, stages: Stages, phi_squared_lengths: Array, k: int, dtype: str
) -> Float[Array, "h w"]:
    """The distance to the nearest row, weighted by its softmin among the k nearest, as in CFA."""
    inputs = stagewise.centred_inputs(stages, bank.origin)
    extra = jnp.zeros((len(phi_squared_lengths), 0))
    if bank.q is not None:
        gaussians = stagewise.patch_gaussians(bank.q, inputs, bank.origin, dtype)
        extra = gaussians.extra_features() - bank.extra_mean
    costs, _ = search_bank(inputs, extra, bank.rows, bank.costs, k=k, dtype=dtype)
    distances = jnp.sqrt(jnp.maximum(costs + phi_squared_lengths + _squared_lengths(extra), 0))
    weighted = distances * jax.nn.softmax(-distances, axis=-1)
    return weighted[:, 0].reshape(stages[0].shape[:2])


@cache
def _score_function(k: int, dtype: str) -> Callable[[_FoldedBank, Stages], Array]:
    """The same function object for the same settings, so that JAX compiles its callers only once."""

    def score(bank: _FoldedBank, stages: Stages) -> Array:
        # As two compiled programs, each needs so little scratch memory that malloc can reuse it.
        return _patch_scores(bank, stages, _phi_squared_lengths(bank, stages, dtype), k, dtype)

    return score


@jax.jit
def _nearest_class(encoder: DenseParams, centres: Float[Array, "c m"], features: Features) -> Int[Array, ""]:
    code = dense(encoder, stagewise.mean_input(features.grids))
    return ((code - centres) ** 2).sum(axis=-1).argmin()


@jax.jit
def _class_encoder(
    params: Params, mean_inputs: Float[Array, "c i"]
) -> tuple[DenseParams, Float[Array, "c m"]]:
    """The layer that maps an image's mean input to its mean μ (or φ, without Q), and each class's value."""
    encoder = params["descriptor"]
    if "discriminator" in params:
        q = stagewise.q_after_phi(params)
        latent = len(q["bias"]) // 2
        encoder = {"kernel": q["kernel"][:, :latent], "bias": q["bias"][:latent]}
    return encoder, dense(encoder, mean_inputs)


class LearnedHead:
    """Recognises an image's class and scores its patches, with a model trained by gradient descent.

    Args:
        config: the config that the model was trained with.
        shared: the parameters, and the bank if all classes share one.
        classes: the arrays of each class, by its name.
        widths: the number of channels of each feature grid.
    """

    def __init__(
        self,
        config: ConfigDict,
        shared: LearnedShared,
        classes: dict[str, LearnedClass],
        widths: Sequence[int],
    ) -> None:
        dtype = resolve_precision(config.precision)
        self._per_class = config.bank.per_class
        self._score = _score_function(config.loss.k if config.bank.softmin else 1, dtype)
        mean_inputs = np.stack([own.mean_input for own in classes.values()])
        input_widths = 2 + widths[0], *widths[1:]  # the finest grid also has a patch's two coordinates

        def fold(name: str | None) -> _FoldedBank:
            bank = shared.bank if name is None else classes[name].bank
            extra_features = config.bank.extra_features
            return _fold_bank(
                shared.params, bank, widths=input_widths, extra_features=extra_features, dtype=dtype
            )

        self._encoder = devices.per_device(partial(_class_encoder, shared.params, mean_inputs))
        self._folded_bank = devices.per_device(fold)

    def recogniser(self) -> Partial:
        """A pure function from an image's `Features` to the index of its class."""
        return Partial(_nearest_class, *self._encoder())

    def scorer(self, name: str) -> Partial:
        """A pure function from an image's feature grids to a score for each patch, as the class `name`."""
        return Partial(self._score, self._folded_bank(name if self._per_class else None))
