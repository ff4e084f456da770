"""RD-CFA's network as the paper describes it, in Flax.

These modules define the model and its parameters. `rdcfa_jax.learned` computes the same values from
the same parameters, in an order that is faster and needs less memory.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

__all__ = ["Discriminator", "Gaussian", "Outputs", "PatchDescriptor", "RdCfa"]


def _linear_layer(inputs: int, outputs: int) -> nn.Dense:
    """A dense layer that starts as in PyTorch, which CFA's code uses: uniform within ±1/√inputs."""
    uniform = partial(jax.random.uniform, minval=-(inputs**-0.5), maxval=inputs**-0.5)
    return nn.Dense(outputs, kernel_init=uniform, bias_init=uniform, precision="highest")


def patch_coordinates(height: int, width: int) -> Float[np.ndarray, "height width 2"]:
    """The row and the column of each patch, each scaled to run from -1 to 1."""
    rows, columns = np.meshgrid(np.linspace(-1, 1, height), np.linspace(-1, 1, width), indexing="ij")
    return np.stack([rows, columns], axis=-1).astype(np.float32)


class PatchDescriptor(nn.Module):
    """φ of eqs. 1 and 2: a 1×1 convolution over a patch's coordinates and its features (CoordConv).

    Attributes:
        features: the length of a descriptor.
    """

    features: int

    @nn.compact
    def __call__(self, stages: Sequence[Float[Array, "n _h _w _c"]]) -> Float[Array, "n t d"]:
        """Describes every patch.

        Args:
            stages: the feature grids of a frozen backbone, the finest first. The others are
                upsampled to its size.

        Returns:
            A descriptor for each of the t patches of the finest grid, row by row.
        """
        n, height, width, _ = stages[0].shape
        coordinates = jnp.broadcast_to(patch_coordinates(height, width), (n, height, width, 2))
        grids = [jax.image.resize(x, (n, height, width, x.shape[-1]), "bilinear") for x in stages]
        patches = jnp.concatenate([coordinates, *grids], axis=-1).reshape(n, height * width, -1)
        layer = _linear_layer(patches.shape[-1], self.features)
        nn.share_scope(self, layer)  # the parameters are `kernel` and `bias`, with no level between
        return layer(patches)


class Gaussian(NamedTuple):
    """A diagonal Gaussian in the latent space: μ, and the logarithm of Σ's diagonal."""

    mean: Float[Array, "... m"]
    log_variance: Float[Array, "... m"]

    def extra_features(self) -> Float[Array, "... 2m"]:
        """[μ, Σ], which RD-CFA appends to φ in the memory bank and in every query."""
        return jnp.concatenate([self.mean, jnp.exp(self.log_variance)], axis=-1)


class Discriminator(nn.Module):
    """Q of eq. 8: maps a descriptor to a Gaussian, which training moves towards that of its class.

    Attributes:
        latent: the number of dimensions of the Gaussian.
    """

    latent: int

    @nn.compact
    def __call__(self, phi: Float[Array, "... d"]) -> Gaussian:
        """Places descriptors in the latent space.

        Args:
            phi: the output of `PatchDescriptor`.

        Returns:
            A Gaussian for each descriptor.
        """
        layer = _linear_layer(phi.shape[-1], 2 * self.latent)
        nn.share_scope(self, layer)
        return Gaussian(*jnp.split(layer(phi), 2, axis=-1))


class Outputs(NamedTuple):
    """What `RdCfa` gives to the losses. A part that the model does not have is None."""

    query: Float[Array, "n t q"]
    """What the memory bank stores and is searched with (eqs. 1 to 3): [φ, μ, Σ], or φ alone."""
    phi: Float[Array, "n t d"]
    """The descriptors, from which eq. 7 measures how different two images are."""
    gaussian: Gaussian | None
    """Q(φ) of each patch (eq. 8)."""
    class_means: Float[Array, "classes m"] | None
    """The centre of each class in the latent space (eqs. 8 and 9)."""
    radius: Float[Array, ""] | None
    """r of eqs. 1 and 2, if it is learnt."""


class RdCfa(nn.Module):
    """Everything that RD-CFA trains. The backbone is frozen and the memory bank is data, so both are outside.

    Attributes:
        features: the length of a descriptor.
        classes: the number of product classes.
        latent: the number of dimensions of Q's Gaussians. With None, there is no Q, which is plain CFA.
        extra_features: whether the query is [φ, μ, Σ] rather than φ. It has no effect without Q.
        initial_radius: makes the radius a parameter that starts at this value.
    """

    features: int
    classes: int
    latent: int | None = 50
    extra_features: bool = True
    initial_radius: float | None = None

    @nn.compact
    def __call__(self, stages: Sequence[Float[Array, "n _h _w _c"]]) -> Outputs:
        """Runs φ and Q on a batch of images.

        Args:
            stages: the feature grids of a frozen backbone, the finest first.

        Returns:
            The inputs of the losses in `rdcfa_jax.losses`.
        """
        phi = PatchDescriptor(self.features, name="descriptor")(stages)
        radius = None
        if self.initial_radius is not None:
            radius = self.param("radius", nn.initializers.constant(self.initial_radius), (1,))[0]
        if self.latent is None:
            return Outputs(query=phi, phi=phi, gaussian=None, class_means=None, radius=radius)

        gaussian = Discriminator(self.latent, name="discriminator")(phi)
        class_means = self.param("class_means", nn.initializers.orthogonal(), (self.classes, self.latent))
        query = jnp.concatenate([phi, gaussian.extra_features()], axis=-1) if self.extra_features else phi
        return Outputs(query=query, phi=phi, gaussian=gaussian, class_means=class_means, radius=radius)
