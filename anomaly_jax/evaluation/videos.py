"""Measures a model on videos whose frames have labels."""

import hashlib
from collections.abc import Sequence

import numpy as np

from anomaly_jax.data.video.footage import Video
from anomaly_jax.errors import UserError
from anomaly_jax.evaluation import metrics
from anomaly_jax.evaluation.results import Evaluation, Outcomes
from anomaly_jax.models.events import EventTracker, FramePrediction
from anomaly_jax.models.video_detector import VideoDetector, labels_of
from anomaly_jax.report.gallery import Gallery, section_of
from anomaly_jax.report.video_log import VideoLog
from anomaly_jax.system.progress import progress


def scaled_per_video(terms: np.ndarray, weights: Sequence[float]) -> np.ndarray:
    """The papers' score. It needs a whole video, and gives high scores even in a normal one.

    >>> scaled_per_video(np.array([[1.0, 5.0], [3.0, 5.0]]), weights=[1, 1]).tolist()
    [0.0, 1.0]
    """
    return (terms - terms.min(axis=0)) / np.maximum(np.ptp(terms, axis=0), 1e-12) @ weights


def _score(model: VideoDetector, video: Video, result: Evaluation) -> tuple[np.ndarray, np.ndarray]:
    """A row of the score and its terms for each frame, and the labels. Learnt frames are left out."""

    def section(verdict: FramePrediction) -> str:
        labelled = video.labels is not None and video.labels[verdict.frame : verdict.frame + 1].any()
        return section_of(bool(labelled), verdict.anomalous)

    video_log = VideoLog(model, video.name, EventTracker())
    rows, digest = [], hashlib.sha256()
    for frame, verdict in progress(model.watch(video.source), video.name, unit="frame"):
        video_log.add(frame, verdict, section(verdict))
        rows.append((verdict.score, *verdict.terms.values()))
        digest.update(np.ascontiguousarray(frame).data)
    labels = labels_of(video, len(rows))
    result.gallery.merge(video_log.gallery)
    video_log.finish(result.timelines, labels)
    if model.has_learnt(digest.digest()):
        result.note(f"{video.name}: was trained on, so its normal frames are left out of the metrics")
        return np.array(rows)[labels], labels[labels]
    return np.array(rows), labels


def evaluate(model: VideoDetector, videos: Sequence[Video]) -> Evaluation:
    """Pools the frames of all the videos that can be read."""
    result, scored = Evaluation(Gallery(model.input_spec.white)), []
    for video in videos:
        try:
            scored.append(_score(model, video, result))
        except UserError as error:
            result.errors.append(str(error))
    if scored := [(rows, labels) for rows, labels in scored if len(labels)]:
        [(name, calibration)] = model.calibrations.items()
        table, anomalous = map(np.concatenate, zip(*scored, strict=True))
        weights = [model.base_terms.get(term, 0) for term in model.terms]
        rescaled = np.concatenate([scaled_per_video(rows[:, 1:], weights) for rows, _ in scored])
        scores, terms = table[:, 0], dict(zip(model.terms, table.T[1:], strict=True))
        row = metrics.aurocs({"frame": scores, "per_video_scaled": rescaled}, anomalous)
        result.add(name, row, Outcomes(scores, terms, scores > calibration.threshold, anomalous))
    result.log()
    return result
