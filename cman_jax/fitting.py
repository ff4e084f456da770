"""Trains the network on good samples, in the steps of a schedule."""

import logging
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
from cman_jax.network.cman import Network, Variables
from cman_jax.network.step import Hyperparameters, Stage, State, compiled_step, initial_state
from cman_jax.scoring import Samples, Scorer, distinct_rows, some_of

log = logging.getLogger(__name__)

_PROBE = 256
_COLLAPSED = 1e-5
"""A deviation of the codes that is far below a bin, and near their rounding."""


class Phase(NamedTuple):
    """What an epoch trains, and the epochs over which its learning rate falls."""

    stage: Stage
    first: int
    last: int


def schedule(config: ConfigDict, network: Network) -> list[Phase]:
    """The phase of each epoch."""
    epochs, half = config.num_epochs, -(-config.num_epochs // 2)

    def stage(used: Network) -> Stage:
        return Stage(used, tuple(used.parts))

    if config.schedule == "one_step" or not network.memory:
        return [Phase(stage(network), 0, epochs)] * epochs
    first = stage(network._replace(memory=None))
    # With the encoder frozen, the estimator's loss is a constant.
    frozen = Stage(network._replace(estimator=None), ("decoder", "memory"))
    second = stage(network) if config.schedule == "algorithm_1" else frozen
    if config.schedule == "alternating":
        return [Phase((second, first)[(epochs - 1 - epoch) % 2], 0, epochs) for epoch in range(epochs)]
    return [Phase(first, 0, half)] * half + [Phase(second, half, epochs)] * (epochs - half)


def _slots_from_codes(config: ConfigDict, network: Network, samples: Samples, state: State) -> State:
    from sklearn.cluster import KMeans  # slow to import

    slots = state.variables["memory"]["params"]["slots"].copy()
    codes = Scorer(network, state.variables)(some_of(samples, 20 * len(slots), config.seed)).z
    codes = distinct_rows(codes.reshape(-1, slots.shape[1]))
    means = KMeans(
        min(len(slots), len(codes)), max_iter=10, random_state=config.seed, init="random", n_init=1
    )
    # Its threads round differently from run to run, and every host must go on from the same state.
    centres = hosts.broadcast_from_first(lambda: means.fit(codes).cluster_centers_)
    slots = np.resize(centres, slots.shape).astype(np.float32)
    return state._replace(variables=state.variables | {"memory": {"params": {"slots": slots}}})


def _check_spread(network: Network, variables: Variables, samples: np.ndarray) -> None:
    scored = Scorer(network, variables)(samples)
    for part, codes in (("code", scored.z), ("memory", scored.recalled)):
        if codes.std(axis=0).max() < _COLLAPSED:
            raise TrainingFailed(
                f"the {part} has collapsed, and is the same for every good input; "
                "train on more varied data, or lower the learning rate"
            )
    if network.memory:
        log.info(
            "%d of %d slots are the best for one of %d good samples",
            len(np.unique(scored.slot)),
            network.memory.slots,
            len(samples),
        )


def fit_network(config: ConfigDict, samples: Samples, checkpoints: Path | None) -> Variables:
    """The variables after the last epoch."""
    count, network = samples.shape[0], build(config, samples.shape[1:])
    loop = Loop(
        lambda indices: (samples[indices], indices), count, min(config.batch_size, count), config.seed
    )
    phases, state = schedule(config, network), initial_state(network, config.seed)
    log.debug("%s", parameter_overview.get_parameter_overview(state.variables, include_stats=False))
    joins = next((number for number, phase in enumerate(phases, 1) if phase.stage.network.memory), 0)

    def plan(number: int, fetch: Callable[[], State]) -> Epoch:
        stage, first, last = phases[number - 1]
        hyperparameters = Hyperparameters(
            **{key: config[key] for key in ("seed", "noise", "beta1", "learning_rate")},
            **config.loss,
            start=loop.steps_per_epoch * first,
            length=loop.steps_per_epoch * (last - first),
        )
        starts = number == joins and config.memory.start == "kmeans"
        return Epoch(
            compiled_step(stage),
            hyperparameters,
            _slots_from_codes(config, network, samples, fetch()) if starts else None,
        )

    variables = loop.run(state, plan, config.num_epochs, checkpoints, config.checkpoint_seconds).variables
    _check_spread(network, variables, some_of(samples, _PROBE, config.seed))
    return variables
