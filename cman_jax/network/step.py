"""One step of training, for some of the network's parts."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from anomaly_jax.parallel import devices
from cman_jax.losses import cman_loss, reconstruction_loss
from cman_jax.network.cman import Network, Variables

_BETA2, _EPSILON = 0.999, 1e-8


class Stage(NamedTuple):
    """A network, and the parts of it that learn. The others stay bit for bit as they are."""

    network: Network
    trained: tuple[str, ...]


class State(NamedTuple):
    variables: Variables
    optimiser: dict[str, Any]
    """Adam's state for each part."""
    step: Int[Array | np.ndarray, ""]


class Hyperparameters(NamedTuple):
    """What stays fixed for an epoch. It is traced, so other values need no new compilation."""

    seed: int
    noise: float
    lambda_ar: float
    lambda_mem: float
    beta1: float
    learning_rate: float
    start: int
    """The step at which the rate is highest."""
    length: int
    """The steps over which it falls to zero, along a cosine."""


def initial_state(network: Network, seed: int) -> State:
    variables = network.init(seed)
    shapes = {
        name: jax.eval_shape(optax.scale_by_adam().init, part["params"]) for name, part in variables.items()
    }
    return State(
        variables, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes), np.zeros((), np.int32)
    )


def _measure(
    stage: Stage,
    variables: Variables,
    step: Array,
    hyperparameters: Hyperparameters,
    batch: tuple[Array, Array],
    weights: Float[Array, " n"],
) -> tuple[dict[str, Any], Variables, dict[str, Array]]:
    """The gradients of a batch, the new batch statistics, and the loss terms.

    `batch` is one device's share of the samples, and each one's number, which decides its noise.
    """
    x, numbers = batch[0].astype(jnp.float32), batch[1]
    key = jax.random.fold_in(jax.random.key(hyperparameters.seed), step)
    noise = jax.vmap(lambda number: jax.random.normal(jax.random.fold_in(key, number), x.shape[1:]))(numbers)
    shares = weights / devices.psum(weights.sum())

    def objective(params: dict[str, Any]) -> tuple[Array, tuple[dict[str, Array], Variables]]:
        learning = {name: variables[name] | {"params": params[name]} for name in params}
        out, changed = stage.network.apply(
            variables | learning, x + hyperparameters.noise * noise, stage.trained
        )
        error = reconstruction_loss(x, out.x_hat)
        terms = {"reconstruction": error}
        terms |= {"density": out.density} if stage.network.estimator else {}
        terms |= {"entropy": out.entropy} if stage.network.memory else {}
        loss = cman_loss(
            error, out.density, out.entropy, hyperparameters.lambda_ar, hyperparameters.lambda_mem
        )
        return (shares * loss).sum(), ({name: (shares * term).sum() for name, term in terms.items()}, changed)

    params = {name: variables[name]["params"] for name in stage.trained}
    gradients, (terms, changed) = jax.grad(objective, has_aux=True)(params)
    gradients, terms = devices.psum((gradients, terms))
    statistics = {name: {kind: x for kind, x in changed[name].items() if kind != "params"} for name in params}
    return gradients, statistics, terms


def _accumulate(
    moments: dict[str, Any], gradients: dict[str, Any], hyperparameters: Hyperparameters
) -> dict[str, Any]:
    adam = optax.scale_by_adam(hyperparameters.beta1, _BETA2)
    return {name: adam.update(gradients[name], moments[name])[1] for name in moments}


def _descend(
    params: dict[str, Any], moments: dict[str, Any], step: Array, hyperparameters: Hyperparameters
) -> tuple[Any, Array]:
    """Adam's update, from its moments."""
    rate = (
        hyperparameters.learning_rate
        * (1 + jnp.cos(jnp.pi * (step - hyperparameters.start) / hyperparameters.length))
        / 2
    )
    updated = {
        name: jax.tree.map(
            lambda value, mean, square: value - rate * mean / (jnp.sqrt(square) + _EPSILON),
            params[name],
            optax.tree.bias_correction(means, hyperparameters.beta1, count),
            optax.tree.bias_correction(squares, _BETA2, count),
        )
        for name, (count, means, squares) in moments.items()
    }
    return updated, step + 1


@cache
def compiled_step(stage: Stage) -> Callable[..., tuple[State, dict[str, Array]]]:
    """The parallel step. A benchmark trains many models of one shape, and they share it.

    On a CPU it is three programs. In one, XLA would copy the parameters and both moments before it
    overwrote them.
    """
    on_cpu = jax.default_backend() == "cpu"
    parts: list[Callable[..., Any]] = [partial(_measure, stage), _accumulate, _descend]
    if on_cpu:
        parts = [devices.pmap(parts[0], donate=False), *map(devices.in_place, parts[1:])]
    measure, accumulate, descend = parts

    def step(
        state: State, hyperparameters: Hyperparameters, batch: Any, weights: Any
    ) -> tuple[State, dict[str, Array]]:
        gradients, statistics, terms = measure(state.variables, state.step, hyperparameters, batch, weights)
        moments = accumulate(
            {name: state.optimiser[name] for name in stage.trained}, gradients, hyperparameters
        )
        params = {name: state.variables[name]["params"] for name in stage.trained}
        params, count = descend(params, moments, state.step, hyperparameters)
        trained = {name: {"params": params[name], **statistics[name]} for name in stage.trained}
        return State(state.variables | trained, state.optimiser | moments, count), terms

    return step if on_cpu else devices.pmap(step)
