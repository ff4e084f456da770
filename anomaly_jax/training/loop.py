"""The device-parallel training loop, with exact resume."""

import logging
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from clu import metrics

from anomaly_jax.errors import TrainingFailed
from anomaly_jax.parallel import devices
from anomaly_jax.parallel.prefetch import prefetch
from anomaly_jax.system.progress import progress
from anomaly_jax.training import tensorboard
from anomaly_jax.training.checkpoints import Checkpoints

State = TypeVar("State")
Step = Callable[[State, Any, Any, Any], tuple[State, dict[str, jax.Array]]]
"""`(state, context, batch, weights) -> (state, loss terms)`, from `devices.pmap`. Padding weighs 0."""

log = logging.getLogger(__name__)


class Epoch(NamedTuple):
    """How to run one epoch."""

    step: Step
    context: Any
    """What stays constant during it."""
    state: Any = None
    """A state to go on from, in place of the current one."""


Plan = Callable[[int, Callable[[], Any]], Epoch]
"""From an epoch's number, and a function that fetches the current state."""


def _check_finite(tree: Any, number: int) -> None:
    if not all(np.isfinite(x).all() for x in jax.tree.leaves(tree)):
        raise TrainingFailed(f"the loss turned NaN or infinite in epoch {number}; lower the learning rate")


class Loop:
    """Runs a pure train step over shuffled examples.

    Args:
        read: the batch of the examples with the given indices.
        count: the number of examples.
        batch_size: over all devices and hosts together, so that their number does not change the result.
        seed: with the epoch's number, it decides the order of the examples.
    """

    def __init__(self, read: Callable[[np.ndarray], Any], count: int, batch_size: int, seed: int) -> None:
        self._read = read
        self._count = count
        self._batch_size = batch_size
        self._seed = seed
        self.steps_per_epoch = -(-count // batch_size)

    def _load(self, order: np.ndarray, start: int) -> tuple[Any, np.ndarray]:
        # A short batch is filled with other examples, so that its statistics are as good as any's.
        positions = start + devices.own_positions(self._batch_size)
        weights = positions < min(start + self._batch_size, self._count)
        return devices.shard((self._read(order.take(positions, mode="wrap")), weights.astype(np.float32)))

    def epoch(self, step: Step, state: State, context: Any, number: int) -> tuple[State, dict[str, float]]:
        """One pass over the examples, with a replicated state. Also returns the mean of each loss term."""
        order = np.random.default_rng([self._seed, number]).permutation(self._count)
        batches = prefetch(partial(self._load, order), range(0, self._count, self._batch_size))
        context = devices.replicate(context)
        history: list[dict[str, jax.Array]] = []
        for batch, weights in progress(batches, f"epoch {number}", self.steps_per_epoch, "step"):
            state, terms = step(state, context, batch, weights)
            # Staying one step ahead of the device keeps it busy without queueing batches in memory.
            history[-1:] = devices.unreplicate(history[-1:])
            history.append(terms)
        history[-1:] = devices.unreplicate(history[-1:])
        columns = {name: np.stack([terms[name] for terms in history]) for name in history[0]}
        return state, {
            name: float(metrics.Average.from_model_output(x).compute()) for name, x in columns.items()
        }

    def run(self, state: State, plan: Plan, epochs: int, folder: Path | None, interval: float = 0) -> State:
        """Trains up to `epochs`, from the last checkpoint in `folder` if there is one.

        An epoch is logged and checkpointed if `interval` seconds have passed since the last that was.
        """
        checkpoints = Checkpoints(folder, keep=2)
        state = jax.device_get(state)
        if done := checkpoints.latest():
            log.info("Resuming after epoch %d", done)
            state = checkpoints.restore(done, state)
        running, saved = devices.replicate(state), time.monotonic()
        with tensorboard.writer(folder and folder.parent, done + 1) as record:
            for number in range(done + 1, epochs + 1):
                step, context, changed = plan(number, partial(devices.unreplicate, running))
                running = running if changed is None else devices.replicate(changed)
                running, means = self.epoch(step, running, context, number)
                _check_finite(means, number)
                record(number, means)
                due = time.monotonic() - saved >= interval
                if due or number == epochs:
                    log.info(
                        "Epoch %d/%d: %s", number, epochs, ", ".join(f"{k} {v:.4g}" for k, v in means.items())
                    )
                    state = devices.unreplicate(running)
                    _check_finite(state, number)
                if due:
                    checkpoints.save(number, state)
                    saved = time.monotonic()
        return state
