"""One step of training, for some of the network's parts."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from anomaly_jax import devices
from cman_jax.losses import cman_loss, reconstruction_loss
from cman_jax.network.whole import Network, Variables


class Stage(NamedTuple):
    """A network, and the parts of it that learn. The others stay bit for bit as they are."""

    network: Network
    trained: tuple[str, ...]


class State(NamedTuple):
    variables: Variables
    optimiser: dict[str, Any]
    """Adam's state for each part."""
    step: Int[Array | np.ndarray, ""]


class Course(NamedTuple):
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


def train_step(
    stage: Stage, state: State, course: Course, batch: tuple[Array, Array], weights: Float[Array, " n"]
) -> tuple[State, dict[str, Array]]:
    """For one device's share of a batch: the samples, and each one's number, which decides its noise."""
    x, numbers = batch[0].astype(jnp.float32), batch[1]
    key = jax.random.fold_in(jax.random.key(course.seed), state.step)
    noise = jax.vmap(lambda number: jax.random.normal(jax.random.fold_in(key, number), x.shape[1:]))(numbers)
    noisy = x + course.noise * noise
    shares = weights / devices.total(weights.sum())

    def objective(params: dict[str, Any]) -> tuple[Array, tuple[dict[str, Array], Variables]]:
        learning = {name: {**state.variables[name], "params": params[name]} for name in params}
        outputs, variables = stage.network.apply(state.variables | learning, noisy, stage.trained)
        terms = {"reconstruction": reconstruction_loss(x, outputs.x_hat)}
        terms |= {"density": outputs.density} if stage.network.estimator else {}
        terms |= {"entropy": outputs.entropy} if stage.network.memory else {}
        loss = cman_loss(
            terms["reconstruction"], outputs.density, outputs.entropy, course.lambda_ar, course.lambda_mem
        )
        return (shares * loss).sum(), (
            {name: (shares * term).sum() for name, term in terms.items()},
            variables,
        )

    params = {name: state.variables[name]["params"] for name in stage.trained}
    gradients, (terms, variables) = jax.grad(objective, has_aux=True)(params)
    gradients, terms = devices.total((gradients, terms))
    rate = course.learning_rate * (1 + jnp.cos(jnp.pi * (state.step - course.start) / course.length)) / 2
    optimiser = dict(state.optimiser)
    for name in stage.trained:
        updates, optimiser[name] = optax.scale_by_adam(course.beta1).update(gradients[name], optimiser[name])
        variables[name]["params"] = optax.tree.add_scale(params[name], -rate, updates)
    return State(variables, optimiser, state.step + 1), terms


@cache
def compiled_step(stage: Stage) -> Callable[..., Any]:
    """The parallel step. A benchmark trains many models of one shape, and they share it."""
    return devices.parallel(partial(train_step, stage))
