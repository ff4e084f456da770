"""Each rule of the ONNX translator gives JAX's values in onnxruntime, and refuses the forms that it lacks."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from jax import lax

from anomaly_jax.errors import UserError
from anomaly_jax.export import graph
from anomaly_jax.export.operators import OPERATORS, OPSET, onnx

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(2, 3, 4)).astype("f4")
IMAGES, KERNEL = (RANDOM.normal(size=shape).astype("f4") for shape in ((2, 5, 6, 2), (3, 2, 2, 4)))
INTS, OTHER_INTS = RANDOM.integers(-3, 4, (2, 3, 4)).astype("i4")
INDICES = RANDOM.integers(0, 3, (3, 4)).astype("i4")
ALL_TYPES = [X, X > 0, X.astype("f2"), INTS, INDICES.astype("u1"), INDICES.astype("u2")]
NUMBERS = [(X, Y), (INTS, OTHER_INTS)]

take = partial(jnp.take_along_axis, mode="promise_in_bounds")


def conv(x, kernel, padding=((1, 0), (2, 1)), **options):
    return lax.conv_general_dilated(
        x, kernel, (2, 1), padding, dimension_numbers=("NHWC", "HWIO", "NHWC"), **options
    )


def max_pool(x, window, padding="SAME", **options):
    return lax.reduce_window(x, -np.inf, lax.max, window, (1,) * x.ndim, padding, **options)


def switch(index, x):
    return lax.switch(index, [jnp.abs, jnp.exp, lambda x: x + Y, lambda x: Y, jnp.negative], x)


@jax.custom_vjp
def doubled(x):
    return 2 * x


doubled.defvjp(lambda x: (2 * x, None), lambda _, cotangent: (2 * cotangent,))

# Each row is the operation, a function that uses it, and the function's inputs.
TRANSLATED = [
    *[(name, getattr(lax, name), X) for name in ("abs", "erfc", "exp", "floor", "logistic", "neg", "sign")],
    *[(name, getattr(lax, name), abs(X)) for name in ("log", "rsqrt", "sqrt")],
    *[
        (name, getattr(lax, name), *pair)
        for name in ("add", "eq", "ge", "gt", "lt", "max", "min", "mul", "sub")
        for pair in NUMBERS
    ],
    *[
        row
        for x, y in NUMBERS
        for row in (
            ("clamp", lambda x, y: lax.clamp(y, x, y + 1), x, y),
            ("gather", partial(take, axis=1), x, INDICES[:, :2]),
            ("integer_pow", lambda x: x**2, x),
            ("pad", lambda x: jnp.pad(x, ((1, 0), (2, 3)), constant_values=7), x),
            ("reduce_max", partial(jnp.max, axis=0), x),
            ("reduce_min", jnp.min, x),
            ("select_n", lax.select, X > 0, x, y),
            ("square", lax.square, x),
            ("top_k", partial(lax.top_k, k=3), x),
        )
    ],
    *[
        row
        for x in ALL_TYPES
        for row in (
            ("broadcast_in_dim", lambda x: lax.broadcast_in_dim(x, (3, 2, 4), (0, 2)), x),
            ("concatenate", lambda x: lax.concatenate([x, x[:, :1]], 1), x),
            ("convert_element_type", lambda x: x.astype("f2" if x.dtype == "f4" else "f4"), x),
            ("reshape", lambda x: x.reshape(2, 6), x),
            ("slice", lambda x: lax.slice(x, (1, 0), (3, 4), (1, 3)), x),
            ("split", lambda x: lax.split(x, (1, 3), 1), x),
            ("squeeze", jnp.squeeze, x[:, None]),
            ("stack", lambda x: jnp.stack([x[:2], x[1:]], 1), x),
            ("transpose", lambda x: x.reshape(2, 3, 2).transpose(1, 2, 0), x),
            ("unstack", partial(jnp.unstack, axis=1), x),
        )
    ],
    ("argmax", partial(jnp.argmax, axis=0), INTS.astype("f4")),
    ("argmin", lambda x: lax.argmin(x, 1, np.uint8), INTS.astype("f4")),
    ("broadcast_in_dim", lambda x: x + jnp.broadcast_to(Y, (500, 3, 4)), X),
    *[("cond", switch, np.int32(index), X) for index in range(-1, 6)],
    ("conv_general_dilated", conv, IMAGES, KERNEL),
    ("conv_general_dilated", lambda x: lax.conv(x, IMAGES[:, :, :2], (1, 1), "SAME"), IMAGES),
    ("convert_element_type", lambda x: (x.astype("u1"), x.astype(bool)), 100 * INTS),
    ("copy", jnp.copy, X),
    ("custom_jvp_call", jax.nn.relu, X),
    ("custom_vjp_call", doubled, X),
    ("div", lax.div, X, Y),
    ("dot_general", partial(jnp.einsum, "nhwc,cwkn->knh"), IMAGES, IMAGES.transpose(3, 2, 1, 0)),
    ("dot_general", lambda x: x[:, :0] @ Y[:0], X),
    ("gather", partial(take, axis=1), X[:1], INDICES[:1]),
    ("gather", partial(take, axis=3), IMAGES, (IMAGES > 0).astype("i4")),
    ("is_finite", jnp.isfinite, np.array([0, 3e38, np.inf, -np.inf, np.nan], "f4")),
    ("jit", jax.jit(lambda x: x + Y), X),
    ("or", jnp.logical_or, X > 0, Y > 0),
    ("reduce_sum", partial(jnp.sum, axis=(0, 2)), IMAGES),
    ("reduce_sum", partial(jnp.sum, axis=()), X),
    ("reduce_window_max", partial(max_pool, window=(3, 2)), -abs(X)),
    (
        "reduce_window_sum",
        lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 2, 3, 1), (1, 2, 2, 1), "SAME"),
        IMAGES,
    ),
    ("scan", lambda x, y: lax.map(lambda pair: (y @ pair[0], pair[1].sum()), (x, Y)), X, Y),
    ("scan", lambda x: lax.scan(lambda _, row: (None, row * row), None, x, reverse=True)[1], X),
    ("stop_gradient", lax.stop_gradient, X),
]
if jax.__version_info__ >= (0, 10):
    TRANSLATED.append(("top_k", partial(lax.top_k, k=2, axis=0), X))

REFUSED = [
    ("sin", jnp.sin, X),
    ("round", jnp.round, X),
    ("and", jnp.bitwise_and, INTS, OTHER_INTS),
    ("or", jnp.bitwise_or, INTS, OTHER_INTS),
    ("div", lax.div, INTS, INTS),
    ("add", lax.add, X.astype("f2"), Y.astype("f2")),
    ("while", lambda x: lax.while_loop(lambda x: x.max() > 0, lambda x: x - 1, x), X),
    ("random_seed", lambda x: x + jax.random.normal(jax.random.key(0)), X),
    *[
        ("conv_general_dilated", partial(conv, **options), IMAGES, KERNEL)
        for options in (
            {"lhs_dilation": (2, 1)},
            {"rhs_dilation": (1, 2)},
            {"batch_group_count": 2},
            {"padding": ((-1, 0), (0, 0))},
        )
    ],
    ("conv_general_dilated", partial(conv, feature_group_count=2), IMAGES, KERNEL[:, :, :1]),
    ("conv_general_dilated", lambda x: lax.conv(x, x, (1,), "SAME"), IMAGES[0]),
    ("convert_element_type", lambda x: x.astype("u1"), X),
    ("convert_element_type", lambda x: x.astype("bfloat16"), X),
    ("dot_general", lambda x: x @ x.T, INTS),
    ("gather", partial(take, axis=0), X, INDICES),
    ("gather", partial(take, axis=1), X, INDICES[:1]),
    ("gather", partial(take, axis=1, mode="clip"), X, INDICES),
    (
        "gather",
        lambda x, i: lax.gather(
            x, i, lax.GatherDimensionNumbers((1,), (), (0,)), (2,), mode="promise_in_bounds"
        ),
        X[0],
        INDICES[:, :1],
    ),
    ("integer_pow", lambda x: x**3, X),
    ("pad", lambda x: lax.pad(x, 0.0, ((0, 0, 1), (0, 0, 0))), X),
    ("pad", lambda x: lax.pad(x, 0.0, ((-1, 1, 0), (0, 0, 0))), X),
    ("reduce_window_max", partial(max_pool, window=(1, 2, 2, 2)), IMAGES),
    ("reduce_window_max", partial(max_pool, window=(1, 2, 2)), IMAGES[0]),
    ("reduce_window_max", partial(max_pool, window=(2,)), X[0]),
    ("reduce_window_max", partial(max_pool, window=(2, 2), padding="VALID", window_dilation=(1, 2)), X),
    ("reduce_window_max", partial(max_pool, window=(2, 2), padding="VALID", base_dilation=(1, 2)), X),
    ("reduce_window_max", partial(max_pool, window=(2, 2), padding=((2, 0), (0, 0))), X),
    ("reduce_window_max", partial(max_pool, window=(9, 9), padding="VALID"), X),
    ("reshape", lambda x: lax.reshape(x, (12,), (1, 0)), X),
    ("scan", lambda x: lax.scan(lambda total, row: (total + row, total), x[0], x), X),
    ("scan", lambda x: lax.fori_loop(0, 2, lambda _, x: x * x, x), X),
    ("scan", partial(lax.map, jnp.exp), X[:0]),
    ("select_n", lax.select_n, INDICES % 2, X, Y),
    ("select_n", lax.select_n, INDICES, X, Y, X),
]


def translated(traced, inputs):
    built = graph.Graph()
    names, outputs = [f"in{i}" for i in range(len(inputs))], [f"out{i}" for i in range(len(traced.out_avals))]
    declared = list(map(graph.declared, names, inputs))
    finished = built.finish(declared, built.run(traced, names), outputs, traced.out_avals)
    return onnx.helper.make_model(finished, opset_imports=[onnx.helper.make_opsetid("", OPSET)], ir_version=8)


@pytest.mark.parametrize("name", sorted({row[0] for row in TRANSLATED}))
def test_it_gives_the_values_of_jax(name):
    for _, function, *inputs in (row for row in TRANSLATED if row[0] == name):
        traced = jax.make_jaxpr(function)(*inputs)
        # JAX 0.7 builds these two from other operations.
        assert f"= {name}" in str(traced) or name in ("stack", "unstack")
        session = onnxruntime.InferenceSession(translated(traced, inputs).SerializeToString())
        found = session.run(None, {f"in{i}": np.asarray(x) for i, x in enumerate(inputs)})
        for ours, expected in zip(found, jax.tree.leaves(jax.jit(function)(*inputs)), strict=True):
            np.testing.assert_allclose(ours, np.asarray(expected), rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize("row", REFUSED, ids=lambda row: row[0])
def test_any_other_form_is_refused_by_name(row):
    name, function, *inputs = row
    with pytest.raises(UserError, match=f"operation '{name}'"):
        translated(jax.make_jaxpr(function)(*inputs), inputs)


def test_the_table_covers_every_rule():
    assert {row[0] for row in TRANSLATED} == {*OPERATORS, *graph._CALLS, *graph._UNCHANGED, "cond", "scan"}
