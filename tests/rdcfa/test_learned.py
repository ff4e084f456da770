"""The folded, chunked train step and score against the plain Flax modules and a brute-force search."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from anomaly_jax.config import load_config
from anomaly_jax.data.feature_store import FeatureStore
from anomaly_jax.errors import UserError
from anomaly_jax.parallel import devices
from rdcfa_jax import losses
from rdcfa_jax.features import Features
from rdcfa_jax.learned import grouping, step
from rdcfa_jax.learned.fitting import Trainer, build_network
from rdcfa_jax.learned.head import LearnedHead
from tests.support import python

LABELS = np.array([0, 0, 1, 1, 1, 2, 2])
RANDOM = np.random.default_rng(0)
STAGES = [
    (RANDOM.normal(size=(7, *shape)) + 2 * RANDOM.normal(size=(3, 1, 1, shape[-1]))[LABELS])
    .astype("f2")
    .astype("f4")
    for shape in ((8, 12, 4), (4, 6, 8), (2, 3, 16))
]
PLAIN_CFA = {
    "discriminator.enabled": False,
    "bank": {"per_class": False, "extra_features": False, "update": False},
}
BY_POSITION = {"bank.grouping": "position", "descriptor.learning_rate": 1e-3}
VARIANTS = {
    "published": {},
    "plain CFA": PLAIN_CFA,
    "no extra features": {"bank.extra_features": False, "loss.dissimilarity": False, "bank.softmin": False},
    "repelling": {"loss": {"radius": 1.7, "learn_radius": True, "kld_reduction": "sum", "nu": 1.0}},
}


def epoch(training, state, bank, number):
    state, terms = training.loop.epoch(training.train_step, devices.replicate(state), bank, number)
    return devices.unreplicate(state), terms


def trainer(changes):
    config = load_config(
        "mvtec",
        {"precision": "float32", "discriminator.latent": 5, "num_epochs": 2, **BY_POSITION, **changes},
    )
    store = FeatureStore(len(LABELS))
    for stages in zip(*STAGES, strict=True):
        store.append([x.astype(np.float16) for x in (*stages, np.zeros(1))])
    return config, Trainer(config, store, [np.flatnonzero(label == LABELS) for label in range(3)])


def forward(config, params):
    return build_network(config, channels=28, classes=3).apply({"params": params}, STAGES)


def dense_distances(config, params, bank_params):
    query, stored = forward(config, params).query, forward(config, bank_params).query
    members = [label == LABELS if config.bank.per_class else slice(None) for label in LABELS]
    banks = jnp.stack([stored[images].mean(0) for images in members])
    if config.bank.extra_features:
        variances = jnp.stack([jnp.exp(jnp.log(stored[images][..., -5:]).mean(0)) for images in members])
        banks = banks.at[..., -5:].set(variances)
    return jnp.sort(((query[:, :, None] - banks[:, None]) ** 2).sum(-1))[..., :6]


def dense_loss(config, bank_params, params):
    loss, out = config.loss, forward(config, params)
    radius = out.radius if loss.learn_radius else loss.radius
    distances = dense_distances(config, params, bank_params)
    total = losses.cfa_loss(distances, 3, radius, loss.alpha).mean() / loss.nu
    if not config.discriminator.enabled:
        return total
    class_means = out.class_means[LABELS]
    kld = getattr(losses.supervised_kld(*out.gaussian, class_means[:, None]), loss.kld_reduction)()
    weights = jax.lax.stop_gradient(losses.dissimilarity_matrix(out.phi)) if loss.dissimilarity else None
    return total + 0.5 * kld + 0.1 * losses.distribution_repulsion(class_means, 10.0, weights)


def assert_trees_close(a, b, tolerance):
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * np.abs(y).max())


@pytest.mark.parametrize("variant", VARIANTS)
def test_step_has_the_dense_loss_and_gradient(variant):
    # One padded batch holds every image.
    config, training = trainer({**VARIANTS[variant], "batch_size": 9})
    start = training.initial_state
    moved = start._replace(params=jax.tree.map(lambda x: 1.1 * x, start.params))
    state, terms = epoch(training, moved, training.bank(start), 1)
    with jax.default_matmul_precision("highest"):
        value, gradient = jax.jit(jax.value_and_grad(partial(dense_loss, config, start.params)))(moved.params)
    assert terms["loss"] == pytest.approx(float(value), rel=1e-4)
    assert (terms["repulsion"] > 0) == (variant == "repelling")
    assert_trees_close(jax.tree.map(lambda x: 10 * x, state.optimiser[0].mu), gradient, 1e-3)


@pytest.mark.parametrize("variant", VARIANTS)
def test_score_is_the_dense_score(variant):
    config, training = trainer(VARIANTS[variant])
    shared, own = training.run(None)
    head = LearnedHead(config, shared, dict(zip("abc", own, strict=True)), [x.shape[-1] for x in STAGES])
    bank_params = shared.params if config.bank["update"] else training.initial_state.params
    with jax.default_matmul_precision("highest"):
        distances = np.sqrt(dense_distances(config, shared.params, bank_params)[..., :3])
    expected = (distances * jax.nn.softmax(-distances) if config.bank.softmin else distances)[..., 0]
    for i, label in enumerate(LABELS):
        features = Features([x[i] for x in STAGES], np.zeros(1))
        assert head.recogniser()(features) == label
        np.testing.assert_allclose(head.scorer("abc"[label])(features.grids).ravel(), expected[i], rtol=1e-3)


@pytest.mark.parametrize("groups", ["position", "appearance"])
def test_gammas_shrink_the_bank(groups):
    _, training = trainer({"bank.gamma_c": 4, "bank.grouping": groups, "descriptor.gamma_d": 2})
    bank = training.bank(training.initial_state)
    assert (bank.phi.shape, bank.extra.shape) == ((3, 24, 14), (3, 24, 10))


def test_training_starts_from_the_modules_own_initial_parameters():
    config, training = trainer(VARIANTS["repelling"])
    expected = training.network.init(jax.random.key(config.seed), STAGES)["params"]
    assert_trees_close(training.initial_state.params, expected, 0)


def test_a_bank_with_too_few_rows_is_an_error():
    with pytest.raises(UserError, match=r"gamma_c is too large.* 4 rows.* needs 6"):
        trainer({"bank.gamma_c": 24})


def test_grouping_by_appearance_follows_a_part_that_moves():
    # Each image has one bright patch, somewhere else. The mean at each position blurs it away.
    images = [[9 * np.eye(16, dtype="f4")[i].reshape(4, 4, 1)] for i in range(16)]
    assert grouping.by_appearance(lambda: images, 16, 0, "float32")[:, 2].max() == 9
    assert grouping.by_position(lambda: images, 16, 0)[:, 2].max() == 9 / 16


@pytest.mark.parametrize("update", [True, False])
def test_the_bank_follows_the_descriptor_only_if_it_is_updated(update):
    _, training = trainer({"bank.update": update})
    [own, *_] = training.run(None)[1]
    assert np.array_equal(own.bank.phi, training.bank(training.initial_state).phi[0]) != update


def test_resuming_is_exact(tmp_path):
    trainer({"num_epochs": 1})[1].run(tmp_path)
    resumed, straight = (trainer({"num_epochs": 3})[1].run(folder) for folder in (tmp_path, None))
    assert_trees_close(resumed, straight, 0)


def test_a_loss_that_diverges_stops_the_run(tmp_path):
    with pytest.raises(UserError, match="NaN or infinite in epoch 1"):
        trainer({"learning_rate": 1e6})[1].run(tmp_path)
    assert not list(tmp_path.glob("[0-9]*"))


def two_epochs(batch_size):
    _, training = trainer({"batch_size": batch_size})
    state, _ = epoch(training, training.initial_state, training.bank(training.initial_state), 1)
    return jax.local_device_count(), epoch(training, state, training.bank(state), 2)


@pytest.mark.parametrize("batch_size", [4, 6])
@pytest.mark.slow
def test_four_devices_give_the_result_of_one(tmp_path, batch_size):
    code = f"from {__name__} import *; pickle.dump(two_epochs({batch_size}), open(r'{tmp_path}/out', 'wb'))"
    python("-c", code, JAX_NUM_CPU_DEVICES="4", JAX_PLATFORMS="cpu")
    count, (state, terms) = pickle.loads((tmp_path / "out").read_bytes())
    _, (expected, expected_terms) = two_epochs(batch_size)
    assert count == 4 and terms["class_repulsion"] > 0
    assert terms == pytest.approx(expected_terms, rel=1e-4)
    assert_trees_close(state, expected, 1e-3)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_step_lowers_for_accelerators(platform):
    config, training = trainer({})
    state, batch = training.initial_state, step.Batch(STAGES, LABELS)
    one_device = jax.vmap(partial(step.train_step, config=config, dtype="bfloat16"), axis_name="devices")
    arguments = jax.tree.map(lambda x: x[None], (state, training.bank(state), batch, np.ones(7, "f4")))
    assert "top_k" in jax.jit(one_device).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()
