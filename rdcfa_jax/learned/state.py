"""The arrays that a model trained by gradient descent keeps."""

from typing import NamedTuple, NotRequired, TypedDict

import numpy as np
from jaxtyping import Array, Float


class DenseParams(TypedDict):
    """The parameters of a `flax.linen.Dense` layer."""

    kernel: Array
    bias: Array


class Params(TypedDict):
    """The parameters of `rdcfa_jax.network.RdCfa`."""

    descriptor: DenseParams
    discriminator: NotRequired[DenseParams]
    class_means: NotRequired[Array]
    radius: NotRequired[Array]


class MemoryBank(NamedTuple):
    """The memory bank of one class, or of all classes together. Each row is [φ, μ, Σ], or φ alone.

    The mean row is subtracted from every row, which keeps distances accurate in bfloat16.
    Without the extra features [μ, Σ], their two arrays have no columns.
    """

    origin: Float[Array, " i"]
    """The mean input of φ over the rows."""
    phi_mean: Float[Array, " d"]
    extra_mean: Float[Array, " e"]
    phi: Float[Array, "n d"]
    extra: Float[Array, "n e"]
    norms: Float[Array, " n"]
    """The squared length of each stored row."""


class LearnedShared(NamedTuple):
    """What all the classes share."""

    params: Params
    bank: MemoryBank | None = None
    """The bank of all classes, if they do not have one each."""


class LearnedClass(NamedTuple):
    """What belongs to one class."""

    mean_input: np.ndarray
    """The input of φ, averaged over the training images. It is used to recognise the class."""
    bank: MemoryBank | None = None
