"""The patch descriptor φ and the discriminator Q.

Both are affine, and so commute with upsampling. They are applied to each stage of the backbone at
that stage's own size, and the stages are only then brought to the finest grid and summed.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from anomaly_jax.ops.precision import contract, matmul
from anomaly_jax.ops.resample import sum_pyramid

Params = dict[str, Any]
Stages = Sequence[Any]
"""One image's feature grids of (height, width, channels), the finest first."""


class Affine(NamedTuple):
    """A map of a patch's two coordinates and its features from every stage, in that order."""

    kernel: Float[Array, "i o"]
    bias: Float[Array, " o"]

    def __call__(self, inputs: Float[Array, "... i"]) -> Float[Array, "... o"]:
        return contract("...i,io->...o", inputs, self.kernel) + self.bias

    def split(self, widths: Sequence[int]) -> list[Array]:
        """The rows of the kernel that each stage multiplies."""
        return jnp.split(self.kernel, np.cumsum(widths)[:-1])

    def parts(self, inputs: Stages, dtype: str) -> list[Array]:
        """What each stage adds to the output, at that stage's size."""
        kernels = self.split([x.shape[-1] for x in inputs])
        return [matmul(x, kernel, dtype) for x, kernel in zip(inputs, kernels, strict=True)]


def init_params(key: Array, features: int, width: int, latent: int, classes: int) -> Params:
    """φ from `features` channels to `width`, and Q with its class means unless `latent` is 0."""

    def affine(key: Array, inputs: int, outputs: int) -> dict[str, Array]:
        values = jax.random.uniform(key, (inputs + 1, outputs), minval=-1) / inputs**0.5
        return {"kernel": values[1:], "bias": values[0]}

    keys = jax.random.split(key, 3)
    params: Params = {"descriptor": affine(keys[0], 2 + features, width)}
    if latent:
        params["discriminator"] = affine(keys[1], width, 2 * latent)
        params["class_means"] = jax.nn.initializers.orthogonal()(keys[2], (classes, latent))
    return params


def descriptor(params: Params) -> Affine:
    """φ."""
    return Affine(**params["descriptor"])


def discriminator(params: Params) -> Affine:
    """Q after φ, as one map to the latent mean and log-variance side by side."""
    phi, q = descriptor(params), Affine(**params["discriminator"])
    return Affine(matmul(phi.kernel, q.kernel, "float32"), q(phi.bias))


def with_coordinates(stages: Stages) -> list[Array]:
    """The inputs of φ, in float32: the finest stage gains two channels that run from -1 to 1."""
    height, width, _ = stages[0].shape
    grid = np.meshgrid(np.linspace(-1, 1, height), np.linspace(-1, 1, width), indexing="ij")
    first, *rest = (jnp.asarray(x, jnp.float32) for x in stages)
    return [jnp.concatenate([np.stack(grid, axis=-1).astype(np.float32), first], axis=-1), *rest]


def mean_input(stages: Stages) -> Float[Array, " i"]:
    """The input of φ, averaged over an image."""
    return jnp.concatenate([x.mean(axis=(0, 1)) for x in with_coordinates(stages)])


def centred_inputs(stages: Stages, origin: Float[Array, " i"]) -> list[Array]:
    """The inputs of φ less a typical input, which leaves the digits that matter to a rounded product."""
    inputs = with_coordinates(stages)
    origins = jnp.split(origin, np.cumsum([x.shape[-1] for x in inputs])[:-1])
    return [x - part for x, part in zip(inputs, origins, strict=True)]


def merge(parts: Stages) -> Float[Array, "t d"]:
    """The sum of grids upsampled to the first one's size, with a row per patch."""
    return sum_pyramid(parts).reshape(-1, parts[0].shape[-1])


def latents(q: Affine, inputs: Stages, origin: Array, dtype: str) -> tuple[Array, Array]:
    """Each patch's latent mean and log-variance, from inputs that were centred on `origin`."""
    mean, log_variance = jnp.split(merge(q.parts(inputs, dtype)) + q(origin), 2, axis=-1)
    return mean, log_variance


def extra_features(mean: Float[Array, "t m"], log_variance: Float[Array, "t m"]) -> Float[Array, "t 2m"]:
    """[μ, Σ], which RD-CFA appends to φ in the bank and in every query."""
    return jnp.concatenate([mean, jnp.exp(log_variance)], axis=-1)
