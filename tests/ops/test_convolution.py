import jax
import numpy as np
import pytest

from anomaly_jax.ops.convolution import conv2d_same


@pytest.mark.parametrize(
    ("padding", "shape"), [((1, 1), (6, 40, 35)), ((2, 2), (3, 4, 7)), ((1, 0), (2, 5, 3))]
)
def test_the_fast_form_has_the_native_values_and_gradients(padding, shape):
    # Small whole numbers are exact in bfloat16.
    random, side = np.random.default_rng(0), sum(padding) + 1
    x, kernel, cotangent = (
        random.integers(-3, 4, size).astype(np.float32)
        for size in ((*shape, 3), (side, side, 3, 4), (*shape, 4))
    )

    def run(dtype):
        y, backward = jax.vjp(lambda *args: conv2d_same(*args, padding, dtype), x, kernel)
        return y, *backward(cotangent)

    for fast, native in zip(
        *(jax.jit(run, static_argnums=0)(t) for t in ("bfloat16", "float32")), strict=True
    ):
        np.testing.assert_array_equal(fast, native)
