"""The pure train step of RD-CFA."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int
from ml_collections import ConfigDict

from anomaly_jax.ops.precision import contract
from anomaly_jax.parallel import devices
from anomaly_jax.search import Found
from rdcfa_jax import losses
from rdcfa_jax.learned import bank, network
from rdcfa_jax.learned.bank import Block
from rdcfa_jax.learned.network import Affine, Params, Stages


class State(NamedTuple):
    params: Params
    optimiser: Any


class Batch(NamedTuple):
    stages: Stages
    labels: Int[Array, " n"]


def optimiser(config: ConfigDict) -> optax.GradientTransformation:
    """AdamW with AMSGrad, and a learning rate of its own for φ."""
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


def _neighbours(
    phi: Affine, inputs: Stages, parts: Stages, offset: Array, extra: Array, block: Block, k: int, dtype: str
) -> Found:
    queries, rows = [], []
    for x, part, kernel in zip(inputs, parts, phi.split([x.shape[-1] for x in inputs]), strict=True):
        patches = x.shape[0] * x.shape[1]
        channels, width = kernel.shape
        # φ changes at every step, so folding it into the rows has to pay for itself on this one image.
        pays = channels * (width + patches) < patches * width
        queries.append(x if pays else part)
        rows.append(bank.fold(kernel, block.phi, dtype) if pays else block.phi)
    bias = block.norms - 2 * contract("nd,d->n", block.phi, offset)
    return bank.search(queries, extra, [*rows, block.extra], bias, k, dtype)


@jax.custom_vjp
def _distances(query: tuple[Array, Array], rows: tuple[Array, Array], found: Found) -> Float[Array, "t k"]:
    """The squared distances that the search has found, with a gradient for the query's φ and [μ, Σ]."""
    return jnp.maximum(found[0] + sum((z**2).sum(axis=-1, keepdims=True) for z in query), 0)


def _pull(saved: Any, cotangent: Float[Array, "t k"]) -> tuple[Any, None, None]:
    query, rows, indices = saved
    pulls = [
        2 * sum(g[:, None] * (z - centres[i]) for g, i in zip(cotangent.T, indices.T, strict=True))
        for z, centres in zip(query, rows, strict=True)
    ]
    return tuple(pulls), None, None


_distances.defvjp(lambda query, rows, found: (_distances(query, rows, found), (query, rows, found[1])), _pull)


class _Weights(NamedTuple):
    """The parameters in the form that the losses use."""

    phi: Affine
    q: Affine | None
    class_means: Array | None
    radius: Array | None


def _weights(params: Params) -> _Weights:
    q = network.discriminator(params) if "discriminator" in params else None
    return _Weights(network.descriptor(params), q, params.get("class_means"), params.get("radius"))


def _patch_terms(
    config: ConfigDict, dtype: str, weights: _Weights, block: Block, stages: Stages, label: Array
) -> tuple[dict[str, Array], tuple[Array, Array]]:
    """Eqs. 1, 2 and 8 averaged over one image, and the moments of its φ that eq. 7 needs."""
    loss, phi = config.loss, weights.phi
    inputs = network.centred_inputs(stages, block.origin)
    parts, offset = phi.parts(inputs, dtype), phi(block.origin) - block.phi_mean
    # Upsampling keeps a constant as it is, so the offset joins the smallest grid.
    z = network.merge([*parts[:-1], parts[-1] + offset])
    kld, extra = jnp.zeros(()), jnp.zeros((len(z), 0))
    if weights.q is not None and weights.class_means is not None:
        mean, log_variance = network.latents(weights.q, inputs, block.origin, dtype)
        kld = losses.supervised_kld(mean, log_variance, weights.class_means[label]).mean()
        if config.bank.extra_features:
            extra = network.extra_features(mean, log_variance) - block.extra_mean

    # Eq. 2 is zero whatever the distances while r² ≤ α, and its negatives then need no search.
    repels = loss.learn_radius or loss.radius**2 > loss.alpha
    frozen = jax.lax.stop_gradient((phi, inputs, parts, offset, extra))
    found = _neighbours(*frozen, block, loss.k + loss.j * repels, dtype)
    distances = _distances((z, extra), (block.phi, block.extra), found)
    radius = loss.radius if weights.radius is None else weights.radius[0]
    repulsion = losses.repulsion_loss(distances[:, loss.k :], radius, loss.alpha) if repels else jnp.zeros(1)
    attraction = losses.attraction_loss(distances[:, : loss.k], radius)
    centre = z.mean(axis=0)
    moments = centre + block.phi_mean, (z**2).sum(axis=-1).mean() - (centre**2).sum()
    return {"attraction": attraction.mean(), "repulsion": repulsion.mean(), "kld": kld}, moments


