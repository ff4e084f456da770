"""The pure train step of RD-CFA."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int
from ml_collections import ConfigDict

from anomaly_jax.parallel import devices
from rdcfa_jax import losses
from rdcfa_jax.learned import stagewise
from rdcfa_jax.learned.distances import Patches, nearest_distances
from rdcfa_jax.learned.stagewise import Stages
from rdcfa_jax.learned.state import DenseParams, MemoryBank, Params

Terms = dict[str, Array]
"""The terms of the loss, by name."""


class TrainState(NamedTuple):
    params: Params
    optimiser: optax.OptState


class Batch(NamedTuple):
    stages: Sequence[Float[Array | np.ndarray, "n _h _w _c"]]
    labels: Int[Array | np.ndarray, " n"]


class _Layers(NamedTuple):
    """The parameters in the form that the losses use. It is computed once for a whole batch."""

    phi: DenseParams
    q_after_phi: DenseParams | None
    class_means: Array | None
    radius: Array | None


class _Moments(NamedTuple):
    """All that eq. 7 needs to know about the descriptors of an image."""

    mean: Float[Array, "... d"]
    spread: Float[Array, "..."]


def optimiser(config: ConfigDict) -> optax.GradientTransformation:
    """AdamW with AMSGrad, and a separate learning rate for φ."""
    return optax.chain(
        optax.scale_by_amsgrad(),
        optax.add_decayed_weights(config.weight_decay),
        optax.multi_transform(
            {
                "descriptor": optax.scale_by_learning_rate(config.descriptor.learning_rate),
                "rest": optax.scale_by_learning_rate(config.learning_rate),
            },
            lambda params: {name: name if name == "descriptor" else "rest" for name in params},
        ),
    )


def _layers(params: Params) -> _Layers:
    q = stagewise.q_after_phi(params) if "discriminator" in params else None
    return _Layers(params["descriptor"], q, params.get("class_means"), params.get("radius"))


def _image_terms(
    config: ConfigDict, dtype: str, layers: _Layers, bank: MemoryBank, stages: Stages, label: Array
) -> tuple[Terms, _Moments]:
    """Eqs. 1, 2 and 8 averaged over the patches of one image, and the moments for eq. 7."""
    loss = config.loss
    inputs = stagewise.centred_inputs(stages, bank.origin)
    products = stagewise.stage_products(layers.phi["kernel"], inputs, dtype)
    offset = stagewise.dense(layers.phi, bank.origin) - bank.phi_mean
    # Upsampling does not change a constant, so the offset is added to the smallest grid.
    phi = stagewise.sum_stages([*products[:-1], products[-1] + offset])

    kld, extra = jnp.zeros(()), jnp.zeros((len(phi), 0))
    if layers.q_after_phi is not None and layers.class_means is not None:
        gaussians = stagewise.patch_gaussians(layers.q_after_phi, inputs, bank.origin, dtype)
        kld = losses.supervised_kld(gaussians.mean, gaussians.log_variance, layers.class_means[label]).mean()
        if config.bank.extra_features:
            extra = gaussians.extra_features() - bank.extra_mean

    # While r² ≤ α, eq. 2 is zero for all distances, so its hard negatives need not be searched for.
    repels = loss.learn_radius or loss.radius**2 > loss.alpha
    neighbours = loss.k + loss.j if repels else loss.k
    patches = Patches(inputs, products, offset, phi, extra)
    distances = nearest_distances(layers.phi, patches, bank, k=neighbours, dtype=dtype)
    radius = loss.radius if layers.radius is None else layers.radius[0]
    attraction = losses.attraction_loss(distances[:, : loss.k], radius).mean()
    repulsion = jnp.zeros(())
    if repels:
        repulsion = losses.repulsion_loss(distances[:, loss.k :], radius, loss.alpha).mean()

    centre = phi.mean(axis=0)
    moments = _Moments(centre + bank.phi_mean, (phi**2).sum(axis=-1).mean() - (centre**2).sum())
    return {"attraction": attraction, "repulsion": repulsion, "kld": kld}, moments


def _total_loss(loss: ConfigDict, terms: Terms) -> Array:
    """Eq. 10. It is linear, so it can be computed in parts: a missing term counts as zero."""
    zero = jnp.zeros(())
    cfa = (terms.get("attraction", zero) + terms.get("repulsion", zero)) / loss.nu
    kld, class_repulsion = terms.get("kld", zero), terms.get("class_repulsion", zero)
    return losses.rd_cfa_loss(cfa, kld, class_repulsion, loss.alpha_kl, loss.alpha_dr)


def _class_repulsion(loss: ConfigDict, class_means: Array, moments: _Moments, weights: Array) -> Array:
    """Eq. 9, or eq. 5, over the pairs of images in a batch. Pairs with padding count for nothing."""
    if loss.dissimilarity:
        # Padding is replaced by the first image, so that it changes neither extreme that scales eq. 7.
        images = jnp.where(weights > 0, jnp.arange(len(weights)), 0)
        pair_weights = losses.dissimilarity_from_moments(moments.mean[images], moments.spread[images])
    else:
        pair_weights = 1 - jnp.eye(len(weights))
    return losses.distribution_repulsion(class_means, loss.rho, pair_weights * weights[:, None] * weights)


def train_step(
    state: TrainState,
    banks: MemoryBank,
    batch: Batch,
    weights: Float[Array, " n"],
    *,
    config: ConfigDict,
    dtype: str,
) -> tuple[TrainState, Terms]:
    """Makes one update. It runs inside `devices.pmap`.

    Args:
        state: the parameters and the optimiser's state.
        banks: the bank of each class, stacked on a first axis, whose length is 1 if they share a bank.
        batch: this device's part of the batch.
        weights: 1 for an image, and 0 for padding.
        config: the settings of the losses and the optimiser.
        dtype: the precision of matrix products.

    Returns:
        The next state, and the loss with its terms, over all devices.
    """
    loss = config.loss
    image_count = devices.psum(weights.sum())
    _, height, width, _ = batch.stages[0].shape
    layers, to_params_gradient = jax.vjp(_layers, state.params)

    def image_loss(layers: _Layers, image: Batch, weight: Array) -> tuple[Array, tuple[Terms, _Moments]]:
        label = jnp.asarray(image.labels)
        bank = jax.tree.map(lambda x: x[label if config.bank.per_class else 0], banks)
        terms, moments = _image_terms(config, dtype, layers, bank, image.stages, label)
        if loss.kld_reduction == "sum":
            terms["kld"] *= image_count * (height * width)
        shares = {name: value * weight / image_count for name, value in terms.items()}
        return _total_loss(loss, shares), (shares, moments)

    def add_image(total: _Layers, item: tuple[Batch, Array]) -> tuple[_Layers, tuple[Terms, _Moments]]:
        gradient, results = jax.grad(image_loss, has_aux=True)(layers, *item)
        return optax.tree.add(total, gradient), results

    # One image at a time, so that the memory does not grow with the batch.
    gradient, per_image = jax.lax.scan(add_image, optax.tree.zeros_like(layers), (batch, weights))
    shares, moments = per_image
    gradient, terms = devices.psum((gradient, jax.tree.map(jnp.sum, shares)))

    if config.discriminator.enabled:
        labels, all_moments, all_weights = devices.all_gather((batch.labels, moments, weights))

        def batch_loss(class_means: Array) -> tuple[Array, Array]:
            value = _class_repulsion(loss, class_means[labels], all_moments, all_weights)
            return _total_loss(loss, {"class_repulsion": value}), value

        means_gradient, terms["class_repulsion"] = jax.grad(batch_loss, has_aux=True)(layers.class_means)
        gradient = gradient._replace(class_means=gradient.class_means + means_gradient)

    [params_gradient] = to_params_gradient(gradient)
    updates, optimiser_state = optimiser(config).update(params_gradient, state.optimiser, state.params)
    params = cast(Params, optax.apply_updates(state.params, updates))
    return TrainState(params, optimiser_state), {"loss": _total_loss(loss, terms), **terms}
