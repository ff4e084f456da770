"""Scoring with a trained descriptor, discriminator and bank."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float
from ml_collections import ConfigDict

from anomaly_jax.ops.precision import contract, resolve_precision
from anomaly_jax.parallel import devices
from rdcfa_jax.features import Features
from rdcfa_jax.learned import bank, network
from rdcfa_jax.learned.bank import Block
from rdcfa_jax.learned.network import Affine, Params, Stages


@partial(jax.jit, static_argnums=(2, 3, 4))
def _prepare(
    params: Params, block: Block, widths: tuple[int, ...], extra: bool, dtype: str
) -> dict[str, Any]:
    """Everything that depends on the model alone: φ no longer changes, so it is folded into the rows."""
    phi = network.descriptor(params)
    offset = phi(block.origin) - block.phi_mean
    rows = [bank.fold(kernel, block.phi, "float32") for kernel in phi.split(widths)]
    q = network.discriminator(params) if extra else None
    return {
        "origin": block.origin,
        "kernels": [kernel.T.astype(dtype) for kernel in phi.split(widths)],
        "offset": offset,
        "q": q,
        "extra_mean": block.extra_mean,
        "rows": [x.astype(dtype) for x in (*rows, block.extra)],
        "bias": block.norms - 2 * contract("nd,d->n", block.phi, offset),
    }


def _squared_lengths(vectors: Float[Array, "t d"]) -> Float[Array, "t 1"]:
    return (vectors**2).sum(axis=-1, keepdims=True)


@partial(jax.jit, static_argnums=2)
def _phi_lengths(prepared: dict[str, Any], stages: Stages, dtype: str) -> Float[Array, "t 1"]:
    # Compiled apart from the search, each needs little enough scratch memory for malloc to reuse it.
    inputs = network.centred_inputs(stages, prepared["origin"])
    return bank.map_products(_squared_lengths, inputs, prepared["kernels"], prepared["offset"], dtype)


@partial(jax.jit, static_argnums=(3, 4))
def _score(
    prepared: dict[str, Any], stages: Stages, lengths: Array, k: int, dtype: str
) -> Float[Array, "h w"]:
    inputs = network.centred_inputs(stages, prepared["origin"])
    extra = jnp.zeros((len(lengths), 0))
    if prepared["q"] is not None:
        latents = network.latents(prepared["q"], inputs, prepared["origin"], dtype)
        extra = network.extra_features(*latents) - prepared["extra_mean"]
    costs, _ = bank.search(inputs, extra, prepared["rows"], prepared["bias"], k, dtype)
    distances = jnp.sqrt(jnp.maximum(costs + lengths + _squared_lengths(extra), 0))
    return (distances * jax.nn.softmax(-distances, axis=-1))[:, 0].reshape(stages[0].shape[:2])


@cache
def _scoring(k: int, dtype: str) -> Callable[..., Array]:
    return lambda prepared, stages: _score(prepared, stages, _phi_lengths(prepared, stages, dtype), k, dtype)


@jax.jit
def _nearest_class(code: Affine, centres: Float[Array, "c m"], features: Features) -> Array:
    return ((code(network.mean_input(features.grids)) - centres) ** 2).sum(axis=-1).argmin()


@jax.jit
def _class_codes(params: Params, mean_inputs: Float[Array, "c i"]) -> tuple[Affine, Float[Array, "c m"]]:
    """An image's code is the mean of its patches' latent means or, without Q, of their φ."""
    code = network.descriptor(params)
    if "discriminator" in params:
        code = Affine(*(jnp.split(x, 2, axis=-1)[0] for x in network.discriminator(params)))
    return code, code(mean_inputs)


class LearnedHead:
    """Takes `shared`, the parameters and a pooled bank if there is one, and each class's own arrays.

    Args:
        widths: the channels of each grid of features.
    """

    def __init__(
        self,
        config: ConfigDict,
        shared: dict[str, Any],
        classes: dict[str, dict[str, Any]],
        widths: list[int],
    ) -> None:
        self._options, dtype = config.bank, resolve_precision(config.precision)
        self._score = _scoring(config.loss.k if config.bank.softmin else 1, dtype)
        mean_inputs = np.stack([arrays["mean_input"] for arrays in classes.values()])

        def prepare(name: str | None) -> dict[str, Any]:
            block = Block(**(shared if name is None else classes[name])["block"])
            inputs = 2 + widths[0], *widths[1:]
            return _prepare(shared["params"], block, inputs, config.bank.extra_features, dtype)

        self._codes = devices.per_device(partial(_class_codes, shared["params"], mean_inputs))
        self._prepared = devices.per_device(prepare)

    def recogniser(self) -> Partial:
        return Partial(_nearest_class, *self._codes())

    def scorer(self, name: str) -> Partial:
        return Partial(self._score, self._prepared(name if self._options.per_class else None))
