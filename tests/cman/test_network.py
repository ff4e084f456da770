import jax
import numpy as np
import pytest

from cman_jax.masked import Estimator
from cman_jax.memory import Memory
from cman_jax.network import AutoencoderSpec, BlockSpec, CmanNetwork
from cman_jax.network.cman import initial_variables, swap_levels

EXAMPLE = """
import jax, optax
from cman_jax.losses import cman_loss
from cman_jax.masked import Estimator
from cman_jax.memory import Memory
from cman_jax.network import AutoencoderSpec, BlockSpec, CmanNetwork, loss_terms
sizes = AutoencoderSpec(sample_shape=(8, 8, 1), down=(BlockSpec(4),), up=(BlockSpec(4),), code_size=8)
network = CmanNetwork(autoencoder=sizes, estimator=Estimator((4,), bins=10), memory=Memory(10, 0.01))
x = jax.random.uniform(jax.random.key(0), (16, 8, 8, 1))
variables = jax.jit(network.init)(jax.random.key(1), x)
params, stats, adam = variables["params"], variables["batch_stats"], optax.adam(1e-2)
def loss_fn(params, stats):
    out, new = network.apply({"params": params, "batch_stats": stats}, x, training=True, mutable=True)
    terms = loss_terms(x, out)
    return cman_loss(terms["reconstruction"], terms["density"], terms["entropy"]).mean(), new["batch_stats"]
gradient, update = jax.jit(jax.value_and_grad(loss_fn, has_aux=True)), jax.jit(adam.update)
state = adam.init(params)
for _ in range(30):
    (loss, stats), grads = gradient(params, stats)
    updates, state = update(grads, state)
    params = optax.apply_updates(params, updates)
"""


@pytest.fixture(scope="module")
def example():
    names = {}
    exec(EXAMPLE, names)
    return names


def test_the_network_trains_under_plain_jit(example):
    (first, _), _ = example["gradient"](example["variables"]["params"], example["variables"]["batch_stats"])
    assert example["loss"] < 0.5 * first
    assert example["stats"]["encoder"]["down0"]["first_norm"]["batches"] == 30


def test_flax_and_numpy_draw_from_the_same_distributions(example):
    by_flax, by_numpy = swap_levels(example["variables"]), initial_variables(example["network"], seed=0)

    def compare(a, b):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if b.min() == b.max():
            np.testing.assert_array_equal(a, b)
        elif b.size >= 64:
            np.testing.assert_allclose([a.min(), a.max()], [b.min(), b.max()], atol=0.1 * np.ptp(b))

    jax.tree.map(compare, jax.device_get(by_flax), by_numpy)


def test_weights_start_as_pytorchs_do():
    sizes = AutoencoderSpec(sample_shape=(8, 8, 3), down=(BlockSpec(16),), up=(BlockSpec(4),), code_size=16)
    network = CmanNetwork(autoencoder=sizes, estimator=Estimator((16,), bins=16), memory=Memory(50, 0.01))
    params = swap_levels(initial_variables(network, seed=0))["params"]
    masked = params["estimator"]["layer1"]
    # The masked layer has two blocks, whose outputs see 128 and 256 inputs.
    for kernel, fan_in in [
        (params["encoder"]["down0"]["first"]["kernel"], 3 * 3 * 3),
        (params["encoder"]["code"]["kernel"], 4 * 4 * 16),
        (masked["own0"], 192),
        (masked["earlier1"], 192),
    ]:
        np.testing.assert_allclose([-kernel.min(), kernel.max()], fan_in**-0.5, rtol=0.03)
    slots = params["memory"]["slots"]
    np.testing.assert_allclose([slots.min(), slots.max()], [0, 1], atol=0.02)
