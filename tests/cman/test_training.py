from functools import partial

import jax
import numpy as np
import optax
import pytest

from anomaly_jax.config import load_config
from anomaly_jax.errors import UserError
from anomaly_jax.parallel import devices
from anomaly_jax.training.checkpoints import Checkpoints
from cman_jax.building import build
from cman_jax.core import held_out_samples
from cman_jax.fitting import fit_network, schedule
from cman_jax.network import Encoder, loss_terms
from cman_jax.network.cman import initial_variables, swap_levels
from cman_jax.network.step import Hyperparameters, compiled_step, initial_state, trained_parts
from cman_jax.settings import SCHEMA
from tests.support import ROOT, python

SAMPLES = np.random.default_rng(0).standard_normal((21, 6), np.float32)
TINY = {
    "autoencoder": {"hidden": 8, "code": 4},
    "estimator": {"channels": (2,), "bins": 5},
    "memory.slots": 6,
    "batch_size": 8,
    "num_epochs": 4,
    "precision": "float32",
    "checkpoint_seconds": 0,
}
ALL = {"encoder", "decoder", "estimator", "memory"}
FIRST, SECOND = ALL - {"memory"}, {"decoder", "memory"}


def tiny(**changes):
    return load_config("cman_mnist", TINY | changes)


def same(a, b):
    return jax.tree.all(jax.tree.map(np.array_equal, a, b))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [FIRST, FIRST, SECOND, SECOND]),
        ({"schedule": "algorithm_1"}, [FIRST, FIRST, ALL, ALL]),
        ({"schedule": "alternating"}, [FIRST, SECOND, FIRST, SECOND]),
        ({"schedule": "one_step"}, [ALL] * 4),
        ({"memory.enabled": False}, [FIRST] * 4),
        ({"estimator.enabled": False, "schedule": "one_step"}, [ALL - {"estimator"}] * 4),
        ({"estimator.enabled": False, "memory.enabled": False}, [{"encoder", "decoder"}] * 4),
    ],
)
def test_each_schedule_trains_its_parts(changes, expected):
    config = tiny(**changes)
    assert [set(trained_parts(stage.network)) for stage in schedule(config, build(config, (6,)))] == expected


def test_the_second_step_leaves_the_frozen_parts_bit_identical(tmp_path):
    config = tiny(num_epochs=2)
    final = fit_network(config, SAMPLES, tmp_path)
    start = initial_state(build(config, (6,)), config.seed)
    between = Checkpoints(tmp_path).restore(1, start).variables
    assert {name for name in ALL if not same(start.variables[name], between[name])} == FIRST
    assert {name for name in ALL if not same(between[name], final[name])} == SECOND
    assert not same(start.variables["encoder"]["batch_stats"], final["encoder"]["batch_stats"])


def test_a_run_resumes_exactly_from_either_step(tmp_path, monkeypatch):
    expected, save = fit_network(tiny(), SAMPLES, None), Checkpoints.save

    def save_and_stop(*args):
        save(*args)
        raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoints, "save", save_and_stop)
    for _ in range(4):
        with pytest.raises(KeyboardInterrupt):
            fit_network(tiny(), SAMPLES, tmp_path)
    assert same(fit_network(tiny(), SAMPLES, tmp_path), expected)


def recalled_on_these_devices():
    config = tiny()
    variables = fit_network(config, SAMPLES, None)
    return build(config, (6,)).apply(swap_levels(variables), SAMPLES).x_hat.ravel().tolist()


@pytest.mark.slow
def test_two_devices_learn_what_one_does():
    code = "from tests.cman.test_training import *; print(jax.device_count(), *recalled_on_these_devices())"
    count, *values = python("-c", code, JAX_NUM_CPU_DEVICES="2", JAX_PLATFORMS="cpu").split()
    assert count == "2"
    np.testing.assert_allclose(np.array(values, float), recalled_on_these_devices(), atol=1e-3)


@pytest.mark.parametrize(
    ("samples", "changes", "cause"),
    [
        (SAMPLES * 1e30, {}, "NaN or infinite"),
        (SAMPLES * 0, {}, "code has collapsed"),
        (SAMPLES, {"memory.slots": 1}, "memory has collapsed"),
    ],
)
def test_a_broken_run_says_so(samples, changes, cause):
    with pytest.raises(UserError, match=cause):
        fit_network(tiny(**changes), samples, None)


@pytest.mark.parametrize("name", [path.stem for path in sorted(ROOT.glob("configs/cman_*.py"))])
def test_every_config_is_valid(name):
    assert SCHEMA.configure(name, {}).num_epochs > 1


