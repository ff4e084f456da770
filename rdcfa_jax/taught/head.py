"""The arrays of the taught term, and the pure functions that apply them to an image.

Each patch becomes a vector of unit length. Its evidence for a type of defect is a weighted sum of its
similarities to some stored patches, of defects and of good parts. This is kernel ridge regression.
The term does not use the bank's distances, so images that are in the bank can calibrate it.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from anomaly_jax.models import maps
from anomaly_jax.models.calibration import joint_score
from anomaly_jax.models.terms import ImageScore, Values, resized
from anomaly_jax.ops.precision import contract
from anomaly_jax.ops.resample import linear_matrix, resample
from rdcfa_jax.closed_form.descriptor import Descriptor, describe

TAUGHT = "taught"
TOP_PATCHES = 3
"""An image's evidence is the mean over so many of its patches."""
_SHARPNESS = 3.0
FLOOR = 8.0
"""Added to a raw score, so that its logarithm is about linear over good images."""
_TYPE_WINDOW = 5
"""The side of the window of patches in which the type of a defect is decided."""
_SHARPEN_WINDOW = 9


class Examples(NamedTuple):
    """What is kept of the taught defects."""

    patches: Float[np.ndarray, "p d"]
    owners: Int[np.ndarray, " p"]
    """The example that each patch is from."""
    mirrored: Bool[np.ndarray, " p"]
    """Whether it is from a mirrored copy of that example."""
    types: Int[np.ndarray, " n"]
    """An index into the class's `defect_types`."""
    untaught_scores: Float[np.ndarray, " n"]
    digests: Int[np.ndarray, " n"]


class GoodPatches(NamedTuple):
    """The patches of good images that look most like the defects."""

    patches: Float[np.ndarray, "g d"]
    ridges: Float[np.ndarray, " g"]
    """The smaller it is, the more strictly the patch must get no evidence."""


class TaughtTerm(NamedTuple):
    whitenings: list[Descriptor]
    """For each grid of features."""
    examples: Examples
    good: GoodPatches
    weights: Float[np.ndarray, "p+g types"]
    noise: Float[np.ndarray, " types"]
    """The evidence that few good images exceed."""
    gain: Float[np.ndarray, ""]
    power: Float[np.ndarray, ""]
    named_from: Float[np.ndarray, ""]
    """The raw score from which a defect is given a type."""
    raised: dict[str, Float[np.ndarray, ""]] = {}  # noqa: RUF012 (a saved model leaves an empty dict out)
    """The extra terms whose weight the examples have raised, and by what factor."""

    def value(self, evidence: Float[Values, "... types"]) -> Float[Array, "..."]:
        """On the scale of the score."""
        return self.gain * jnp.exp(self.power * jnp.log(raw_score(evidence, self.noise)))


@partial(jax.jit, static_argnums=2)
def patch_vectors(
    whitenings: Sequence[Descriptor], grids: Sequence[Float[Values, "h w d"]], dtype: str
) -> Float[Array, "patches d"]:
    """The directions of all grids' features, side by side, for each patch of the finest grid."""
    parts, shape = [], grids[0].shape[:2]
    for whitening, grid in zip(whitenings, grids, strict=True):
        whitened = describe(whitening, grid, dtype).astype(jnp.float32).reshape(grid.shape)
        unit = whitened * jax.lax.rsqrt(len(grids) * (whitened**2).sum(axis=-1, keepdims=True) + 1e-12)
        if grid.shape[:2] != shape:
            unit = resample(unit, *map(linear_matrix, grid.shape, shape))
        parts.append(unit.reshape(-1, unit.shape[-1]))
    return jnp.concatenate(parts, axis=-1)


def similarity(cosines: Values) -> Values:
    """The kernel. It is 1 for the same patch, and 0 for an unrelated one.

    >>> similarity(np.array([0.0, 1.0])).tolist()
    [0.0, 1.0]
    """
    exp = np.exp if isinstance(cosines, np.ndarray) else jnp.exp
    return (exp(_SHARPNESS * cosines) - 1) / float(np.exp(_SHARPNESS) - 1)


def raw_score(evidence: Float[Values, "... types"], noise: Float[Values, " types"]) -> Float[Values, "..."]:
    """Of the type that stands out most from its noise.

    >>> raw_score(np.array([0.5, 0.25]), noise=np.array([0.5, 0.125])).item() - FLOOR
    2.0
    """
    return FLOOR + (evidence / noise).max(axis=-1).clip(min=0)


@partial(jax.jit, static_argnums=2)
def _evidence(term: TaughtTerm, grids: Sequence[Values], dtype: str) -> Float[Array, "h w types"]:
    stored = jnp.concatenate([term.examples.patches, term.good.patches])
    cosines = contract("pd,sd->ps", patch_vectors(term.whitenings, grids, dtype), stored, dtype)
    return contract("ps,st->pt", similarity(cosines), term.weights).reshape(*grids[0].shape[:2], -1)


def _type_strengths(term: TaughtTerm, evidence: Float[Array, "h w types"]) -> Float[Array, "h w types"]:
    """0 where there is little evidence nearby. Elsewhere about 1, and highest for the likeliest type."""
    window = 1, _TYPE_WINDOW, _TYPE_WINDOW, 1
    near = jax.lax.reduce_window(evidence[None], -jnp.inf, jax.lax.max, window, (1, 1, 1, 1), "SAME")[0]
    return jnp.where(raw_score(near, term.noise)[..., None] > term.named_from, 1 + near, 0)


@jax.jit
def _combined(
    term: TaughtTerm, evidence: Array, counts: Values, base: tuple[Values, Values]
) -> tuple[Array, Array, Array, list[Array]]:
    score, anomaly_map = base
    evidence *= counts[..., None]
    by_type = evidence.reshape(-1, evidence.shape[-1]).T
    value = term.value(jax.lax.top_k(by_type, TOP_PATCHES)[0].mean(axis=-1))
    own_map = maps.sharpen(resized(term.value(evidence), anomaly_map.shape), _SHARPEN_WINDOW)
    strengths = list(_type_strengths(term, evidence).transpose(2, 0, 1))
    return joint_score(score, value, jnp), value, jnp.maximum(anomaly_map, own_map), strengths


def with_taught_term(
    scored: ImageScore,
    term: TaughtTerm,
    grids: Sequence[Values],
    counts: Float[Values, "h w"],
    dtype: str,
) -> tuple[ImageScore, list[Float[Array, "h w"]]]:
    """The score with the taught term beside the others, and how strongly each type is seen at each patch.

    Args:
        counts: 1 for the patches that count, and 0 for the background and for ignored ones.
    """
    base = scored.score, scored.drawn_map()
    score, value, anomaly_map, strengths = _combined(term, _evidence(term, grids, dtype), counts, base)
    terms = scored.terms | {TAUGHT: value}
    return scored._replace(score=score, terms=terms, anomaly_map=anomaly_map), strengths


@partial(jax.jit, static_argnums=(1, 2))
def likeliest_types(
    strengths: Sequence[Float[Values, "h w"]], indices: tuple[int, ...], shape: tuple[int, ...]
) -> Int[Array, "H W"]:
    """For each pixel, the index of the type that is seen most strongly there, or -1.

    Args:
        indices: of each type, among those of the whole model.
    """
    best, found = jnp.full(shape, 0.5), jnp.full(shape, -1, jnp.int32)
    for index, strength in zip(indices, strengths, strict=True):
        fine = resized(strength, shape)
        best, found = jnp.maximum(best, fine), jnp.where(fine > best, index, found)
    return found
