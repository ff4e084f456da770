"""From normal footage to a calibrated model."""

import logging
import math
from itertools import compress

import numpy as np
from ml_collections import ConfigDict

from anomaly_jax.data.ignore_masks import read_ignore_masks
from anomaly_jax.data.tiling import InputSpec, TileLayout
from anomaly_jax.data.video.footage_stats import FootageStats, Segment, runs
from anomaly_jax.models.base_model import ProductClass
from anomaly_jax.models.camera_faults import UsualCamera
from anomaly_jax.models.video_calibration import suspect_frames
from anomaly_jax.training.videos import VideoJob
from cman_jax.core import State, Terms, fit_weights, weigh
from cman_jax.video import networks
from cman_jax.video.calibrating import calibrate, cross_fitted_terms
from cman_jax.video.clips import Clips
from cman_jax.video.model import VideoModel
from cman_jax.video.motion import CELL
from cman_jax.video.perspective import usual_speed
from cman_jax.video.scoring import max_rate_of
from cman_jax.video.segments import frames_in, split, thinned, usable
from cman_jax.video.state import VideoState
from cman_jax.video.steps import frames_per_step
from cman_jax.video.survey import Survey

log = logging.getLogger(__name__)

_MOST_ZOOM = 1.52
"""Enlarging a small frame further only costs time."""
_MOST_STEPS = 45_000
"""Of longer footage, evenly spaced parts are learnt."""


def _input_spec(config: ConfigDict, footage: FootageStats) -> InputSpec:
    if config.input == "clips":
        height, width = config.clips.frame
        return InputSpec(height, width, 1, footage.white)
    side = min(config.view.size, max(64, round(_MOST_ZOOM * math.sqrt(max(map(math.prod, footage.sizes))))))
    return InputSpec.fit(side, [width / height for height, width in footage.sizes], CELL, footage.white)


def _weighted(
    config: ConfigDict, unseen: Terms, scored: np.ndarray
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The weight of each of the network's terms, and their sum for each step."""
    weights = fit_weights(config, {name: values[scored] for name, values in unseen.items()})
    return weights, np.sum(list(weigh(unseen, weights).values()), axis=0)


def _normal_steps(survey: Survey, segments: list[Segment], motion: np.ndarray, extra: Terms) -> np.ndarray:
    """All but the few stretches that are clearly unlike the rest, which are named."""
    series = [motion, *(values.clip(min=survey.terms[name].least_limit) for name, values in extra.items())]
    suspect = np.any([suspect_frames(values) for values in series], axis=0)
    for (video, _, _), stretch in zip(segments, survey.stretches, strict=True):
        for start, stop in runs(suspect[stretch.steps]):
            times = (survey.seconds[stretch.steps[index]] - stretch.offset for index in (start, stop - 1))
            log.warning(
                "Leaving out %s from %.1f s to %.1f s: it is clearly unlike the rest. "
                "If it is normal, use extend",
                *(video.name, *times),
            )
    return ~suspect


def _on_motion(
    job: VideoJob, survey: Survey, segments: list[Segment], extra: Terms
) -> tuple[State, Terms, np.ndarray]:
    """The state, each step's terms from a network that has not seen it, and the steps that are learnt."""
    plain = survey.motion(None)
    speeds = ((flow.field * plain.gains)[..., 0] for own in survey.stretches for flow in survey.flows(own))
    usual = usual_speed(speeds, plain.grid)
    unseen = networks.cross_fitted_motion(job, survey, usual)
    scored = ~np.isnan(unseen["reconstruction"])
    learnt = _normal_steps(survey, segments, np.nan_to_num(_weighted(job.config, unseen, scored)[1]), extra)
    state, levels = networks.on_motion(job, survey, usual, learnt, is_final=True)
    views = list(compress(survey.views, learnt[survey.look_steps]))
    video = VideoState(
        usual_speed=usual, camera=UsualCamera.of(views, survey.longest_repeat, survey.seconds[-1])
    )
    return state._replace(video=video), {name: levels[name] * unseen[name] for name in unseen}, learnt


def train(job: VideoJob) -> VideoModel:
    """Trains on the footage, and sets the threshold from scores of parts that were left out in turn."""
    config, input_spec = job.config, _input_spec(job.config, job.footage)
    rate = config.frame_rate or job.footage.frame_rate
    per_step = frames_per_step(rate, max_rate_of(config))
    segments = usable(job.footage.segments, per_step)
    masks = read_ignore_masks(config.ignore_mask, [job.camera], sizes={job.camera: job.footage.sizes[0]})
    ignored = masks.get(job.camera)
    if config.input == "motion":
        segments = thinned(segments, _MOST_STEPS * per_step, per_step)
    else:
        segments, held = split(segments, config.holdout[1])
    with Survey(config, input_spec, rate, ignored, frames_in(segments), job.workdir) as survey:
        for frames in networks.read(job, segments, "looking"):
            survey.add(frames)
        extra, learnt = cross_fitted_terms(survey), np.ones(len(survey.seconds), bool)
        if config.input == "motion":
            state, unseen, learnt = _on_motion(job, survey, segments, extra)
        else:
            state, unseen = networks.on_clips(job, survey, Clips(config, input_spec, ignored), segments, held)
    scored = learnt & ~np.isnan(unseen["reconstruction"])
    weights, motion = _weighted(config, unseen, scored)
    calibration, terms = calibrate(
        survey, motion, extra, config.false_alarm_rate, learnt=learnt, scored=scored
    )
    video = (state.video or VideoState())._replace(frame_rate=np.array(rate) if rate else None)
    product = ProductClass(calibration, None, terms, TileLayout(ignored=ignored))
    return VideoModel(
        config, input_spec, {job.camera: product}, state._replace(weights=weights, video=video), job.run
    )
