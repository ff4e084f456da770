"""Runs a trained network over any number of samples."""

import math
from functools import partial
from typing import NamedTuple, Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from anomaly_jax.parallel import devices
from cman_jax.network.cman import CmanNetwork, Outputs, Variables, loss_terms, swap_levels

_MAX_BATCH_SIZE = 64


class Samples(Protocol):
    """An array of samples, or any object that has a shape and can be indexed like one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, indices: np.ndarray, /) -> np.ndarray: ...


def some_of(samples: Samples, count: int, seed: int) -> np.ndarray:
    """Returns at most `count` samples. `seed` chooses them at random, and they keep their order."""
    chosen = np.random.default_rng(seed).permutation(samples.shape[0])[:count]
    return samples[np.sort(chosen)]


def distinct_rows(rows: np.ndarray) -> np.ndarray:
    """Returns the rows without duplicates, in their order. Of equal rows, the last is kept."""
    last_index = {row.tobytes(): index for index, row in enumerate(rows)}
    return rows[sorted(last_index.values())]


class Scored(NamedTuple):
    """The network's results, with one row for each sample.

    Attributes:
        reconstruction: the summed squared error.
        density: the negative log-likelihood of the code, or 0 if there is no estimator.
        z: the code.
        recalled: the code as the memory rebuilds it.
        x_hat: the reconstructed sample.
    """

    reconstruction: Float[np.ndarray, " n"]
    density: Float[np.ndarray, " n"]
    z: Float[np.ndarray, "n ... code"]
    recalled: Float[np.ndarray, "n ... code"]
    x_hat: Float[np.ndarray, "n ..."]


@partial(jax.jit, static_argnums=0)
def _score(network: CmanNetwork, variables: Variables, x: Array) -> Scored:
    x = x.astype(jnp.float32)
    outputs = cast(Outputs, network.apply(swap_levels(variables), x))
    terms = loss_terms(x, outputs)
    density = terms.get("density", jnp.zeros(len(x)))
    return Scored._make([terms["reconstruction"], density, outputs.z, outputs.recalled, outputs.x_hat])


class Scorer:
    """Runs a network in batches of one fixed size, so a sample's score does not depend on the others.

    Args:
        network: the network.
        variables: its variables, in the order of a saved model.
    """

    def __init__(self, network: CmanNetwork, variables: Variables) -> None:
        self._network = network
        self._variables = devices.per_device(lambda: variables)
        values_per_batch = 2**16 if jax.default_backend() == "cpu" else 2**21
        values_per_sample = math.prod(network.autoencoder.sample_shape)
        self.batch_size = max(1, min(_MAX_BATCH_SIZE, values_per_batch // values_per_sample))

    def __call__(self, samples: np.ndarray) -> Scored:
        """Scores samples.

        Args:
            samples: any number of samples. If JAX is tracing them, they are scored as one batch.

        Returns:
            NumPy arrays, or traced arrays for traced samples.
        """
        if devices.is_traced(samples):
            return self._score_batch(samples)
        size, count = self.batch_size, len(samples)
        # The last batch is filled up with copies of the last sample.
        batches = (samples.take(range(i, i + size), axis=0, mode="clip") for i in range(0, count, size))
        results = jax.device_get(list(devices.map_over_devices(self._score_batch, batches)))
        return jax.tree.map(lambda *columns: np.concatenate(columns)[:count], *results)

    def _score_batch(self, batch: np.ndarray) -> Scored:
        return _score(self._network, self._variables(), batch)
