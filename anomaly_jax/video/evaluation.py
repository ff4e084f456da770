"""Measures a model on videos whose frames have labels."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from anomaly_jax import metrics
from anomaly_jax.errors import UserError
from anomaly_jax.evaluation import Evaluation
from anomaly_jax.progress import progress
from anomaly_jax.report.gallery import Gallery, section_of
from anomaly_jax.report.timeline import Timeline
from anomaly_jax.video.detector import VideoDetector, labels_of
from anomaly_jax.video.footage import Video


def scaled_per_video(terms: np.ndarray, weights: Sequence[float]) -> np.ndarray:
    """The papers' score, which needs a whole video and finds a worst frame in each, however normal.

    >>> scaled_per_video(np.array([[1.0, 5.0], [3.0, 5.0]]), weights=[1, 1]).tolist()
    [0.0, 1.0]
    """
    return (terms - terms.min(axis=0)) / np.maximum(np.ptp(terms, axis=0), 1e-12) @ weights


def _score(model: VideoDetector, video: Video, result: Evaluation) -> tuple[np.ndarray, np.ndarray]:
    """A row of the score and its terms for each frame, and the labels."""
    [calibration] = model.calibrations.values()
    rows, timeline, shown = [], Timeline(video.name, calibration.threshold), Gallery(per_class=1)
    for frame, verdict in progress(model.watch(video.source), f"testing {video.name}", unit="frame"):
        rows.append((verdict.score, *verdict.terms.values()))
        timeline.add(verdict.score)
        labelled = video.labels is not None and video.labels[verdict.frame : verdict.frame + 1].any()
        named = replace(verdict, path=f"{video.name}, frame {verdict.frame}")
        shown.add(section_of(bool(labelled), verdict.anomalous), named, frame)
    labels = labels_of(video, len(rows))
    # Neighbouring frames look alike, so a video offers only one for each section.
    result.gallery.merge(shown)
    result.timelines.append(timeline.plot(labels))
    return np.array(rows), labels


def evaluate(model: VideoDetector, videos: Sequence[Video]) -> Evaluation:
    """Pools the frames of all the videos that can be read."""
    result, scored = Evaluation(Gallery(model.view.white)), []
    for video in videos:
        try:
            scored.append(_score(model, video, result))
        except UserError as error:
            result.errors.append(str(error))
    if scored:
        [(name, calibration)] = model.calibrations.items()
        table, anomalous = map(np.concatenate, zip(*scored, strict=True))
        weights = [model.config.score[term] for term in model.terms]
        rescaled = np.concatenate([scaled_per_video(rows[:, 1:], weights) for rows, _ in scored])
        columns = dict(zip(("frame", *model.terms), table.T, strict=True)) | {"per_video_scaled": rescaled}
        result.add(name, metrics.aurocs(columns, anomalous), table[:, 0] > calibration.threshold, anomalous)
    result.log()
    return result
