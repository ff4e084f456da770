"""CMAN's published networks, with the work that `plain_cman` times. In seconds a sample."""

import numpy as np

from anomaly_jax import devices
from anomaly_jax.config import load_config
from anomaly_jax.loop import Loop
from benchmarks.timing import CMAN_BATCH, median_seconds
from cman_jax.building import build
from cman_jax.fitting import schedule
from cman_jax.network.step import Course, compiled_step, initial_state
from cman_jax.scoring import Scorer

SHAPES = {"cman_mnist": (28, 28, 1), "cman_ped2": (8, 32, 32, 1)}


def _batch(name: str) -> np.ndarray:
    return np.random.default_rng(0).random((CMAN_BATCH, *SHAPES[name])).astype(np.float16)


def train_step(name: str) -> dict[str, float]:
    """A step of the first stage, through the training loop."""
    config, x = load_config(name), _batch(name)
    network = build(config, SHAPES[name])
    step, course = (
        compiled_step(schedule(config, network)[0].stage),
        Course(0, 0.025, 0.1, 0, 0.5, 2e-4, 0, 99),
    )
    loop = Loop(lambda indices: (x[indices], indices), CMAN_BATCH, CMAN_BATCH, seed=0)
    state = devices.replicate(initial_state(network, seed=0))

    def work() -> None:
        nonlocal state
        state, _ = loop.epoch(step, state, course, 1)

    return {f"ours, {name}": median_seconds(work, 7) / CMAN_BATCH}


def scoring(name: str) -> dict[str, float]:
    network, x = build(load_config(name), SHAPES[name]), _batch(name)
    scorer = Scorer(network, network.init(seed=0))
    return {f"ours, {name}": median_seconds(lambda: scorer(x), 9) / CMAN_BATCH}
