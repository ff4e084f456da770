"""The arrays that a class keeps when it is fitted in closed form."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float


class BankState(NamedTuple):
    """The descriptor φ and the memory bank for one grid of features."""

    mean: Float[np.ndarray, " d"]
    kernel: Float[np.ndarray, "d d"]
    rows: Float[np.ndarray, "n d"]
    radius: Float[np.ndarray, ""]
    """The largest squared distance from a training patch to its nearest row."""


class ClosedFormClass(NamedTuple):
    banks: list[BankState]
    prototypes: Float[np.ndarray, "n e"]
    """The embeddings by which the class is recognised."""
