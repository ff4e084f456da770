import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cman_jax.losses import autoregression_loss, entropy_loss, reconstruction_loss
from tests.support import python


def test_reconstruction_is_summed_over_each_sample():
    x = jnp.arange(8.0).reshape(2, 2, 2)
    assert reconstruction_loss(x, 0 * x).tolist() == [14, 126]
    assert reconstruction_loss(x, 0 * x, axis=-1).tolist() == [[1, 13], [41, 85]]
    assert jax.vmap(reconstruction_loss)(x[0], 0 * x[0]).tolist() == [1, 13]


def test_autoregression_picks_the_bin_of_each_value():
    odds = np.array([[0.1, 0.2, 0.3, 0.4]] * 4)
    loss = autoregression_loss(jnp.log(7 * odds), jnp.array([0.0, 0.25, 0.74, 1.0]))
    assert loss == pytest.approx(-np.log(0.1 * 0.2 * 0.3 * 0.4), rel=1e-5)


def test_autoregression_keeps_leading_axes_and_sends_no_gradient_through_the_bin():
    logits, z = jnp.ones((2, 3, 4, 5)), jnp.full((2, 3, 4), 0.5)
    assert jax.jit(autoregression_loss)(logits, z).shape == (2, 3)
    by_logits, by_z = jax.grad(lambda *args: autoregression_loss(*args).sum(), (0, 1))(logits, z)
    assert not by_z.any()
    np.testing.assert_allclose(by_logits[0, 0, 0], [0.2, 0.2, -0.8, 0.2, 0.2], atol=1e-6)


def test_entropy_has_a_finite_gradient_at_dropped_slots():
    weights = jnp.array([[1.0, 0, 0, 0], [0.25] * 4])
    np.testing.assert_allclose(entropy_loss(weights), [0, np.log(4)], atol=1e-6)
    assert jax.grad(entropy_loss)(weights[0]).tolist() == [-1, 0, 0, 0]


def test_the_losses_are_light_to_import():
    code = "import sys, cman_jax.losses; print({'flax', 'PIL', 'sklearn', 'anomaly_jax'} & set(sys.modules))"
    assert python("-c", code).strip() == "set()"
