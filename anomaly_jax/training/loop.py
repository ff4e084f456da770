"""The device-parallel training loop, with exact resume."""

import logging
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import jax
import numpy as np
from clu import metrics
from jaxtyping import PyTree

from anomaly_jax.errors import TrainingFailed
from anomaly_jax.parallel import devices
from anomaly_jax.parallel.prefetch import prefetch
from anomaly_jax.system.progress import progress
from anomaly_jax.training import tensorboard
from anomaly_jax.training.checkpoints import Checkpoints

State = TypeVar("State")
Step = Callable[[State, PyTree, PyTree, PyTree], tuple[State, dict[str, jax.Array]]]
"""A training step from `devices.pmap`: `(state, context, batch, weights) -> (state, loss terms)`.

An example's weight is 1, or 0 if the example only fills up the batch.
"""

log = logging.getLogger(__name__)


class Epoch(NamedTuple, Generic[State]):
    """How to run one epoch.

    Attributes:
        step: the training step.
        context: arrays that stay constant during the epoch, and are passed to every step.
        state: if not None, training continues from this state instead of the current one.
    """

    step: Step[State]
    context: PyTree
    state: State | None = None


Plan = Callable[[int, Callable[[], State]], Epoch[State]]
"""Plans an epoch. It gets the epoch's number, counted from 1, and a function that fetches the state."""


def _check_finite(tree: PyTree, number: int) -> None:
    if not all(np.isfinite(x).all() for x in jax.tree.leaves(tree)):
        raise TrainingFailed(f"the loss became NaN or infinite in epoch {number}; lower the learning rate")


class Loop:
    """Runs a pure train step over shuffled examples.

    Args:
        read: returns the batch of the examples that have the given indices.
        count: the number of examples.
        batch_size: the total over all devices and hosts, so their number does not change the result.
        seed: decides the order of the examples, together with the epoch's number.
    """

    def __init__(
        self, read: Callable[[np.ndarray], PyTree], count: int, batch_size: int, *, seed: int
    ) -> None:
        self._read = read
        self._count = count
        self._batch_size = batch_size
        self._seed = seed
        self.steps_per_epoch = -(-count // batch_size)

    def _read_batch(self, order: np.ndarray, start: int) -> tuple[PyTree, np.ndarray]:
        # The last batch is filled up with other examples, so that its batch statistics are reliable too.
        positions = start + devices.own_positions(self._batch_size)
        weights = positions < min(start + self._batch_size, self._count)
        return devices.shard((self._read(order.take(positions, mode="wrap")), weights.astype(np.float32)))

    def epoch(
        self, step: Step[State], state: State, context: PyTree, number: int
    ) -> tuple[State, dict[str, float]]:
        """Makes one pass over the examples.

        Args:
            step: the training step.
            state: the state, replicated over the devices.
            context: arrays that are passed to every step.
            number: the epoch's number, which decides the order of the examples.

        Returns:
            The new replicated state, and the mean of each loss term.
        """
        order = np.random.default_rng([self._seed, number]).permutation(self._count)
        batches = prefetch(partial(self._read_batch, order), range(0, self._count, self._batch_size))
        context = devices.replicate(context)
        history: list[dict[str, jax.Array]] = []
        for batch, weights in progress(batches, f"epoch {number}", self.steps_per_epoch, "step"):
            state, terms = step(state, context, batch, weights)
            # Fetching the previous step's terms waits for it, so batches do not pile up in memory.
            history[-1:] = devices.unreplicate(history[-1:])
            history.append(terms)
        history[-1:] = devices.unreplicate(history[-1:])
        means = {}
        for name in history[0]:
            values = np.stack([terms[name] for terms in history])
            means[name] = float(metrics.Average.from_model_output(values).compute())
        return state, means

    def run(
        self, state: State, plan: Plan[State], epochs: int, folder: Path | None, *, interval: float = 0
    ) -> State:
        """Trains for a number of epochs, or resumes from the last checkpoint.

        Args:
            state: the state before the first epoch, not replicated.
            plan: is called before each epoch.
            epochs: the total number of epochs, including those that a checkpoint already holds.
            folder: the folder for checkpoints, or None to write none.
            interval: the least number of seconds between two checkpoints, and between two log lines.

        Returns:
            The state after the last epoch, as NumPy arrays.

        Raises:
            TrainingFailed: if a loss or the state is not finite.
        """
        checkpoints = Checkpoints(folder, keep=2)
        state = jax.device_get(state)
        if done := checkpoints.latest():
            log.info("Resuming after epoch %d", done)
            state = checkpoints.restore(done, state)
        replicated, last_saved = devices.replicate(state), time.monotonic()
        with tensorboard.writer(folder and folder.parent, done + 1) as record:
            for number in range(done + 1, epochs + 1):
                step, context, new_state = plan(number, partial(devices.unreplicate, replicated))
                replicated = replicated if new_state is None else devices.replicate(new_state)
                replicated, means = self.epoch(step, replicated, context, number)
                _check_finite(means, number)
                record(number, means)
                due = time.monotonic() - last_saved >= interval
                if due or number == epochs:
                    summary = ", ".join(f"{name} {mean:.4g}" for name, mean in means.items())
                    log.info("Epoch %d/%d: %s", number, epochs, summary)
                    state = devices.unreplicate(replicated)
                    _check_finite(state, number)
                if due:
                    checkpoints.save(number, state)
                    last_saved = time.monotonic()
        return state
