"""Runs a trained network over any number of samples."""

import math
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from anomaly_jax.parallel import devices
from cman_jax.losses import reconstruction_loss
from cman_jax.network.cman import Network, Variables


class Samples(Protocol):
    """An array of samples, or whatever reads like one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, indices: np.ndarray, /) -> np.ndarray: ...


def some_of(samples: Samples, count: int, seed: int) -> np.ndarray:
    """At most `count` of them, chosen at random, and in their order."""
    return samples[np.sort(np.random.default_rng(seed).permutation(samples.shape[0])[:count])]


def distinct_rows(rows: np.ndarray) -> np.ndarray:
    """Without copies, and in their order."""
    return rows[sorted({row.tobytes(): index for index, row in enumerate(rows)}.values())]


class Scored(NamedTuple):
    """A row for each sample."""

    reconstruction: Float[np.ndarray, " n"]
    density: Float[np.ndarray, " n"]
    z: Float[np.ndarray, "n ... code"]
    recalled: Float[np.ndarray, "n ... code"]
    x_hat: Float[np.ndarray, "n ..."]
    slot: np.ndarray
    """The slot with the most weight."""


@partial(jax.jit, static_argnums=0)
def _score(network: Network, variables: Variables, x: Array) -> Scored:
    x = x.astype(jnp.float32)
    out, _ = network.apply(variables, x)
    slot = jnp.zeros(len(x), int) if out.weights is None else out.weights.argmax(axis=-1)
    columns: Any = reconstruction_loss(x, out.x_hat), out.density, out.z, out.recalled, out.x_hat, slot
    return Scored(*columns)


class Scorer:
    """Scores in batches of one size, so that a sample's score does not depend on how many come with it."""

    def __init__(self, network: Network, variables: Variables) -> None:
        self._network, self._variables = network, devices.per_device(lambda: variables)
        values = 2**16 if jax.default_backend() == "cpu" else 2**21
        self.batch_size = max(1, min(64, values // math.prod(network.encoder.layout.shape)))

    def __call__(self, samples: np.ndarray) -> Scored:
        """Samples that JAX is tracing are scored as they come."""
        if isinstance(samples, jax.core.Tracer):
            return _score(self._network, self._variables(), samples)
        size, count = self.batch_size, len(samples)
        batches = (samples.take(range(i, i + size), axis=0, mode="clip") for i in range(0, count, size))
        results = devices.map_over_devices(lambda x: _score(self._network, self._variables(), x), batches)
        return Scored(
            *(np.concatenate(column)[:count] for column in zip(*jax.device_get(list(results)), strict=True))
        )
