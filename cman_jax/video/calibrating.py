"""Joins motion and the extra terms into one score, and sets its threshold."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from anomaly_jax.models.terms import TermState
from anomaly_jax.models.video_calibration import VideoCalibration
from cman_jax.video.survey import Survey

_BLOCKS, _FOLDS = 16, 4
_TERM_SHARE = 0.5
"""The share of the false-alarm rate that one extra term may use."""
_QUIET_MARGIN = 1.4
"""Where mostly nothing moves, the footage shows few of the ways in which people move."""

Series = Float[np.ndarray, " steps"]


def folds_of(steps: int, folds: int) -> np.ndarray:
    """The fold of each step. Folds take turns in long blocks, as nearby frames look alike."""
    return np.arange(steps) * _BLOCKS // steps * folds // _FOLDS % folds


def cross_fitted_terms(survey: Survey) -> dict[str, Series]:
    """The raw score of each step, for each extra term that suits the footage."""
    steps, every, raw = np.array(survey.look_steps), np.ones(len(survey.look_steps), bool), {}
    folds = folds_of(len(steps), _FOLDS)
    latest = np.searchsorted(steps, np.arange(len(survey.seconds)), "right") - 1
    for name in survey.terms.names:
        descriptions = np.stack([look[name] for look in survey.descriptions])
        if survey.terms[name].suits(descriptions):
            scores = survey.terms.cross_fitted(name, descriptions, folds, every, every)
            raw[name] = scores[latest]
    return raw


class Calibrated(NamedTuple):
    calibration: VideoCalibration
    terms: dict[str, TermState]


def calibrate(
    survey: Survey,
    motion: Series,
    raw: dict[str, Series],
    rate: float,
    *,
    learnt: np.ndarray,
    scored: np.ndarray,
) -> Calibrated:
    """Scales each extra term, so that at its limit it reaches the threshold of motion.

    Args:
        motion: the base score of each step, from a network that has not seen it.
        raw: the result of `cross_fitted_terms`.
        learnt: the steps that the terms learn.
        scored: the steps that set the threshold.
    """
    seconds, scores, states = np.array(survey.seconds)[scored], motion[scored], {}
    of_motion = VideoCalibration.of_footage(seconds, scores, rate)
    level = of_motion.threshold * of_motion.scale * (_QUIET_MARGIN if survey.is_quiet else 1)
    for name, values in raw.items():
        term = survey.terms[name]
        limit = max(term.least_limit, term.margin * np.quantile(values[learnt], 1 - _TERM_SHARE * rate))
        gain = level * math.exp(-term.settings.handicap) * (term.settings.weight / limit) ** term.power
        descriptions = np.stack([look[name] for look in survey.descriptions])[learnt[survey.look_steps]]
        states[name] = TermState(np.array(gain), np.array(term.power), term.fit(descriptions))
        scores = np.maximum(scores, gain * values[scored] ** term.power)
    # Motion changes fastest, so it decides how many of the frames are independent.
    whole = replace(VideoCalibration.of_footage(seconds, scores, rate), independent=of_motion.independent)
    return Calibrated(whole.at_rate(rate).at_least(level / whole.scale), states)
