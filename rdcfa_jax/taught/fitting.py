"""Fits the taught term to patches of defects and of good images, and estimates how well it does."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from anomaly_jax.models.calibration import TAUGHT_SHARE, Calibration, joint_score, tail_threshold
from rdcfa_jax.closed_form.descriptor import FOLDS, Descriptor
from rdcfa_jax.closed_form.state import BankState
from rdcfa_jax.taught.head import FLOOR, TOP_PATCHES, Examples, GoodPatches, TaughtTerm, raw_score, similarity

_SHRINKAGE = 1.0
RIDGE, _STRICT_RIDGE = 2.0, 0.02
_GOOD_PATCHES = 256
CANDIDATES = 96
"""So many patches of each good image are kept while teaching."""
_NOISE_QUANTILE, _LEAST_NOISE = 0.85, 0.005
_NAMED_QUANTILE = 0.8
"""A defect gets a type if its evidence is above that of this share of the good images."""


def whitening_of(bank: BankState) -> Descriptor:
    """After it, the rows of the bank vary about equally in all directions."""
    rows = bank.rows.astype(np.float32)
    variances, axes = np.linalg.eigh(np.cov(rows.T))
    kernel = bank.kernel @ (axes / np.sqrt(variances + _SHRINKAGE * variances.mean()))
    mean = bank.mean + np.linalg.solve(bank.kernel.T, rows.mean(axis=0))
    return Descriptor(mean.astype(np.float32), kernel.astype(np.float32))


def cosines(some: np.ndarray, others: np.ndarray) -> np.ndarray:
    return some.astype(np.float32, copy=False) @ others.astype(np.float32, copy=False).T


def candidates(patches: Float[np.ndarray, "n d"], examples: Examples) -> Float[np.ndarray, "c d"]:
    """The patches of a good image that could get evidence: for each example, those most like it."""
    alike = cosines(patches, examples.patches)
    by_example = [alike[:, examples.owners == owner].mean(axis=1) for owner in range(len(examples.types))]
    ranks = np.argsort(np.argsort(-np.array([*by_example, np.mean(by_example, axis=0)]), axis=1), axis=1)
    return patches[np.resize(np.argsort(ranks.min(axis=0))[:CANDIDATES], CANDIDATES)]


class Regression(NamedTuple):
    examples: Examples
    good: GoodPatches
    weights: Float[np.ndarray, "p+g types"]

    @classmethod
    def solve(cls, examples: Examples, good: GoodPatches, without: int | None = None) -> "Regression":
        """The evidence is fitted to be 1 for the type of each patch of a defect, and 0 otherwise.

        Args:
            without: an example to leave out.
        """
        stored = np.vstack([examples.patches, good.patches])
        # Each example has the same weight, however many patches it has.
        ridges = RIDGE * np.bincount(examples.owners)[examples.owners] / TOP_PATCHES
        ridges[examples.owners == without] = 1e9
        targets = np.zeros((len(stored), examples.types.max() + 1), np.float32)
        targets[np.arange(len(ridges)), examples.types[examples.owners]] = 1
        system = similarity(cosines(stored, stored)) + np.diag([*ridges, *good.ridges])
        return cls(examples, good, np.linalg.solve(system, targets).astype(np.float32))

    def evidence(self, patches: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n types"]:
        stored = np.vstack([self.examples.patches, self.good.patches])
        return np.asarray(similarity(cosines(patches, stored))) @ self.weights

    def of_image(self, patches: Float[np.ndarray, "n d"]) -> Float[np.ndarray, " types"]:
        """The evidence of an image that has these patches."""
        return np.sort(self.evidence(patches), axis=0)[-TOP_PATCHES:].mean(axis=0)


def _joined(good: GoodPatches, patches: np.ndarray, ridge: float) -> GoodPatches:
    ridges = np.append(good.ridges, np.full(len(patches), ridge)).astype(np.float32)
    return GoodPatches(np.vstack([good.patches, patches]).astype(np.float16), ridges)


def fit(examples: Examples, pool: Float[np.ndarray, "n d"], known: GoodPatches | None = None) -> Regression:
    """Adds the good patches with the most evidence from a pool, in two rounds.

    Args:
        known: those of an earlier lesson. The strict ones are kept, and the others join the pool.
    """
    good = GoodPatches(pool[:0], np.zeros(0, np.float32))
    if known:
        is_strict = known.ridges < RIDGE
        is_new = ~np.isin(known.patches.sum(axis=1, dtype=np.float64), pool.sum(axis=1, dtype=np.float64))
        good = GoodPatches(known.patches[is_strict], known.ridges[is_strict])
        pool = np.vstack([pool, known.patches[is_new & ~is_strict]])
    regression = Regression.solve(examples, good)
    for _ in range(2):
        order = np.argsort(-regression.evidence(pool).max(axis=1))
        chosen, pool = pool[order[: _GOOD_PATCHES // 2]], pool[order[_GOOD_PATCHES // 2 :]]
        regression = Regression.solve(examples, _joined(regression.good, chosen, RIDGE))
    return regression


def cross_fitted_evidence(
    examples: Examples, images: Float[np.ndarray, "n c d"], groups: Int[np.ndarray, " n"]
) -> Float[np.ndarray, "n types"]:
    """The evidence of each good image, from a regression that has seen neither it nor its near-copies."""
    evidence, folds = np.zeros((len(images), examples.types.max() + 1)), groups % FOLDS
    for fold in np.unique(folds):
        regression = fit(examples, np.concatenate(images[folds != fold]))
        evidence[folds == fold] = [regression.of_image(patches) for patches in images[folds == fold]]
    return evidence


def noise_of(good_evidence: Float[np.ndarray, "n types"]) -> Float[np.ndarray, " types"]:
    """A type that good parts resemble needs more evidence. Otherwise it would set the threshold for all."""
    return np.quantile(good_evidence, _NOISE_QUANTILE, axis=0).clip(min=_LEAST_NOISE).astype(np.float32)


def _example_evidence(regression: Regression, *, held_out: bool) -> Float[np.ndarray, "examples types"]:
    """From the patches that were kept. With `held_out`, from a regression without that example."""
    examples, rows = regression.examples, []
    for owner in range(len(examples.types)):
        own = Regression.solve(examples, regression.good, without=owner) if held_out else regression
        rows.append(own.of_image(examples.patches[(examples.owners == owner) & ~examples.mirrored]))
    return np.array(rows)


def _with_example_scores(term: TaughtTerm, calibration: Calibration) -> Calibration:
    regression = Regression(term.examples, term.good, term.weights)
    values = (term.value(_example_evidence(regression, held_out=x)) for x in (False, True))
    own, held_out = (joint_score(term.examples.untaught_scores, np.asarray(x)).tolist() for x in values)
    return replace(calibration, example_scores=own, held_out_scores=held_out)


def _limit(good_scores: np.ndarray, held_out_scores: np.ndarray, rate: float) -> float:
    """The raw score from which the term alarms.

    Where the defects score far above the good images, it lies between the two. Examples are often taken
    later than the good images, and new good parts share whatever has changed since.
    """
    limit = max(tail_threshold(good_scores, rate), 1.03 * float(np.median(good_scores))) - FLOOR
    between = math.sqrt(limit * (np.median(held_out_scores) - FLOOR))
    return FLOOR + min(max(limit, between), 2 * limit)


def calibrated(
    whitenings: list[Descriptor],
    regression: Regression,
    good_evidence: Float[np.ndarray, "n types"],
    calibration: Calibration,
    usual_rate: float,
) -> tuple[TaughtTerm, Calibration]:
    """Scales the term so that it reaches the threshold on its share of the false-alarm rate.

    Args:
        good_evidence: from `cross_fitted_evidence`, a row for each part.
        usual_rate: is used if the threshold was not chosen by a rate. That threshold then stays.
    """
    rate = calibration.rate or usual_rate
    threshold = calibration.untaught_threshold((1 - TAUGHT_SHARE) * rate)
    noise = noise_of(good_evidence)
    good_scores = np.asarray(raw_score(good_evidence, noise))
    usual = float(np.median(good_scores))
    held_out_scores = np.asarray(raw_score(_example_evidence(regression, held_out=True), noise))
    limit = _limit(good_scores, held_out_scores, TAUGHT_SHARE * rate)
    # A typical good image gets a value a little below 1, so that the term seldom decides its score.
    power = 1.5 * math.log(max(threshold, 1.05)) / math.log(limit / usual)
    gain = threshold / limit**power
    named_from = np.quantile(good_scores, _NAMED_QUANTILE)
    scalars = np.array(gain, np.float32), np.array(power, np.float32), np.array(named_from, np.float32)
    term = TaughtTerm(whitenings, *regression, noise, *scalars)
    new = replace(calibration, taught_scores=sorted((gain * good_scores**power).tolist()))
    return term, _with_example_scores(term, new.at_rate(rate) if calibration.rate else new)


def with_more_good(
    term: TaughtTerm,
    calibration: Calibration,
    images: Sequence[Float[np.ndarray, "c d"]],
    now_normal: Bool[np.ndarray, " examples"],
) -> tuple[TaughtTerm, Calibration]:
    """After `extend`: patches of the new images that the term rejects, or nearly so, get no more evidence.

    Args:
        images: the `candidates` of each.
        now_normal: the examples that the other terms can no longer be trusted to find.
    """
    examples = term.examples._replace(untaught_scores=term.examples.untaught_scores * ~now_normal)
    regression, patches = Regression(examples, term.good, term.weights), np.concatenate(images)
    for _ in range(8):
        values = np.asarray(term.value(regression.evidence(patches)))
        worst = np.argsort(-values)[: min(32, np.count_nonzero(values > 0.98 * calibration.threshold))]
        if not len(worst):
            break
        regression = Regression.solve(examples, _joined(regression.good, patches[worst], _STRICT_RIDGE))
    term = term._replace(**regression._asdict())
    return term, _with_example_scores(term, calibration)
