"""RD-VAE (eqs. 4 to 6), on which RD-CFA builds: a variational autoencoder with a Gaussian for each class."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int
from ml_collections import ConfigDict

from anomaly_jax.parallel import devices
from anomaly_jax.training.loop import Epoch, Loop
from rdcfa_jax.losses import distribution_repulsion, supervised_kld


class Outputs(NamedTuple):
    x_hat: Float[Array, "n d"]
    mean: Float[Array, "n m"]
    log_variance: Float[Array, "n m"]
    class_means: Float[Array, "classes m"]


class RdVae(nn.Module):
    """One hidden layer on each side, for flattened images from 0 to 1."""

    classes: int
    hidden: int
    latent: int

    @nn.compact
    def __call__(self, x: Float[Array, "n d"], noise: Float[Array, "n m"] | float = 0.0) -> Outputs:
        encoded = nn.Dense(2 * self.latent)(nn.relu(nn.Dense(self.hidden)(x)))
        mean, log_variance = jnp.split(encoded, 2, axis=-1)
        z = mean + jnp.exp(log_variance / 2) * noise
        x_hat = nn.sigmoid(nn.Dense(x.shape[-1])(nn.relu(nn.Dense(self.hidden)(z))))
        class_means = self.param("class_means", nn.initializers.orthogonal(), (self.classes, self.latent))
        return Outputs(x_hat, mean, log_variance, class_means)


def loss_terms(out: Outputs, x: Array, labels: Int[Array, " n"], rho: float) -> dict[str, Float[Array, " n"]]:
    """The terms of eq. 6 for each sample. Eq. 5 is taken over the classes, and so is the same for all."""
    return {
        "reconstruction": ((x - out.x_hat) ** 2).sum(axis=-1),
        "kld": supervised_kld(out.mean, out.log_variance, out.class_means[labels]),
        "class_repulsion": jnp.full(len(x), distribution_repulsion(out.class_means, rho)),
    }


def _step(
    model: RdVae, config: ConfigDict, state: Any, epoch: Array, batch: Any, real: Array
) -> tuple[Any, Any]:
    params, moments = state
    x, labels, numbers = batch
    loss = config.loss
    key = jax.random.fold_in(jax.random.key(config.seed), epoch)
    shares = real / devices.psum(real.sum())
    noise = jax.vmap(lambda number: jax.random.normal(jax.random.fold_in(key, number), (model.latent,)))(
        numbers
    )

    def objective(params: Any) -> tuple[Array, dict[str, Array]]:
        out: Any = model.apply(params, x, noise)
        terms = {name: (shares * term).sum() for name, term in loss_terms(out, x, labels, loss.rho).items()}
        return terms["reconstruction"] + loss.alpha_kl * terms["kld"] + loss.alpha_dr * terms[
            "class_repulsion"
        ], terms

    gradients, terms = devices.psum(jax.grad(objective, has_aux=True)(params))
    updates, moments = optax.adam(config.learning_rate).update(gradients, moments)
    return (optax.apply_updates(params, updates), moments), terms


def fit_vae(
    config: ConfigDict, x: Float[np.ndarray, "n d"], labels: Int[np.ndarray, " n"], checkpoints: Path | None
) -> tuple[RdVae, Any]:
    """The model, and its parameters after the last epoch."""
    model = RdVae(int(labels.max()) + 1, config.hidden, config.latent)
    params = model.init(jax.random.key(config.seed), x[:1])
    step = devices.pmap(partial(_step, model, config))
    loop = Loop(
        lambda indices: (x[indices], labels[indices], indices), len(x), config.batch_size, config.seed
    )
    start = params, optax.adam(config.learning_rate).init(params)
    return model, loop.run(start, lambda number, _: Epoch(step, number), config.num_epochs, checkpoints, 60)[
        0
    ]
