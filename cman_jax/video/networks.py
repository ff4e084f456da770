"""Trains CMAN's network on footage, and scores that footage by a network that has not seen it."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain, compress
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from anomaly_jax.data.feature_store import FeatureStore, Rows
from anomaly_jax.data.video.footage_stats import Segment, read_segments
from anomaly_jax.data.video.timed import TimedFrame
from anomaly_jax.errors import UserError
from anomaly_jax.system.progress import progress
from anomaly_jax.training.videos import VideoJob
from anomaly_jax.training.workdir import CHECKPOINTS
from cman_jax.core import MIN_SAMPLES, SampleScorer, State, Terms, fit_state, term_names
from cman_jax.scoring import some_of
from cman_jax.video.calibrating import folds_of
from cman_jax.video.clips import Clips
from cman_jax.video.sampling import draw
from cman_jax.video.scoring import WindowScorer
from cman_jax.video.steps import StepClock
from cman_jax.video.survey import Survey
from cman_jax.video.windows import Window

_FLOW_NOISE = 0.005
"""As a share of the usual speed. It gives a scene in which nothing moves a scale to judge motion by."""
_SAMPLES_FOR_LEVELS, _LEVEL = 4096, 0.95


class Network(NamedTuple):
    state: State
    """It has no weights yet."""
    levels: dict[str, float]
    """Of motion: a high value of each term on its own training samples. It makes two networks comparable."""


def read(job: VideoJob, segments: list[Segment], label: str) -> Iterable[Iterator[TimedFrame]]:
    frames = read_segments(segments, job.footage.frame_rate, job.config.frame_rate or None)
    return progress(frames, label, len(segments), "segment")


def _fit(job: VideoJob, windows: Iterable[Window], most: float, *, is_final: bool) -> Network:
    """Trains on at most `most` samples of these windows."""
    config, checkpoints = job.config, job.workdir / CHECKPOINTS if job.workdir and is_final else None
    with FeatureStore(min(config.samples, math.ceil(most)), job.workdir) as store:
        count = draw(windows, store, config.seed, _FLOW_NOISE if config.input == "motion" else 0)
        if count < MIN_SAMPLES:
            raise UserError(f"training needs at least {MIN_SAMPLES} clips, and the footage gives {count}")
        samples = Rows(store, np.arange(count))
        state = fit_state(config, samples, checkpoints)
        if config.input != "motion":
            return Network(state, {})
        terms = SampleScorer(config, state)(some_of(samples, _SAMPLES_FOR_LEVELS, 0).astype(np.float32)).terms
    return Network(state, {name: float(np.quantile(values, _LEVEL)) for name, values in terms.items()})


def _unscored(config: ConfigDict, survey: Survey) -> Terms:
    return {name: np.full(len(survey.seconds), np.nan) for name in term_names(config)}


def _fill(table: Terms, steps: range, scored: Iterable[Terms]) -> None:
    for step, terms in zip(steps, scored, strict=False):
        for name, values in terms.items():
            table[name][step] = values[0]


def on_clips(
    job: VideoJob, survey: Survey, clips: Clips, parts: list[Segment], held: np.ndarray
) -> tuple[State, Terms]:
    """The published network is too costly to train more than once, so some segments are held out.

    Returns:
        Its state, and its terms for each step. They are NaN for the steps that it has seen.
    """

    def windows(chosen: np.ndarray, label: str) -> Iterator[Iterator[Window]]:
        for frames in read(job, list(compress(parts, chosen)), label):
            clock = StepClock(survey.frame_rate, 0)
            yield clips(step for frame in frames if (step := clock.step(*frame)))

    most = clips.samples_per_step * (len(survey.seconds) + clips.delay * len(parts))
    state = _fit(job, chain.from_iterable(windows(~held, "sampling")), most, is_final=True).state
    scorer, unseen = WindowScorer(job.config, SampleScorer(job.config, state)), _unscored(job.config, survey)
    for stretch, own in zip(compress(survey.stretches, held), windows(held, "calibrating"), strict=True):
        _fill(unseen, stretch.steps, scorer.per_step(own, clips.grid))
    return state, unseen


def on_motion(
    job: VideoJob, survey: Survey, usual_speed: np.ndarray, steps: np.ndarray, *, is_final: bool
) -> Network:
    """Trains on the motion of the steps that are true in `steps`."""
    motion = survey.motion(usual_speed)
    flows = (flow for stretch in survey.stretches for flow in survey.flows(stretch, steps))
    windows = map(motion.window, progress(flows, "sampling", unit="frame"))
    return _fit(job, windows, motion.samples_per_step * steps.sum(), is_final=is_final)


def cross_fitted_motion(job: VideoJob, survey: Survey, usual_speed: np.ndarray) -> Terms:
    """Each half of the footage is scored by a network of the other half, in units of that one's `levels`."""
    motion, unseen = survey.motion(usual_speed), _unscored(job.config, survey)
    folds = folds_of(len(survey.seconds), 2)
    for is_held in (folds == 0, folds == 1):
        network = on_motion(job, survey, usual_speed, ~is_held, is_final=False)
        own = _unscored(job.config, survey)
        scorer = WindowScorer(job.config, SampleScorer(job.config, network.state))
        near = np.convolve(is_held, np.ones(2 * motion.delay + 1), "same") > 0
        for stretch in progress(survey.stretches, "calibrating", unit="segment"):
            windows = map(motion.window, survey.flows(stretch, near))
            _fill(own, stretch.steps, scorer.per_step(windows, motion.grid))
        for name, values in own.items():
            unseen[name][is_held] = values[is_held] / network.levels[name]
    return unseen
