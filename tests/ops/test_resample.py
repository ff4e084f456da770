import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from anomaly_jax.ops.precision import matmul
from anomaly_jax.ops.resample import blur_matrix, cubic_matrix, sum_pyramid

RANDOM = np.random.default_rng(0)


def test_pyramid_and_its_gradient_equal_plain_upsampling():
    grids = [RANDOM.normal(size=(h, w, 3)).astype("f4") for h, w in ((8, 12), (4, 6), (8, 12), (2, 3))]

    def plain(grids):
        return sum(jax.image.resize(x, (8, 12, 3), "linear") for x in grids)

    np.testing.assert_allclose(sum_pyramid(grids), plain(grids), atol=1e-5)
    fast, slow = (jax.grad(lambda x, f=f: jnp.sin(f(x)).sum())(grids) for f in (sum_pyramid, plain))
    for a, b in zip(fast, slow, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4)


def test_antialiased_cubic_equals_pillow():
    image = RANDOM.random((37, 37), "f4")
    expected = Image.fromarray(image).resize((50, 16), Image.Resampling.BICUBIC)
    result = cubic_matrix(37, 16, True) @ image @ cubic_matrix(37, 50, True).T
    np.testing.assert_allclose(result, expected, atol=1e-5)


def test_blur_keeps_a_constant_up_to_the_edge():
    np.testing.assert_allclose(blur_matrix(20, 4.0) @ np.ones(20), 1)


def test_matmul_gradient():
    x, kernel = RANDOM.normal(size=(2, 3, 4)).astype("f4"), RANDOM.normal(size=(4, 5)).astype("f4")
    result = jax.grad(lambda x, k: matmul(x, k, "float32").sum(), (0, 1))(x, kernel)
    np.testing.assert_allclose(result[0], np.broadcast_to(kernel.sum(1), x.shape), atol=1e-5)
    np.testing.assert_allclose(result[1], np.broadcast_to(x.sum((0, 1))[:, None], (4, 5)), atol=1e-5)
