"""One class's memory bank for one grid of features, and the banks that cross-fit it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from anomaly_jax.ops.coreset import Coreset, greedy_coreset
from anomaly_jax.parallel import devices
from anomaly_jax.search import nearest_row
from rdcfa_jax.closed_form.descriptor import FOLDS, Descriptor, describe, fit_descriptor
from rdcfa_jax.closed_form.state import BankState

Grids = Callable[[], Iterable[tuple[int, np.ndarray]]]
"""Gives, as often as it is called, grids of features with the number of the image that each is from."""

_COPIES_SHARE = 8
_CANDIDATES_PER_ROW = 8


def _described(phi: Descriptor, grids: Grids, dtype: str) -> Iterator[tuple[int, np.ndarray]]:
    phi = jax.device_put(phi)
    return devices.map_over_devices(
        lambda image: (image[0], np.asarray(describe(phi, image[1], dtype))), grids()
    )


def _usual_length(phi: Descriptor, photos: Grids, count: int, dtype: str) -> np.ndarray:
    some = islice(photos(), 0, None, max(1, count // 16))
    lengths = [np.linalg.norm(np.asarray(describe(phi, grid, dtype), np.float32), axis=1) for _, grid in some]
    return np.array(np.quantile(lengths, 0.9), np.float32)


def _joined(known: Coreset, new: Coreset) -> Coreset:
    return Coreset(
        np.vstack([known.points, new.points]), np.concatenate([known.owners, new.owners]), known.radius
    )


@partial(jax.jit, static_argnums=3)
def _gaps_without(
    patches: Array, groups: Float[Array, "g n d"], real: Array, dtype: str
) -> Float[Array, "f t"]:
    """For each fold, each patch's squared distance to the rows of all the other groups."""
    gaps = jax.lax.map(lambda group: nearest_row(patches, *group, dtype)[0], (groups, real))
    return jnp.where(jnp.eye(FOLDS, len(groups), dtype=bool)[..., None], jnp.inf, gaps).min(axis=1)


def _refills(
    rows: Coreset, images: Iterable[tuple[int, np.ndarray]], seed: int, dtype: str
) -> list[np.ndarray]:
    """For each fold, the other folds' patches that would have been picked in place of its rows.

    A row keeps its neighbours from being picked. Merely hiding an image's own rows would leave holes
    just where that image lies, and overstate its score.
    """
    folds = np.where(rows.owners < 0, -1, rows.owners % FOLDS)
    members = [np.flatnonzero(folds == fold) for fold in range(FOLDS)]
    sizes, kept = [len(x) for x in members], np.flatnonzero(folds < 0)
    size = -(-max(sizes) // 128) * 128
    members += [kept[start : start + size] for start in range(0, len(kept), size)]
    groups = jnp.asarray(np.stack([rows.points[np.resize(x, size)] for x in members]), dtype)
    real = jnp.asarray(np.arange(size) < np.array([len(x) for x in members])[:, None])

    # Only the patches that are left farthest from any row can be picked, so only those are held.
    held: list[list[tuple[np.ndarray, np.ndarray]]] = [[] for _ in sizes]
    cutoffs, limit = np.zeros(FOLDS), _CANDIDATES_PER_ROW * size

    def trim(fold: int) -> np.ndarray:
        gaps, patches = map(np.concatenate, zip(*held[fold], strict=True))
        top = np.argsort(-gaps)[:limit]
        held[fold] = [(gaps[top], patches[top])]
        cutoffs[fold] = gaps[top[-1]] if len(top) == limit else 0
        return patches[top]

    def measured(image: tuple[int, np.ndarray]) -> tuple[int, np.ndarray, np.ndarray]:
        return *image, np.asarray(_gaps_without(image[1], groups, real, dtype))

    for number, patches, by_fold in devices.map_over_devices(measured, images):
        for fold, gaps in enumerate(by_fold):
            far = (gaps > cutoffs[fold]) & (number % FOLDS != fold)
            held[fold].append((gaps[far], patches[far]))
            if sum(len(x) for x, _ in held[fold]) > 2 * limit:
                trim(fold)

    def refill(fold: int) -> np.ndarray:
        others = Coreset(rows.points[folds != fold], folds[folds != fold], 0)
        candidates = trim(fold)
        return (
            greedy_coreset([(0, candidates)], sizes[fold], seed, dtype, others).points
            if len(candidates)
            else rows.points[:0]
        )

    return [refill(fold) for fold in range(FOLDS)]


@dataclass(frozen=True)
class Bank:
    """A bank that still knows which image each of its new rows is from."""

    phi: Descriptor
    rows: Coreset
    fold_phis: list[Descriptor]
    refills: list[np.ndarray]
    usual_length: np.ndarray | None = None

    @classmethod
    def fit(
        cls,
        photos: Grids,
        copies: Grids | None,
        count: int,
        *,
        rows: int,
        shrinkage: float,
        seed: int,
        dtype: str,
        known: BankState | None = None,
        cross_fit: bool = True,
    ) -> "Bank":
        """Up to `rows` rows from `count` photos, and an eighth as many from their shifted copies.

        A `known` bank keeps its φ and its rows, and gains only those that cover the new patches as
        closely as the old ones.
        """
        if known:
            phi = Descriptor(known.mean, known.kernel)
            old = known.rows.astype(np.float32)
            fold_phis, usual_length = [phi] * FOLDS, known.usual_length
            picked = Coreset(old, np.full(len(old), -1), float(known.radius))
            picked = _joined(
                picked, greedy_coreset(_described(phi, photos, dtype), rows, seed, dtype, picked)
            )
        else:
            phi, fold_phis = fit_descriptor(photos(), count, shrinkage, seed, dtype)
            usual_length = _usual_length(phi, photos, count, dtype)
            picked = greedy_coreset(_described(phi, photos, dtype), rows, seed, dtype)
        refills = _refills(picked, _described(phi, photos, dtype), seed, dtype) if cross_fit else []
        if copies:
            # Their invented borders would crowd real patches out of a budget that they shared.
            more = greedy_coreset(
                _described(phi, copies, dtype), -(-rows // _COPIES_SHARE), seed, dtype, picked
            )
            picked = _joined(picked, more)
        return cls(phi, picked, fold_phis, refills, usual_length)

    def state(self, left_out: Sequence[int] = ()) -> BankState:
        """The bank as it is saved, without the rows of the images that have these numbers."""
        rows = self.rows.points[~np.isin(self.rows.owners, left_out)]
        # Repeating rows changes no distance, and keeps the size for which the search was compiled.
        rows = np.resize(rows, self.rows.points.shape).astype(np.float16)
        return BankState(*self.phi, rows, np.array(self.rows.radius, np.float32), self.usual_length)

    def without(self, fold: int) -> BankState:
        """The bank as it would be had the images of one fold been absent."""
        phi, (points, owners, radius) = self.fold_phis[fold], self.rows
        rows = np.vstack([points[(owners < 0) | (owners % FOLDS != fold)], self.refills[fold]])
        # Repeating rows up to one size for all folds changes no distance, and saves compiling for each.
        rows = np.resize(rows, points.shape)
        return BankState(
            *phi, rows @ np.linalg.solve(self.phi.kernel, phi.kernel), np.array(radius), self.usual_length
        )