@pytest.mark.parametrize(
    ("name", "shape", "code", "grid"),
    [
        ("cman_mnist", (28, 28, 1), (64,), 3136),
        ("cman_cifar10", (32, 32, 3), (64,), 4096),
        ("cman_mvtec", (128, 128, 3), (64,), 4096),
        ("cman_ped2", (8, 32, 32, 1), (2, 64), 640),
        ("cman_shanghaitech", (16, 256, 512, 3), (4, 64), 8192),
    ],
)
def test_the_published_networks_have_their_shapes(name, shape, code, grid):
    network = build(load_config(name), shape)
    variables = initial_variables(network, 0)
    outputs = jax.eval_shape(network.apply, swap_levels(variables), np.zeros((2, *shape), np.float32))
    assert (outputs.z.shape, outputs.x_hat.shape) == ((2, *code), (2, *shape))
    assert variables["decoder"]["params"]["grid"]["kernel"].shape[1] == grid


def test_a_clips_code_comes_from_its_own_and_earlier_frames():
    network = build(load_config("cman_ped2", {"precision": "float32"}), (8, 32, 32, 1))
    clips = np.random.default_rng(0).random((1, 8, 32, 32, 1), np.float32).repeat(9, axis=0)
    clips[np.arange(1, 9), np.arange(8)] += 100
    encoder = Encoder(spec=network.autoencoder)
    z = np.asarray(jax.jit(encoder.apply)(initial_variables(network, 0)["encoder"], clips))
    assert (z[1:] != z[0]).any(axis=-1).T.tolist() == [[True] + [False] * 7, [True] * 5 + [False] * 3]


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_step_lowers_for_accelerators(platform, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    config = load_config("cman_demo", {"precision": "bfloat16", "schedule": "one_step"})
    network = build(config, (8, 8, 1))
    batch = (np.zeros((4, 8, 8, 1), np.float16), np.arange(4)), np.ones(4, np.float32)
    fixed = devices.replicate((initial_state(network, 0), Hyperparameters(0, 0.1, 0.1, 0.1, 0.5, 0.1, 0, 9)))
    step = compiled_step(schedule(config, network)[0].network)
    lowered = jax.jit(step).trace(*fixed, *devices.shard(batch)).lower(lowering_platforms=(platform,))
    assert "stablehlo.convolution" in lowered.as_text()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"memory.addressing": "cos"}, "must be one of"),
        ({"memory.slot": 3}, "did you mean memory.slots"),
        ({"num_epochs": 1}, "two steps"),
        ({"autoencoder.down": (32, 64)}, "blocks like"),
        ({"holdout": (0.5, 0.1)}, "two shares"),
    ],
)
def test_a_bad_setting_is_named(changes, cause):
    with pytest.raises(UserError, match=cause):
        SCHEMA.configure("cman_mnist", changes)


def test_an_input_that_the_strides_do_not_divide_is_refused():
    with pytest.raises(UserError, match="does not fit"):
        build(load_config("cman_mnist"), (30, 30, 1))


def test_a_step_is_adam_on_the_papers_loss():
    config, x = tiny(schedule="one_step"), SAMPLES[:8]
    network = build(config, (6,))
    start = initial_state(network, 0)

    def loss(params):
        variables = {name: start.variables[name] | {"params": params[name]} for name in params}
        out, _ = network.apply(swap_levels(variables), x, training=True, mutable="batch_stats")
        terms = loss_terms(x, out)
        return (((x - out.x_hat) ** 2).sum(1) + 0.3 * terms["density"] + 0.2 * terms["entropy"]).mean()

    gradient = jax.jit(jax.grad(loss))
    params = {name: part["params"] for name, part in start.variables.items()}
    adam = optax.adam(optax.cosine_decay_schedule(0.01, 4), b1=0.5)
    moments, (state, hyperparameters) = (
        adam.init(params),
        devices.replicate((start, Hyperparameters(0, 0.0, 0.3, 0.2, 0.5, 0.01, 0, 4))),
    )
    for _ in range(3):
        updates, moments = adam.update(gradient(params), moments)
        params = optax.apply_updates(params, updates)
        state, _ = compiled_step(network)(
            state, hyperparameters, *devices.shard(((x, np.arange(8)), np.ones(8, np.float32)))
        )
    for name, part in devices.unreplicate(state).variables.items():
        jax.tree.map(partial(np.testing.assert_allclose, atol=1e-4), part["params"], params[name])


@pytest.mark.parametrize(("count", "held"), [(100, 25), (1225, 196), (10_000, 400)])
def test_the_default_threshold_rests_on_several_samples_where_it_can(count, held):
    assert held_out_samples(load_config("cman_images"), np.arange(count)).sum() == held
