"""CMAN on samples of any kind: its training, and the two terms of its score."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from ml_collections import ConfigDict

from anomaly_jax.errors import UserError
from anomaly_jax.models.base_model import BaseModel
from anomaly_jax.models.calibration import Calibration, images_needed
from anomaly_jax.models.saved_model import Tree
from anomaly_jax.training.holdout import held_out
from cman_jax.building import build
from cman_jax.scoring import Samples, Scorer, some_of
from cman_jax.subspace import Subspace

MIN_SAMPLES = 4
_HELD_VALUES = 2**24
"""The linear ends are fitted to as many vectors as have this many values, so memory stays flat."""

Terms = dict[str, Float[np.ndarray, " ..."]]


class Assessment(NamedTuple):
    """A row for each sample."""

    terms: Terms
    """The losses, as they are."""
    z: np.ndarray
    x_hat: np.ndarray
    weighted_error: np.ndarray
    """What each value of `x - x_hat` is multiplied by, before they add up to the reconstruction term."""


def term_names(config: ConfigDict) -> tuple[str, ...]:
    return ("reconstruction", "density") if config.estimator.enabled else ("reconstruction",)


class Core:
    """A trained network, with its linear ends if it reads vectors."""

    def __init__(self, config: ConfigDict, arrays: Tree) -> None:
        self.terms = term_names(config)
        self._subspace = Subspace(**arrays["subspace"]) if "subspace" in arrays else None
        self._scorer = Scorer(build(config, tuple(arrays["shape"].tolist())), arrays["network"])

    def __call__(self, samples: np.ndarray) -> Assessment:
        if self._subspace:
            scored = self._scorer(self._subspace.reduce(samples))
            x_hat = self._subspace.restore(scored.x_hat)
            weighted_error = self._subspace.weighted_error(samples - x_hat)
            scored = scored._replace(
                reconstruction=(weighted_error * (samples - x_hat)).sum(axis=1), x_hat=x_hat
            )
        else:
            scored = self._scorer(samples)
            weighted_error = samples - scored.x_hat
        return Assessment(
            {name: getattr(scored, name) for name in self.terms}, scored.z, scored.x_hat, weighted_error
        )


@dataclass(frozen=True)
class _Derived:
    """Samples that are worked out as they are read."""

    shape: tuple[int, ...]
    read: Callable[[np.ndarray], np.ndarray]

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        return self.read(indices)


def fit_core(config: ConfigDict, samples: Samples, checkpoints: Path | None) -> Tree:
    """The arrays of a `Core`, from good samples."""
    # Orbax and optax are slow to import, and prediction needs neither.
    from cman_jax.fitting import fit_network

    if len(samples.shape) > 2:
        return {"shape": np.array(samples.shape[1:]), "network": fit_network(config, samples, checkpoints)}
    (count, width), rank = samples.shape, config.subspace.rank
    vectors = some_of(samples, max(4 * rank, _HELD_VALUES // width), config.seed).astype(np.float32)
    subspace = Subspace.fit(vectors, rank, config.seed)
    components = subspace.reduce(vectors)
    every = _Derived((count, components.shape[1]), lambda indices: subspace.reduce(samples[indices]))
    variables = fit_network(config, components if len(vectors) == count else every, checkpoints)
    rebuilt = Scorer(build(config, components.shape[1:]), variables)(components).x_hat
    subspace = subspace.weighted(vectors, rebuilt, config.subspace.shrinkage)
    return {"shape": np.array(components.shape[1:]), "network": variables, "subspace": subspace._asdict()}


def held_out_samples(config: ConfigDict, groups: np.ndarray) -> np.ndarray:
    """With just as many as the rate needs, the threshold would be the score of a single sample."""
    wanted = 4 * images_needed(config.false_alarm_rate)
    return held_out(groups, shares=config.holdout, wanted=wanted, seed=config.seed)


def fit_weights(config: ConfigDict, unseen: Terms) -> dict[str, np.ndarray]:
    """Divides each term by its range over good samples that were not trained on.

    The paper also subtracts each minimum. That moves all scores alike, and is left out to keep them positive.
    """
    ranges = {name: np.ptp(values) + 1e-3 * np.abs(values).max() for name, values in unseen.items()}
    if not all(0 < width < np.inf for width in ranges.values()):
        raise UserError("good inputs score zero or NaN: they are all alike, or the model has collapsed")
    return {name: np.array(config.score[name] / width, np.float64) for name, width in ranges.items()}


def weigh(terms: Terms, weights: Mapping[str, np.ndarray], scale: float = 1.0) -> Terms:
    """The terms as they add up to the score, in the float64 of the weights."""
    return {name: values * (weights[name] / scale) for name, values in terms.items()}


class Fit(NamedTuple):
    """A calibrated core, and what it makes of each good sample."""

    arrays: Tree
    calibration: Calibration
    scores: np.ndarray
    codes: np.ndarray
    unseen: np.ndarray
    """The samples that were kept back to calibrate."""


def fit_calibrated(config: ConfigDict, samples: Samples, groups: np.ndarray, checkpoints: Path | None) -> Fit:
    """For samples that each get a score of their own.

    Args:
        groups: the number of each sample's group of near-copies.
    """
    count, *shape = samples.shape
    is_held = held_out_samples(config, groups)
    seen, held = np.flatnonzero(~is_held), np.flatnonzero(is_held)
    unseen = np.sort(held[np.unique(groups[held], return_index=True)[1]])
    arrays = fit_core(config, _Derived((len(seen), *shape), lambda some: samples[seen[some]]), checkpoints)
    core = Core(config, arrays)
    blocks = np.array_split(np.arange(count), min(count, 1 + count * math.prod(shape) // 2**21))
    parts = [core(samples[block])[:2] for block in blocks]
    terms = {name: np.concatenate([part[name] for part, _ in parts]) for name in core.terms}
    arrays["weights"] = fit_weights(config, {name: values[unseen] for name, values in terms.items()})
    scores = np.sum(list(weigh(terms, arrays["weights"]).values()), axis=0)
    calibration = Calibration.fit(scores[unseen], scores[unseen], config.false_alarm_rate)
    return Fit(arrays, calibration, scores, np.concatenate([z for _, z in parts]), unseen)


class CmanModel(BaseModel):
    """What CMAN's models of images, vectors and video have in common. Each has a single class."""

    method = "cman"

    @cached_property
    def core(self) -> Core:
        return Core(self.config, self.arrays)

    @property
    def terms(self) -> tuple[str, ...]:
        return term_names(self.config)

    def calibrated(self, terms: Terms) -> list[dict[str, float]]:
        """Each sample's terms, which add up to its score."""
        [product] = self.classes.values()
        weighed = weigh(terms, self.arrays["weights"], product.calibration.scale)
        return [dict(zip(weighed, row, strict=True)) for row in np.transpose(list(weighed.values())).tolist()]
