"""CMAN on samples of any kind: its training, and the two terms of its score."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from ml_collections import ConfigDict

from anomaly_jax.errors import UserError
from anomaly_jax.models.calibration import images_needed
from anomaly_jax.models.state import ArrayTree
from anomaly_jax.training.holdout import held_out
from cman_jax.building import build
from cman_jax.network.cman import Variables
from cman_jax.scoring import Samples, Scorer, some_of
from cman_jax.subspace import Subspace
from cman_jax.video.state import VideoState

MIN_SAMPLES = 4
_HELD_VALUES = 2**24
"""The subspace is fitted to as many vectors as have this many values, so that memory stays flat."""

Terms = dict[str, Float[np.ndarray, " ..."]]


class State(NamedTuple):
    """The arrays of a trained CMAN."""

    shape: Int[np.ndarray, " axes"]
    """Of the network's input."""
    network: Variables
    subspace: Subspace | None = None
    """The linear first and last layers, if the samples are vectors."""
    weights: dict[str, Float[np.ndarray, ""]] = {}  # noqa: RUF012 (it is replaced, and never changed)
    """What each term is multiplied by, before they are added."""
    map_gain: Float[np.ndarray, ""] | None = None
    """For images: what makes the map of a typical good one peak at 1."""
    backbone: ArrayTree | None = None
    """For the features of images: the frozen network."""
    video: VideoState | None = None


class SampleScores(NamedTuple):
    """A row for each sample."""

    terms: Terms
    """The losses, before they are weighted."""
    z: np.ndarray
    x_hat: np.ndarray
    weighted_error: np.ndarray
    """What each value of `x - x_hat` is multiplied by, before they add up to the reconstruction term."""


def term_names(config: ConfigDict) -> tuple[str, ...]:
    return ("reconstruction", "density") if config.estimator.enabled else ("reconstruction",)


class SampleScorer:
    """Runs a trained network on samples, through its subspace if it has one."""

    def __init__(self, config: ConfigDict, state: State) -> None:
        self.terms = term_names(config)
        self._subspace = state.subspace
        self._scorer = Scorer(build(config, tuple(state.shape.tolist())), state.network)

    def __call__(self, samples: np.ndarray) -> SampleScores:
        if self._subspace:
            scored = self._scorer(self._subspace.reduce(samples))
            x_hat = self._subspace.restore(scored.x_hat)
            weighted_error = self._subspace.weighted_error(samples - x_hat)
            reconstruction = (weighted_error * (samples - x_hat)).sum(axis=1)
            scored = scored._replace(reconstruction=reconstruction, x_hat=x_hat)
        else:
            scored = self._scorer(samples)
            weighted_error = samples - scored.x_hat
        terms = {name: getattr(scored, name) for name in self.terms}
        return SampleScores(terms, scored.z, scored.x_hat, weighted_error)


@dataclass(frozen=True)
class _LazySamples:
    """Samples that are computed as they are read."""

    shape: tuple[int, ...]
    read: Callable[[np.ndarray], np.ndarray]

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        return self.read(indices)


def fit_state(config: ConfigDict, samples: Samples, checkpoints: Path | None) -> State:
    """Trains the network on good samples. The weights of its terms are left to `fit_weights`."""
    # Orbax and optax are slow to import, and prediction needs neither.
    from cman_jax.fitting import fit_network

    if len(samples.shape) > 2:
        return State(np.array(samples.shape[1:]), fit_network(config, samples, checkpoints))
    (count, width), rank = samples.shape, config.subspace.rank
    vectors = some_of(samples, max(4 * rank, _HELD_VALUES // width), config.seed).astype(np.float32)
    subspace = Subspace.fit(vectors, rank, config.seed)
    components = subspace.reduce(vectors)
    every = _LazySamples((count, components.shape[1]), lambda indices: subspace.reduce(samples[indices]))
    variables = fit_network(config, components if len(vectors) == count else every, checkpoints)
    rebuilt = Scorer(build(config, components.shape[1:]), variables)(components).x_hat
    subspace = subspace.weighted(vectors, rebuilt, config.subspace.shrinkage)
    return State(np.array(components.shape[1:]), variables, subspace)


def held_out_samples(config: ConfigDict, groups: Int[np.ndarray, " n"]) -> Bool[np.ndarray, " n"]:
    """Chooses the calibration samples: four times the minimum, so that no single one sets the threshold."""
    wanted = 4 * images_needed(config.false_alarm_rate)
    return held_out(groups, shares=config.holdout, wanted=wanted, seed=config.seed)


def fit_weights(config: ConfigDict, unseen: Terms) -> dict[str, np.ndarray]:
    """Divides each term by its range over good samples that were not trained on.

    The paper also subtracts each minimum. That moves all scores alike, and is left out to keep them positive.
    """
    ranges = {name: np.ptp(values) + 1e-3 * np.abs(values).max() for name, values in unseen.items()}
    if not all(0 < width < np.inf for width in ranges.values()):
        raise UserError(
            "good inputs score zero or NaN, because they are all the same or the model has collapsed; "
            "train on more varied data"
        )
    return {name: np.array(config.score[name] / width, np.float64) for name, width in ranges.items()}


def weigh(terms: Terms, weights: Mapping[str, np.ndarray], scale: float = 1.0) -> Terms:
    """The terms as they add up to the base score, in the float64 of the weights."""
    return {name: values * (weights[name] / scale) for name, values in terms.items()}


class Fit(NamedTuple):
    """A trained CMAN, and its results for each good sample."""

    state: State
    scores: Float[np.ndarray, " n"]
    """The raw base scores."""
    codes: Float[np.ndarray, "n code"]
    held: Bool[np.ndarray, " n"]
    """The samples that were not trained on."""
    calibrates: Bool[np.ndarray, " n"]
    """The samples that set the threshold: one from each held-out group."""


def fit_and_score(
    config: ConfigDict, samples: Samples, groups: Int[np.ndarray, " n"], checkpoints: Path | None
) -> Fit:
    """Trains on most samples, and weighs the terms on the others.

    Args:
        config: a CMAN config.
        samples: good images or vectors.
        groups: the number of each sample's group of near-copies.
        checkpoints: the folder for checkpoints, or None.

    Returns:
        The trained state, and the score and the code of every sample.
    """
    count, *shape = samples.shape
    held = held_out_samples(config, groups)
    calibrates = held & np.isin(np.arange(count), np.unique(groups, return_index=True)[1])
    seen = np.flatnonzero(~held)
    state = fit_state(
        config, _LazySamples((len(seen), *shape), lambda some: samples[seen[some]]), checkpoints
    )
    scorer = SampleScorer(config, state)
    chunks = np.array_split(np.arange(count), min(count, 1 + count * math.prod(shape) // 2**21))
    parts = [scorer(samples[chunk])[:2] for chunk in chunks]
    terms = {name: np.concatenate([part[name] for part, _ in parts]) for name in scorer.terms}
    weights = fit_weights(config, {name: values[calibrates] for name, values in terms.items()})
    scores = np.sum(list(weigh(terms, weights).values()), axis=0)
    codes = np.concatenate([z for _, z in parts])
    return Fit(state._replace(weights=weights), scores, codes, held, calibrates)
