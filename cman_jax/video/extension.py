"""Makes a stretch of video that was a false alarm normal."""

import logging
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import dropwhile, takewhile
from typing import TYPE_CHECKING

import numpy as np

from anomaly_jax.data.video.footage import Video, Videos, read_footage
from anomaly_jax.data.video.timed import TimedFrame, read_timed
from anomaly_jax.errors import UserError
from anomaly_jax.models.camera_faults import UsualCamera
from anomaly_jax.models.events import FAULTS, FROZEN
from anomaly_jax.ops.coreset import farthest_points
from cman_jax.video.survey import Survey

if TYPE_CHECKING:
    from cman_jax.video.model import VideoModel

log = logging.getLogger(__name__)

_AROUND_SECONDS = 1.0
"""A verdict depends on the frames around it, so these are learnt too."""
_MOST_SAMPLES = 1024
_NEAR_THRESHOLD = 0.7


def _stretch(
    model: "VideoModel", video: Video, start: float, end: float, rate: float | None
) -> Iterator[TimedFrame]:
    frames = read_timed(video.source, usual_rate=model.frame_rate, rate=rate)
    later = dropwhile(lambda frame: frame.seconds < start - _AROUND_SECONDS, frames)
    return takewhile(lambda frame: frame.seconds <= end + _AROUND_SECONDS, later)


def _unusual_samples(model: "VideoModel", survey: Survey) -> list[np.ndarray]:
    """Those that raise an alarm, or nearly so. They are thinned as they come, so memory stays flat."""
    kept, limit = list[np.ndarray](), _NEAR_THRESHOLD * model.product.calibration.threshold
    motion = survey.motion(model.video.usual_speed)
    for stretch in survey.stretches:
        for window in map(motion.window, survey.flows(stretch)):
            terms = model.calibrated(model.window_scorer.sample_terms(window.samples))
            kept += list(window.samples[np.sum(list(terms.values()), axis=0) > limit])
            if len(kept) > 2 * _MOST_SAMPLES:
                kept = [kept[index] for index in farthest_points(np.array(kept), _MOST_SAMPLES)]
    return kept


def extend(
    model: "VideoModel", videos: Videos, start: float, end: float, frame_rate: float | None
) -> "VideoModel":
    """See `VideoModel.extend`."""
    if model.config.input != "motion":
        raise UserError(
            "a model of the published recipe cannot be extended; train it again with the new videos"
        )
    footage = read_footage(videos).train
    if not 0 <= start < end or (len(footage) > 1 and (start, end) != (0, math.inf)):
        raise UserError("a stretch needs one video, a start from 0 up, and an end after its start")
    labelled = [video for video in footage if video.labels is not None and video.labels.any()]
    if labelled and end == math.inf:
        raise UserError(
            f"{labelled[0].name}: its labels mark anomalies; give the start and end of the normal stretch"
        )
    frames_of = partial(_stretch, model, start=start, end=end, rate=frame_rate)

    def kinds(judge: "VideoModel") -> Counter[str]:
        """Of the frames of the stretch. That of a normal frame is empty."""
        verdicts = (verdict for video in footage for _, verdict in judge.judge(frames_of(video), video.name))
        return Counter(verdict.kind for verdict in verdicts if start <= verdict.seconds <= end)

    if not (before := kinds(model)):
        raise UserError(f"{footage[0].name}: has no frame from {start:g} s to {end:g} s")
    product, video = model.product, model.video
    with Survey(
        model.config, model.input_spec, model.frame_rate, product.layout.ignored, before.total()
    ) as survey:
        for own in footage:
            survey.add(frames_of(own))
        if samples := [*(() if video.accepted is None else video.accepted), *_unusual_samples(model, survey)]:
            video = video._replace(accepted=np.array(samples, np.float32))
    if video.camera and (faults := sorted(before.keys() & set(FAULTS))):
        log.warning(
            "This footage was taken for a fault (%s). From now on, its like is not", ", ".join(faults)
        )
        seen = UsualCamera.of(survey.views, survey.longest_repeat, math.inf)
        video = video._replace(camera=video.camera.joined(seen, with_repeats=FROZEN in faults))
    terms = model.extra_terms.extend(product.terms, survey.descriptions)
    # mypy does not resolve the type of a field that is generic in a base class.
    new = replace(model, state=model.state._replace(video=video))  # type: ignore[arg-type]
    new = new.with_classes({name: replace(product, terms=terms) for name in model.classes})
    after, total = kinds(new), before.total()
    added = f"{total} frames, of which {total - before['']} were anomalous, and {total - after['']} still are"
    log.info("Learnt %s", added)
    return model.changed_to(new, "extend", added, allow_misses=False, content=survey.digest.hexdigest())
