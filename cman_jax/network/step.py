"""One training step of the network, on all devices."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from anomaly_jax.parallel import devices
from cman_jax.losses import cman_loss
from cman_jax.network.cman import (
    ArrayTree,
    CmanNetwork,
    Variables,
    initial_variables,
    loss_terms,
    swap_levels,
)

Params = dict[str, ArrayTree]
"""The parameters of some of the network's parts, by the name of the part."""
AdamStates = dict[str, optax.OptState]
"""Each part has its own state, because the parts start to learn at different steps."""
Batch = tuple[Float[Array, "n ..."], Int[Array, " n"]]
"""One device's samples, and the index of each in the training set."""
Losses = dict[str, Array]
StepNumber = Int[Array | np.ndarray, ""]


class TrainState(NamedTuple):
    """Everything that a checkpoint holds. The variables are in the order of a saved model."""

    variables: Variables
    optimiser: AdamStates
    step: StepNumber


class Hyperparameters(NamedTuple):
    """The settings of an epoch. They are arguments of the compiled step, so changing them compiles nothing.

    Attributes:
        seed: for the noise.
        noise: the standard deviation of the Gaussian noise that is added to the inputs.
        lambda_ar: the weight of the autoregression loss.
        lambda_mem: the weight of the entropy loss.
        beta1: the decay rate of Adam's first moment.
        learning_rate: the rate at `decay_start`.
        decay_start: the step at which the cosine decay starts.
        decay_steps: the number of steps in which the rate falls to zero.
    """

    seed: int
    noise: float
    lambda_ar: float
    lambda_mem: float
    beta1: float
    learning_rate: float
    decay_start: int
    decay_steps: int


TrainStep = Callable[[TrainState, Hyperparameters, Batch, Array], tuple[TrainState, Losses]]


def trained_parts(network: CmanNetwork) -> tuple[str, ...]:
    """The names of the parts that a training step changes. All other variables stay exactly as they are."""
    learns = {
        "encoder": not network.freeze_encoder,
        "decoder": True,
        "estimator": network.estimator is not None,
        "memory": network.memory is not None,
    }
    return tuple(name for name in learns if learns[name])


def initial_state(network: CmanNetwork, seed: int) -> TrainState:
    """The state before the first step, as NumPy arrays."""
    variables = initial_variables(network, seed)
    adam = optax.scale_by_adam()
    # Adam starts from zeros. JAX would compile a program for the zeros of each shape.
    shapes = {name: jax.eval_shape(adam.init, part["params"]) for name, part in variables.items()}
    optimiser = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    return TrainState(variables, optimiser, step=np.zeros((), np.int32))


def _noise(batch: Batch, step: Array, seed: int) -> Array:
    """A sample's noise depends on its index and not on its device, so any number of devices learn alike."""
    samples, indices = batch
    key = jax.random.fold_in(jax.random.key(seed), step)
    return jax.vmap(lambda i: jax.random.normal(jax.random.fold_in(key, i), samples.shape[1:]))(indices)


def _compute_gradients(
    network: CmanNetwork,
    variables: Variables,
    step: Array,
    settings: Hyperparameters,
    batch: Batch,
    weights: Float[Array, " n"],
) -> tuple[Params, dict[str, ArrayTree], Losses]:
    """For the trained parts, the gradients and the new batch statistics; and the mean of each loss term."""
    x = batch[0].astype(jnp.float32)
    noisy = x + settings.noise * _noise(batch, step, settings.seed)
    weights = weights / devices.psum(weights.sum())
    collections, parts = swap_levels(variables), trained_parts(network)

    def loss_fn(params: Params) -> tuple[Array, tuple[dict[str, ArrayTree], Losses]]:
        current = collections | {"params": collections["params"] | params}
        outputs, updated = network.apply(current, noisy, training=True, mutable="batch_stats")
        terms = loss_terms(x, outputs)
        density, entropy = terms.get("density", 0.0), terms.get("entropy", 0.0)
        loss = cman_loss(terms["reconstruction"], density, entropy, settings.lambda_ar, settings.lambda_mem)
        means = {name: (weights * term).sum() for name, term in terms.items()}
        return (weights * loss).sum(), (updated.get("batch_stats", {}), means)

    params = {name: variables[name]["params"] for name in parts}
    gradients, (batch_stats, losses) = jax.grad(loss_fn, has_aux=True)(params)
    gradients, losses = devices.psum((gradients, losses))
    return gradients, {name: batch_stats[name] for name in parts if name in batch_stats}, losses


def _update_params(
    params: Params, optimiser: AdamStates, gradients: Params, step: StepNumber, settings: Hyperparameters
) -> tuple[Params, StepNumber]:
    """The parameters and the step number after one step of Adam."""
    # optax needs a fixed length for a schedule, so it gets the finished share of a length of 1.
    progress = (step - settings.decay_start) / settings.decay_steps
    rate = optax.cosine_decay_schedule(settings.learning_rate, decay_steps=1)(progress)
    adam = optax.scale_by_adam(b1=settings.beta1)
    directions = {name: adam.update(gradients[name], optimiser[name])[0] for name in params}
    return optax.apply_updates(params, optax.tree.scale(-rate, directions)), step + 1


def _update_optimiser(optimiser: AdamStates, gradients: Params, settings: Hyperparameters) -> AdamStates:
    adam = optax.scale_by_adam(b1=settings.beta1)
    return {name: adam.update(gradients[name], optimiser[name])[1] for name in optimiser}


@cache
def compiled_step(network: CmanNetwork) -> TrainStep:
    """The training step of a network. It is cached, because a benchmark trains many equal networks.

    Args:
        network: it may lack parts that the state has. `trained_parts` names the parts that learn.

    Returns:
        A step for `anomaly_jax.training.loop.Loop`. It overwrites the state that it is given.
    """
    compute_gradients: Callable[..., tuple[Params, dict[str, ArrayTree], Losses]] = partial(
        _compute_gradients, network.clone(axis_name=devices.AXIS_NAME)
    )
    update_params, update_optimiser = _update_params, _update_optimiser
    parts = trained_parts(network)
    on_cpu = jax.default_backend() == "cpu"
    if on_cpu:
        # In one program, XLA would copy the parameters and both of Adam's moments before it overwrites them.
        compute_gradients = devices.pmap(compute_gradients, donate=False)
        update_params, update_optimiser = devices.in_place(update_params), devices.in_place(update_optimiser)

    def train_step(
        state: TrainState, settings: Hyperparameters, batch: Batch, weights: Array
    ) -> tuple[TrainState, Losses]:
        gradients, batch_stats, losses = compute_gradients(
            state.variables, state.step, settings, batch, weights
        )
        params = {name: state.variables[name]["params"] for name in parts}
        optimiser = {name: state.optimiser[name] for name in parts}
        params, step = update_params(params, optimiser, gradients, state.step, settings)
        optimiser = update_optimiser(optimiser, gradients, settings)
        trained = swap_levels({"params": params, "batch_stats": batch_stats})
        return TrainState(state.variables | trained, state.optimiser | optimiser, step), losses

    return train_step if on_cpu else devices.pmap(train_step)