def _total(loss: ConfigDict, terms: dict[str, Array]) -> Array:
    """Eq. 10, which is linear, of whichever terms are given."""
    names = "attraction", "repulsion", "kld", "class_repulsion"
    attraction, repulsion, kld, class_repulsion = (terms.get(name, jnp.zeros(())) for name in names)
    cfa = (attraction + repulsion) / loss.nu
    return losses.rd_cfa_loss(cfa, kld, class_repulsion, loss.alpha_kl, loss.alpha_dr)


def _class_repulsion(loss: ConfigDict, means: Array, moments: tuple[Array, Array], real: Array) -> Array:
    # As copies of the first image, padding leaves the extremes that scale eq. 7 where they are.
    moments = jax.tree.map(lambda x: x[jnp.where(real > 0, jnp.arange(len(real)), 0)], moments)
    pairs = losses.dissimilarity_from_moments(*moments) if loss.dissimilarity else 1 - jnp.eye(len(real))
    return losses.distribution_repulsion(means, loss.rho, pairs * real[:, None] * real)


def train_step(
    config: ConfigDict, dtype: str, state: State, blocks: Block, batch: Batch, real: Float[Array, " n"]
) -> tuple[State, dict[str, Array]]:
    """One update from one device's share of a batch.

    Args:
        blocks: the whole bank, stacked.
        real: 1 for an image, and 0 for padding.
    """
    loss, count = config.loss, devices.psum(real.sum())
    patches = batch.stages[0].shape[1] * batch.stages[0].shape[2]
    weights, pull_back = jax.vjp(_weights, state.params)

    def image_loss(weights: _Weights, image: Batch, real: Array) -> tuple[Array, Any]:
        block = Block(*(x[image.labels if config.bank.per_class else 0] for x in blocks))
        terms, moments = _patch_terms(config, dtype, weights, block, *image)
        if loss.kld_reduction == "sum":
            terms["kld"] *= count * patches
        shares = {name: value * real / count for name, value in terms.items()}
        return _total(loss, shares), (shares, moments)

    def add_image(grads: _Weights, image: tuple[Batch, Array]) -> tuple[_Weights, Any]:
        more, results = jax.grad(image_loss, has_aux=True)(weights, *image)
        return optax.tree.add(grads, more), results

    # Image by image, the memory does not grow with the batch.
    grads, (shares, moments) = jax.lax.scan(add_image, optax.tree.zeros_like(weights), (batch, real))
    grads, terms = devices.psum((grads, jax.tree.map(jnp.sum, shares)))

    if config.discriminator.enabled:
        labels, moments, real = devices.all_gather((batch.labels, moments, real))

        def batch_loss(class_means: Array) -> tuple[Array, Array]:
            value = _class_repulsion(loss, class_means[labels], moments, real)
            return _total(loss, {"class_repulsion": value}), value

        more, terms["class_repulsion"] = jax.grad(batch_loss, has_aux=True)(weights.class_means)
        grads = grads._replace(class_means=grads.class_means + more)

    updates, moved = optimiser(config).update(pull_back(grads)[0], state.optimiser, state.params)
    params: Any = optax.apply_updates(state.params, updates)
    return State(params, moved), {"loss": _total(loss, terms), **terms}
