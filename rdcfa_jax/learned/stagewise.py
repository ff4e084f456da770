"""The layers of `rdcfa_jax.network`, applied to one stage of the backbone at a time.

φ and Q are affine, so they can be applied before upsampling instead of after it. Each stage is
multiplied by its own rows of the kernel while it is still small, and only the products are upsampled.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from anomaly_jax.ops.precision import contract, matmul
from anomaly_jax.ops.resample import sum_pyramid
from rdcfa_jax.learned.state import DenseParams, Params
from rdcfa_jax.network import Gaussian, patch_coordinates

Stages = Sequence[Float[Array | np.ndarray, "_h _w _c"]]
"""The feature grids of one image, the finest first."""


def dense(layer: DenseParams, inputs: Float[Array | np.ndarray, "... i"]) -> Float[Array, "... o"]:
    """Applies a dense layer in float32."""
    return contract("...i,io->...o", inputs, layer["kernel"]) + layer["bias"]


def split_by_stage(array: Float[Array, "i ..."], widths: Sequence[int]) -> list[Array]:
    """Splits a kernel or an input of φ into the rows that belong to each stage."""
    return jnp.split(array, np.cumsum(widths)[:-1])


def channels(stages: Stages) -> list[int]:
    """The number of channels of each stage."""
    return [grid.shape[-1] for grid in stages]


def stage_products(kernel: Float[Array, "i o"], inputs: Sequence[Array], dtype: str) -> list[Array]:
    """What each stage adds to a dense layer's output, at the size of that stage."""
    kernels = split_by_stage(kernel, channels(inputs))
    return [matmul(grid, rows, dtype) for grid, rows in zip(inputs, kernels, strict=True)]


def sum_stages(products: Sequence[Array]) -> Float[Array, "t d"]:
    """Upsamples grids to the size of the first and adds them. The result has a row for each patch."""
    return sum_pyramid(products).reshape(-1, products[0].shape[-1])


def with_coordinates(stages: Stages) -> list[Array]:
    """The inputs of φ, in float32: the finest stage gets two more channels, for a patch's position."""
    first, *rest = (jnp.asarray(grid, jnp.float32) for grid in stages)
    height, width, _ = first.shape
    return [jnp.concatenate([patch_coordinates(height, width), first], axis=-1), *rest]


def mean_input(stages: Stages) -> Float[Array, " i"]:
    """The input of φ, averaged over an image."""
    return jnp.concatenate([grid.mean(axis=(0, 1)) for grid in with_coordinates(stages)])


def centred_inputs(stages: Stages, origin: Float[Array, " i"]) -> list[Array]:
    """The inputs of φ minus a typical input. Small values lose less accuracy in a bfloat16 product."""
    inputs = with_coordinates(stages)
    origins = split_by_stage(origin, channels(inputs))
    return [grid - part for grid, part in zip(inputs, origins, strict=True)]


def q_after_phi(params: Params) -> DenseParams:
    """Q(φ(x)) as one dense layer, whose output is the latent mean followed by the log-variance."""
    phi, q = params["descriptor"], params["discriminator"]
    return {"kernel": matmul(phi["kernel"], q["kernel"], "float32"), "bias": dense(q, phi["bias"])}


def patch_gaussians(layer: DenseParams, inputs: Sequence[Array], origin: Array, dtype: str) -> Gaussian:
    """The Gaussian of each patch, from the layer of `q_after_phi` and inputs centred on `origin`."""
    outputs = sum_stages(stage_products(layer["kernel"], inputs, dtype)) + dense(layer, origin)
    return Gaussian(*jnp.split(outputs, 2, axis=-1))
