from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from anomaly_jax.parallel import devices
from cman_jax.masked import Estimator, MaskedDense, MaskedTemporal
from cman_jax.memory import Memory, shrink
from cman_jax.network.layers import BatchNorm, Conv

KEY = jax.random.key(0)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def random_variables(module, x):
    return jax.tree.map(lambda leaf: normal(*leaf.shape), jax.eval_shape(module.init, KEY, x))


def reach(module, x):
    """Whether each output depends on each input, for any of their channels."""
    return np.asarray(jax.jit(jax.jacfwd(lambda x: module.apply(random_variables(module, x), x)))(x)) != 0


@pytest.mark.parametrize("blocks", [1, 3, 8])
@pytest.mark.parametrize(("mask", "diagonal"), [("A", -1), ("B", 0)])
def test_a_masked_layer_sees_exactly_the_positions_before(mask, diagonal, blocks):
    seen = reach(MaskedDense(3, mask, blocks), normal(7, 2))
    expected = np.tri(7, k=diagonal, dtype=bool)
    assert (seen == expected[:, None, :, None]).all()


@pytest.mark.parametrize(("mask", "diagonal"), [("A", -1), ("B", 0)])
def test_a_temporal_layer_sees_the_step_before_and_none_after(mask, diagonal):
    seen = reach(MaskedTemporal(2, mask), normal(4, 3, 2)).any(axis=(2, 5)).reshape(12, 12)
    expected = np.kron(np.eye(4), np.tri(3, k=diagonal)) + np.kron(np.eye(4, k=-1), np.ones((3, 3)))
    assert (seen == (expected > 0)).all()


@pytest.mark.parametrize("shape", [(12,), (3, 4)])
def test_no_logit_depends_on_its_own_value_or_a_later_one(shape):
    seen = reach(Estimator((4, 4), bins=5, temporal=len(shape) == 2), normal(*shape))
    assert (seen.reshape(12, 5, 12).any(axis=1) == np.tri(12, k=-1, dtype=bool)).all()


def test_the_estimator_stores_under_60_percent_of_its_dense_weights():
    shapes = jax.eval_shape(Estimator().init, KEY, normal(1, 64))
    dense = 64 * 64 * (32 + 3 * 32 * 32 + 32 * 100)
    assert round(dense / 1e6, 1) == 25.8
    assert 0.5 < sum(leaf.size for leaf in jax.tree.leaves(shapes)) / dense < 0.6


def test_an_unknown_mask_is_refused():
    with pytest.raises(ValueError, match="mask"):
        MaskedDense(1, "a").init(KEY, normal(2, 1))


@pytest.mark.parametrize(
    ("size", "strides", "transposed"),
    [
        ((1, 3), (1, 1), False),
        ((1, 3), (1, 2), False),
        ((2, 3), (2, 2), False),
        ((3, 3), (1, 1), False),
        ((1, 1), (2, 2), False),
        ((1, 1), (1, 2), True),
        ((5, 5), (2, 1), True),
        ((5, 5), (2, 2), True),
    ],
)
def test_a_folded_convolution_is_the_3d_one(size, strides, transposed):
    clip, layer = (
        normal(2, 7, 6, 4, 3),
        Conv(features=5, kernel_size=size, time_steps=4, strides=strides, transposed=transposed),
    )
    folded = clip.reshape(2, 7, 6, -1)
    variables = random_variables(layer, folded)
    kernel, sizes, steps = (
        variables["params"]["kernel"],
        (size[1], size[1], size[0]),
        (*strides[1:] * 2, strides[0]),
    )
    kernel = np.moveaxis(kernel, 0, 2)
    expected = jax.lax.conv_general_dilated(
        clip,
        kernel[::-1, ::-1, ::-1] if transposed else kernel,
        (1, 1, 1) if transposed else steps,
        [(k // 2, (k - 1) // 2 + transposed * (s - 1)) for k, s in zip(sizes, steps, strict=True)],
        lhs_dilation=steps if transposed else None,
        dimension_numbers=("NHWTC", "HWTIO", "NHWTC"),
        precision="highest",
    )
    result = jax.jit(layer.apply)(variables, folded)
    np.testing.assert_allclose(result, expected.reshape(*expected.shape[:3], -1), atol=1e-4)


@pytest.mark.parametrize("axis_name", [None, devices.AXIS_NAME])
def test_batch_norm_pools_time_steps_and_forgets_its_starting_values_at_once(axis_name):
    x, layer = 3 + 0.1 * normal(8, 2, 2, 4, 3), BatchNorm(time_steps=4, axis_name=axis_name)
    folded = x.reshape(8, 2, 2, -1)
    variables = layer.init(KEY, folded, training=True)
    step = partial(layer.apply, training=True, mutable="batch_stats")
    if axis_name:
        outputs = devices.pmap(step, donate=False)(devices.replicate(variables), devices.shard(folded))
        _, changed = devices.unreplicate(outputs)
    else:
        _, changed = jax.jit(step)(variables, folded)
    expected = (x - x.mean((0, 1, 2, 3))) / np.sqrt(x.var((0, 1, 2, 3)) + 1e-5)
    np.testing.assert_allclose(layer.apply(variables | changed, folded).reshape(x.shape), expected, atol=0.01)


@pytest.mark.parametrize("addressing", ["dot", "cosine", "centred"])
def test_the_memory_matches_numpy(addressing):
    z, slots = np.abs(normal(5, 4)), np.abs(normal(9, 4))
    a, b = (x - slots.mean(0) * (addressing == "centred") for x in (z, slots))
    if addressing != "dot":
        a, b = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (a, b))
    weights = np.exp(2 * a @ b.T)
    weights *= weights / weights.sum(1, keepdims=True) > 0.1
    weights /= weights.sum(1, keepdims=True)
    recalled, found = Memory(9, 0.1, addressing, 2.0).apply({"params": {"slots": slots}}, z)
    assert (weights == 0).any()
    np.testing.assert_allclose(found, weights, atol=1e-5)
    np.testing.assert_allclose(recalled, weights @ slots, atol=1e-5)


def test_the_best_slot_outlives_any_threshold():
    assert shrink(jnp.array([0.3, 0.4, 0.3]), threshold=0.9).tolist() == [0, 1, 0]
