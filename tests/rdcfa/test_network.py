"""The Flax modules against the paper's definitions, in NumPy."""

import jax
import numpy as np
import pytest

from rdcfa_jax.network import PatchDescriptor, RdCfa
from tests.support import python

STAGES = [np.random.default_rng(0).normal(size=(2, side, side, 7)).astype("f4") for side in (4, 2)]


@pytest.fixture(scope="module")
def model_and_variables():
    model = RdCfa(features=64, classes=3, latent=32, initial_radius=0.5)
    return model, jax.device_get(jax.jit(model.init)(jax.random.key(0), STAGES))


def test_the_descriptor_gets_the_coordinates_and_then_each_upsampled_stage():
    stages = [np.arange(4, dtype="f4").reshape(1, 1, 4, 1), np.array([0, 8], "f4").reshape(1, 1, 2, 1)]
    identity = {"params": {"kernel": np.eye(4, dtype="f4"), "bias": np.zeros(4, "f4")}}
    [patches] = jax.jit(PatchDescriptor(4).apply)(identity, stages)
    expected = [[-1, -1, 0, 0], [-1, -1 / 3, 1, 2], [-1, 1 / 3, 2, 6], [-1, 1, 3, 8]]
    np.testing.assert_allclose(patches, expected, atol=1e-6)


def test_the_query_is_phi_with_the_mean_and_the_variance(model_and_variables):
    model, variables = model_and_variables
    out = jax.device_get(jax.jit(model.apply)(variables, STAGES))
    q = variables["params"]["discriminator"]
    mean, log_variance = np.split(out.phi @ q["kernel"] + q["bias"], 2, axis=-1)
    expected = np.concatenate([out.phi, mean, np.exp(log_variance)], axis=-1)
    np.testing.assert_allclose(out.query, expected, atol=1e-5)
    assert out.radius == 0.5


def test_the_parameters_have_the_saved_names_and_start_as_in_pytorch(model_and_variables):
    params = model_and_variables[1]["params"]
    assert jax.tree.map(np.shape, params) == {
        "descriptor": {"kernel": (16, 64), "bias": (64,)},
        "discriminator": {"kernel": (64, 64), "bias": (64,)},
        "class_means": (3, 32),
        "radius": (1,),
    }
    for name, bound in ("descriptor", 1 / 4), ("discriminator", 1 / 8):
        for values in params[name].values():
            assert -bound <= values.min() < -0.8 * bound and 0.8 * bound < values.max() <= bound
    np.testing.assert_allclose(params["class_means"] @ params["class_means"].T, np.eye(3), atol=1e-5)


def test_importing_the_network_is_light():
    loaded = python("-c", "import sys, rdcfa_jax.network; print(*sys.modules)").split()
    assert not {"anomaly_jax", "orbax", "PIL", "ml_collections"} & set(loaded)
