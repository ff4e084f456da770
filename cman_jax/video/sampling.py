"""From normal footage to a calibrated model."""

import heapq
import math
from collections.abc import Iterable
from itertools import chain, compress, islice, pairwise

import numpy as np
from ml_collections import ConfigDict

from anomaly_jax.data.feature_store import FeatureStore, Rows
from anomaly_jax.data.tiling import InputSpec
from anomaly_jax.data.video.footage_stats import FootageStats, Segment, read_segments
from anomaly_jax.errors import UserError
from anomaly_jax.models.base_model import ProductClass
from anomaly_jax.models.calibration import Calibration
from anomaly_jax.models.terms import Descriptions, ExtraTerms, TermInput, TermState, thumbnail_of
from anomaly_jax.system.progress import progress
from anomaly_jax.training.holdout import held_out
from anomaly_jax.training.videos import VideoJob
from anomaly_jax.training.workdir import CHECKPOINTS
from cman_jax.core import MIN_SAMPLES, SampleScorer, State, fit_state, fit_weights, weigh
from cman_jax.settings import SCHEMA
from cman_jax.video.model import VideoModel, frame_terms, windower_of
from cman_jax.video.motion import CELL
from cman_jax.video.windows import Window, Windower

MIN_FRAMES = 32
_FRAMES_FOR_TERMS = 4096
_FLOW_NOISE = 0.005
"""In pixels a frame. It gives a scene in which nothing moves a scale to judge motion by."""
_LONGEST, _SHORTEST = 250, 8
"""Segment lengths. Whole segments are held out, as similar nearby frames would make the threshold too low."""


def split(segments: list[Segment], share: float) -> tuple[list[Segment], list[Segment]]:
    """Returns the segments to train on and the held-out ones, which are spread evenly over the footage."""
    segments = [segment for segment in segments if segment.length >= _SHORTEST]
    total, every = sum(segment.length for segment in segments), round(1 / share)
    if total < MIN_FRAMES:
        raise UserError(
            f"training needs at least {MIN_FRAMES} normal frames, in sequences of at least {_SHORTEST} "
            f"frames; it has {total}"
        )
    # Even short footage is calibrated on several segments, as one alone shows little variety.
    longest, parts = min(_LONGEST, max(2 * _SHORTEST, total // (4 * every))), []
    for video, start, stop in segments:
        edges = np.linspace(start, stop, 1 + math.ceil((stop - start) / longest)).round().astype(int).tolist()
        parts += [Segment(video, *pair) for pair in pairwise(edges)]
    held = held_out(np.arange(len(parts)), shares=(share, share))
    return list(compress(parts, ~held)), list(compress(parts, held))


def draw(windows: Iterable[Window], store: FeatureStore, seed: int, noise: float = 0) -> int:
    """Fills `store` with a random choice of samples, weighted by their interest. Returns their number.

    Each sample gets a random key, and the highest keys stay (Efraimidis and Spirakis, 2006).
    """
    random, kept = np.random.default_rng(seed), list[tuple[float, int]]()
    for window in windows:
        keys = window.interest / random.standard_exponential(len(window.interest))
        for index in np.flatnonzero(keys > (kept[0][0] if len(kept) == len(store) else 0)):
            if len(kept) < len(store):
                slot = len(kept)
            elif keys[index] > kept[0][0]:
                slot = heapq.heappop(kept)[1]
            else:
                continue
            heapq.heappush(kept, (keys[index], slot))
            sample = window.samples[index]
            store.write(slot, [(random.normal(sample, noise) if noise else sample).astype(np.float16)])
    return len(kept)


def _input_spec(config: ConfigDict, footage: FootageStats) -> InputSpec:
    if config.input == "clips":
        height, width = config.clips.frame
        return InputSpec(height, width, 1, footage.white)
    return InputSpec.fit(
        config.view.size, [width / height for height, width in footage.sizes], CELL, footage.white
    )


def _read(segments: list[Segment], label: str) -> Iterable[Iterable[np.ndarray]]:
    return progress(read_segments(segments), label, len(segments), "segment")


def _fit(job: VideoJob, windower: Windower, segments: list[Segment]) -> State:
    config = job.config
    most = math.ceil(
        windower.samples_per_frame * sum(segment.length + windower.delay for segment in segments)
    )
    with FeatureStore(min(config.samples, most), job.workdir) as store:
        windows = (window for frames in _read(segments, "sampling") for window in windower(frames))
        count = draw(windows, store, config.seed, _FLOW_NOISE if config.input == "motion" else 0)
        if count < MIN_SAMPLES:
            raise UserError(f"training needs at least {MIN_SAMPLES} clips, and the footage gives {count}")
        return fit_state(config, Rows(store, np.arange(count)), job.workdir and job.workdir / CHECKPOINTS)


def _fit_extra_terms(
    config: ConfigDict, input_spec: InputSpec, seen: list[Segment], unseen: list[Segment], scores: np.ndarray
) -> tuple[dict[str, TermState], np.ndarray]:
    """The extra terms, and the whole score of each unseen frame, given its base score."""
    terms = ExtraTerms(SCHEMA.terms_package, config)
    if not terms.names:
        return {}, scores

    def describe(segments: list[Segment], step: int) -> list[Descriptions]:
        frames = islice(chain.from_iterable(_read(segments, "extra terms")), 0, None, step)
        return [terms.describe(TermInput(thumbnail_of(input_spec.cut(frame)[0]))) for frame in frames]

    learnt = describe(seen, math.ceil(sum(segment.length for segment in seen) / _FRAMES_FOR_TERMS))
    held = np.arange(len(learnt) + len(scores)) >= len(learnt)
    padded = np.concatenate([np.zeros(len(learnt)), scores])
    return terms.fit(
        learnt + describe(unseen, 1), padded, folds=held.astype(int), learnt=~held, calibrates=held
    )


def train(job: VideoJob) -> VideoModel:
    """Trains on most of the footage, and calibrates the threshold on the rest."""
    config = job.config
    seen, unseen = split(job.footage.segments, config.holdout[1])
    input_spec = _input_spec(config, job.footage)
    windower = windower_of(config, input_spec)
    state = _fit(job, windower, seen)

    scorer = SampleScorer(config, state)
    rows = [
        [values[0] for values in terms.values()]
        for frames in _read(unseen, "calibrating")
        for _, terms in frame_terms(config, windower, scorer, frames)
    ]
    raw = dict(zip(scorer.terms, np.transpose(rows), strict=True))
    state = state._replace(weights=fit_weights(config, raw))
    scores = np.sum(list(weigh(raw, state.weights).values()), axis=0)
    term_states, scores = _fit_extra_terms(config, input_spec, seen, unseen, scores)
    product = ProductClass(Calibration.fit(scores, scores, config.false_alarm_rate), None, term_states)
    return VideoModel(config, input_spec, {job.camera: product}, state, job.run)
