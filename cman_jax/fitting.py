"""Trains the network on good samples, in the stages that the config's schedule sets."""

import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from clu import parameter_overview
from ml_collections import ConfigDict

from anomaly_jax.errors import TrainingFailed
from anomaly_jax.parallel import hosts
from anomaly_jax.training.loop import Epoch, Loop
from cman_jax.building import build
from cman_jax.network.cman import CmanNetwork, Variables
from cman_jax.network.step import Hyperparameters, TrainState, compiled_step, initial_state
from cman_jax.scoring import Samples, Scorer, distinct_rows, some_of

log = logging.getLogger(__name__)

_COLLAPSE_CHECK_SAMPLES = 256
_COLLAPSED_STD = 1e-5
"""A standard deviation of the codes that is far smaller than a bin, and close to their rounding error."""
_KMEANS_SAMPLES_PER_SLOT = 20


class TrainingStage(NamedTuple):
    """A network to train, and the epochs (counted from 0) over which its learning rate falls to zero."""

    network: CmanNetwork
    decay_epochs: range


def schedule(config: ConfigDict, network: CmanNetwork) -> list[TrainingStage]:
    """Decides what each epoch trains.

    Args:
        config: gives `schedule` and `num_epochs`.
        network: the whole network.

    Returns:
        One stage for each epoch.
    """
    epochs = range(config.num_epochs)
    if config.schedule == "one_step" or network.memory is None:
        return [TrainingStage(network, epochs)] * len(epochs)
    first = network.clone(memory=None)
    # With a frozen encoder the estimator's loss is constant, so the estimator is left out.
    second = (
        network if config.schedule == "algorithm_1" else network.clone(freeze_encoder=True, estimator=None)
    )
    if config.schedule == "alternating":
        # The last epoch always trains the memory.
        return [TrainingStage(first if remaining % 2 else second, epochs) for remaining in reversed(epochs)]
    half = math.ceil(len(epochs) / 2)
    early, late = epochs[:half], epochs[half:]
    return [TrainingStage(first, early)] * len(early) + [TrainingStage(second, late)] * len(late)


def _with_kmeans_slots(state: TrainState, network: CmanNetwork, samples: Samples, seed: int) -> TrainState:
    """Replaces the memory's slots with the cluster centres of the samples' codes."""
    from sklearn.cluster import KMeans  # slow to import

    assert network.memory is not None
    slot_count, code_size = network.memory.slots, network.autoencoder.code_size
    chosen = some_of(samples, _KMEANS_SAMPLES_PER_SLOT * slot_count, seed)
    codes = distinct_rows(Scorer(network, state.variables)(chosen).z.reshape(-1, code_size))
    kmeans = KMeans(min(slot_count, len(codes)), max_iter=10, random_state=seed, init="random", n_init=1)
    # The rounding in its threads differs from run to run, but all hosts must continue from the same state.
    centres = hosts.broadcast_from_first(lambda: kmeans.fit(codes).cluster_centers_)
    slots = np.resize(centres, (slot_count, code_size)).astype(np.float32)
    return state._replace(variables=state.variables | {"memory": {"params": {"slots": slots}}})


def _check_not_collapsed(network: CmanNetwork, variables: Variables, samples: np.ndarray) -> None:
    scored = Scorer(network, variables)(samples)
    for part, codes in (("code", scored.z), ("memory", scored.recalled)):
        if codes.std(axis=0).max() < _COLLAPSED_STD:
            raise TrainingFailed(
                f"the {part} has collapsed: it gives the same result for every good input; "
                "train on more varied data, or lower the learning rate"
            )


def fit_network(config: ConfigDict, samples: Samples, checkpoints: Path | None) -> Variables:
    """Trains the network that a config describes.

    Args:
        config: a CMAN config.
        samples: good clips, images or vectors.
        checkpoints: the folder for checkpoints, or None. Training resumes from the last one in it.

    Returns:
        The variables after the last epoch, in the order of a saved model.

    Raises:
        TrainingFailed: if the loss is not finite, or if all samples end with the same code.
    """
    count, network = samples.shape[0], build(config, samples.shape[1:])
    batch_size = min(config.batch_size, count)
    loop = Loop(lambda indices: (samples[indices], indices), count, batch_size, seed=config.seed)
    stages, state = schedule(config, network), initial_state(network, config.seed)
    log.debug("%s", parameter_overview.get_parameter_overview(state.variables, include_stats=False))
    memory_epochs = [number for number, stage in enumerate(stages, start=1) if stage.network.memory]

    def plan(number: int, current_state: Callable[[], TrainState]) -> Epoch:
        stage = stages[number - 1]
        settings = Hyperparameters(
            seed=config.seed,
            noise=config.noise,
            lambda_ar=config.loss.lambda_ar,
            lambda_mem=config.loss.lambda_mem,
            beta1=config.beta1,
            learning_rate=config.learning_rate,
            decay_start=loop.steps_per_epoch * stage.decay_epochs.start,
            decay_steps=loop.steps_per_epoch * len(stage.decay_epochs),
        )
        new_state = None
        if memory_epochs and number == memory_epochs[0] and config.memory.start == "kmeans":
            new_state = _with_kmeans_slots(current_state(), network, samples, config.seed)
        return Epoch(compiled_step(stage.network), settings, new_state)

    state = loop.run(state, plan, config.num_epochs, checkpoints, interval=config.checkpoint_seconds)
    _check_not_collapsed(network, state.variables, some_of(samples, _COLLAPSE_CHECK_SAMPLES, config.seed))
    return state.variables
