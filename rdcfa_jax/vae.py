"""RD-VAE (eqs. 4 to 6), on which RD-CFA builds: a variational autoencoder with a Gaussian for each class."""

from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.typing import VariableDict
from jaxtyping import Array, Float, Int
from ml_collections import ConfigDict

from anomaly_jax.parallel import devices
from anomaly_jax.training.loop import Epoch, Loop
from rdcfa_jax.losses import distribution_repulsion, supervised_kld


class Outputs(NamedTuple):
    """What `RdVae` gives to the losses."""

    x_hat: Float[Array, "n d"]
    mean: Float[Array, "n m"]
    log_variance: Float[Array, "n m"]
    class_means: Float[Array, "classes m"]


class RdVae(nn.Module):
    """An encoder and a decoder with one hidden layer each.

    Attributes:
        classes: the number of classes.
        hidden: the width of each hidden layer.
        latent: the number of dimensions of the latent space.
    """

    classes: int
    hidden: int
    latent: int

    @nn.compact
    def __call__(self, x: Float[Array, "n d"], noise: Float[Array, "n m"] | float = 0.0) -> Outputs:
        """Encodes and decodes a batch.

        Args:
            x: flattened images, with values from 0 to 1.
            noise: standard normal noise that samples the latent code. With 0, the mean is decoded.

        Returns:
            The reconstruction, the Gaussian of each image, and the mean of each class.
        """
        encoded = nn.Dense(2 * self.latent)(nn.relu(nn.Dense(self.hidden)(x)))
        mean, log_variance = jnp.split(encoded, 2, axis=-1)
        z = mean + jnp.exp(log_variance / 2) * noise
        x_hat = nn.sigmoid(nn.Dense(x.shape[-1])(nn.relu(nn.Dense(self.hidden)(z))))
        class_means = self.param("class_means", nn.initializers.orthogonal(), (self.classes, self.latent))
        return Outputs(x_hat, mean, log_variance, class_means)


def loss_terms(out: Outputs, x: Array, labels: Int[Array, " n"], rho: float) -> dict[str, Float[Array, " n"]]:
    """The terms of eq. 6.

    Args:
        out: the model's outputs for `x`.
        x: flattened images.
        labels: the index of each image's class.
        rho: the squared distance beyond which class means stop repelling each other.

    Returns:
        Each term for each image. Eq. 5 is taken over the classes, so it is the same for all images.
    """
    return {
        "reconstruction": ((x - out.x_hat) ** 2).sum(axis=-1),
        "kld": supervised_kld(out.mean, out.log_variance, out.class_means[labels]),
        "class_repulsion": jnp.full(len(x), distribution_repulsion(out.class_means, rho)),
    }


class _TrainState(NamedTuple):
    variables: VariableDict
    optimiser: optax.OptState


class _Batch(NamedTuple):
    x: Float[np.ndarray, "n d"]
    labels: Int[np.ndarray, " n"]
    indices: Int[np.ndarray, " n"]
    """Each image's index in the data set. It decides the image's noise, whichever device gets it."""


def _train_step(
    state: _TrainState, epoch: Array, batch: _Batch, weights: Array, *, model: RdVae, config: ConfigDict
) -> tuple[_TrainState, dict[str, Array]]:
    loss = config.loss
    epoch_key = jax.random.fold_in(jax.random.key(config.seed), epoch)
    shares = weights / devices.psum(weights.sum())

    def draw_noise(index: Array) -> Array:
        return jax.random.normal(jax.random.fold_in(epoch_key, index), (model.latent,))

    x, labels = jnp.asarray(batch.x), jnp.asarray(batch.labels)
    noise = jax.vmap(draw_noise)(jnp.asarray(batch.indices))

    def objective(variables: VariableDict) -> tuple[Array, dict[str, Array]]:
        out = cast(Outputs, model.apply(variables, x, noise))
        terms = {name: (shares * term).sum() for name, term in loss_terms(out, x, labels, loss.rho).items()}
        kld, class_repulsion = loss.alpha_kl * terms["kld"], loss.alpha_dr * terms["class_repulsion"]
        return terms["reconstruction"] + kld + class_repulsion, terms

    gradients, terms = devices.psum(jax.grad(objective, has_aux=True)(state.variables))
    updates, optimiser_state = optax.adam(config.learning_rate).update(gradients, state.optimiser)
    variables = cast(VariableDict, optax.apply_updates(state.variables, updates))
    return _TrainState(variables, optimiser_state), terms


def fit_vae(
    config: ConfigDict, x: Float[np.ndarray, "n d"], labels: Int[np.ndarray, " n"], checkpoints: Path | None
) -> tuple[RdVae, VariableDict]:
    """Trains an RD-VAE.

    Args:
        config: the settings of the `rd_vae` config.
        x: flattened images, with values from 0 to 1.
        labels: the index of each image's class.
        checkpoints: the folder to resume from and to save in, or None.

    Returns:
        The module, and its variables after the last epoch.
    """
    model = RdVae(classes=int(labels.max()) + 1, hidden=config.hidden, latent=config.latent)
    variables = model.init(jax.random.key(config.seed), x[:1])
    step = devices.pmap(partial(_train_step, model=model, config=config))

    def read_batch(indices: np.ndarray) -> _Batch:
        return _Batch(x[indices], labels[indices], indices)

    loop = Loop(read_batch, len(x), config.batch_size, seed=config.seed)
    start = _TrainState(variables, optax.adam(config.learning_rate).init(variables))
    state = loop.run(start, lambda epoch, _: Epoch(step, epoch), config.num_epochs, checkpoints, interval=60)
    return model, state.variables
