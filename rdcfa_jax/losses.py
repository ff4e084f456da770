"""The losses of RD-CFA, as pure functions that leave leading axes unreduced."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

__all__ = [
    "attraction_loss",
    "cfa_loss",
    "dissimilarity_from_moments",
    "dissimilarity_matrix",
    "distribution_repulsion",
    "rd_cfa_loss",
    "repulsion_loss",
    "supervised_kld",
]


def attraction_loss(distances: Float[Array, "... k"], radius: float | Array) -> Float[Array, "..."]:
    """How far a patch lies outside the spheres of its nearest centres (eq. 1).

    Args:
        distances: squared distances to the k nearest centres.
        radius: the radius of each sphere.

    Returns:
        The loss of each patch.

    >>> attraction_loss(jnp.array([0.5, 3.0]), radius=1.0).item()
    1.0
    """
    return jax.nn.relu(distances - radius**2).mean(axis=-1)


def repulsion_loss(
    distances: Float[Array, "... j"], radius: float | Array, alpha: float
) -> Float[Array, "..."]:
    """How far a patch lies inside the spheres of its hard negatives (eq. 2).

    Args:
        distances: squared distances to the j centres that follow the k nearest.
        radius: the radius of each sphere.
        alpha: a margin: a patch may lie this far inside a sphere, in squared distance, at no cost.

    Returns:
        The loss of each patch.

    >>> repulsion_loss(jnp.array([1.0, 9.0]), radius=2.0, alpha=0.5).item()
    1.25
    """
    return jax.nn.relu(radius**2 - distances - alpha).mean(axis=-1)


def cfa_loss(
    distances: Float[Array, "... n"], k: int, radius: float | Array, alpha: float
) -> Float[Array, "..."]:
    """Attraction to the k nearest centres plus repulsion from the rest (eq. 3).

    Args:
        distances: squared distances to the k + j nearest centres, in ascending order.
        k: how many of them attract. The other j repel.
        radius: the radius of each sphere.
        alpha: the margin of `repulsion_loss`.

    Returns:
        The loss of each patch.

    >>> cfa_loss(jnp.array([1.0, 2.0]), k=1, radius=2.0, alpha=0.5).item()
    1.5
    """
    return attraction_loss(distances[..., :k], radius) + repulsion_loss(distances[..., k:], radius, alpha)


def supervised_kld(
    mean: Float[Array, "... m"], log_variance: Float[Array, "... m"], class_mean: Float[Array, "... m"]
) -> Float[Array, "..."]:
    """How far a diagonal Gaussian is from the unit Gaussian of its class (eqs. 4 and 8).

    Args:
        mean: the mean of the Gaussian.
        log_variance: the logarithm of its variance in each dimension.
        class_mean: the mean of its class.

    Returns:
        Twice the Kullback-Leibler divergence, as in the paper, for each Gaussian.

    >>> supervised_kld(jnp.array([1.0, 2.0]), jnp.zeros(2), class_mean=jnp.array([1.0, 0.0])).item()
    4.0
    """
    return ((mean - class_mean) ** 2 + jnp.exp(log_variance) - log_variance - 1).sum(axis=-1)


def _squared_distances(points: Float[Array, "... n d"]) -> Float[Array, "... n n"]:
    return ((points[..., :, None, :] - points[..., None, :, :]) ** 2).sum(axis=-1)


def dissimilarity_from_moments(
    means: Float[Array, "... n d"], spreads: Float[Array, "... n"]
) -> Float[Array, "... n n"]:
    """The same as `dissimilarity_matrix` (eq. 7), from two moments of each image instead of all its patches.

    Args:
        means: the mean patch of each image.
        spreads: the mean squared distance from an image's patches to its mean patch.

    Returns:
        A value from 0 to 1 for each pair of images.
    """
    distances = _squared_distances(means) + spreads[..., :, None] + spreads[..., None, :]
    excess = distances - distances.min(axis=(-2, -1), keepdims=True)
    span = excess.max(axis=(-2, -1), keepdims=True)
    return excess / jnp.where(span > 0, span, 1)


def dissimilarity_matrix(features: Float[Array, "... n t d"]) -> Float[Array, "... n n"]:
    """The mean squared distance between the patches of each pair of images, scaled to [0, 1] (eq. 7).

    Args:
        features: the t patches of each of n images.

    Returns:
        A value for each pair of images. All are zero if all pairs are equally far apart, as in a
        batch of one.

    >>> dissimilarity_matrix(jnp.array([[[0.0]], [[1.0]], [[2.0]]]))[0].tolist()
    [0.0, 0.25, 1.0]
    """
    return dissimilarity_from_moments(features.mean(axis=-2), features.var(axis=-2).sum(axis=-1))


def distribution_repulsion(
    class_means: Float[Array, "... n m"], rho: float, dissimilarity: Float[Array, "... n n"] | None = None
) -> Float[Array, "..."]:
    """How much closer than rho the class means are, over all ordered pairs (eqs. 5 and 9).

    Args:
        class_means: the mean of each sample's class.
        rho: the squared distance beyond which means stop repelling.
        dissimilarity: the weight of each pair (eq. 9). Without it, every pair of different
            samples has a weight of 1 (eq. 5).

    Returns:
        The sum over the pairs, divided by rho.

    >>> distribution_repulsion(jnp.array([[0.0], [1.0]]), rho=2.0).item()
    1.0
    """
    if dissimilarity is None:
        dissimilarity = 1 - jnp.eye(class_means.shape[-2])
    shortfall = jax.nn.relu(dissimilarity * (rho - _squared_distances(class_means)))
    return (shortfall**2).sum(axis=(-2, -1)) / rho


def rd_cfa_loss(
    cfa: Float[Array, "..."],
    kld: Float[Array, "..."],
    repulsion: Float[Array, "..."],
    alpha_kl: float,
    alpha_dr: float,
) -> Float[Array, "..."]:
    """The total loss (eq. 10).

    Args:
        cfa: `cfa_loss` (eq. 3), reduced over the patches.
        kld: `supervised_kld` (eq. 8), reduced over the patches.
        repulsion: `distribution_repulsion` (eq. 9).
        alpha_kl: the weight of `kld`.
        alpha_dr: the weight of `repulsion`.

    Returns:
        The weighted sum.

    >>> rd_cfa_loss(jnp.array(1.0), jnp.array(2.0), jnp.array(4.0), alpha_kl=0.5, alpha_dr=0.25).item()
    3.0
    """
    return alpha_kl * kld + alpha_dr * repulsion + cfa
