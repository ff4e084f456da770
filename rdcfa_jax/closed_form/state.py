"""The arrays that a class keeps when it is fitted in closed form."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from rdcfa_jax.focus import Focus
from rdcfa_jax.part import PartFinder
from rdcfa_jax.taught.head import TaughtTerm


class BankState(NamedTuple):
    """The descriptor φ and the memory bank for one grid of features."""

    mean: Float[np.ndarray, " d"]
    kernel: Float[np.ndarray, "d d"]
    rows: Float[np.ndarray, "n d"]
    radius: Float[np.ndarray, ""]
    """The largest squared distance from a training patch to its nearest row."""
    usual_length: Float[np.ndarray, ""] | None = None
    """The length of φ that a tenth of the training patches exceed. None if no distance is damped."""


class ClosedFormClass(NamedTuple):
    banks: list[BankState]
    prototypes: Float[np.ndarray, "n e"]
    """The embeddings by which the class is recognised."""
    part: PartFinder | None = None
    """None if the whole image counts."""
    focus: Focus | None = None
    """None if the part is not enlarged."""
    taught: TaughtTerm | None = None
