"""Scores videos, and writes the tables and the report of their verdicts."""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from anomaly_jax.data.video.footage import Video
from anomaly_jax.data.video.frames import expand_videos, frame_rate
from anomaly_jax.errors import UnreadableImage
from anomaly_jax.evaluation.staging import Staging, staged
from anomaly_jax.models.events import Event, FramePrediction, events
from anomaly_jax.models.video_detector import VideoDetector
from anomaly_jax.report.gallery import ANOMALOUS, NEAR, Gallery
from anomaly_jax.report.overlay_writer import picture_stem
from anomaly_jax.report.page import About, Report
from anomaly_jax.report.score_histogram import ScoreHistogram
from anomaly_jax.report.tables import AddRow, path_cell, table, verdict_cells
from anomaly_jax.report.timeline import Timeline
from anomaly_jax.report.video_log import VideoLog
from anomaly_jax.report.video_overlay import overlay
from anomaly_jax.system.ownership import EVENTS, OVERLAYS, PREDICTIONS

log = logging.getLogger(__name__)

_LISTED_EVENTS = 200


class _Inspection:
    """Collects the report's data while the videos are scored."""

    def __init__(self, model: VideoDetector, add_row: AddRow) -> None:
        self._model, self._add_row, self.histogram = model, add_row, ScoreHistogram()
        self.gallery = Gallery(model.input_spec.white)
        self.timelines = list[Timeline]()
        self.errors = list[str]()

    def verdicts(self, path: Path, overlay_path: Path | None) -> Iterator[FramePrediction]:
        """Yields a verdict for each frame that can be read."""
        video_log = VideoLog(self._model, Video(path))
        with ExitStack() as stack:
            draw: Callable[..., None] | None = None
            try:
                for frame, verdict in video_log.watch(
                    lambda verdict: ANOMALOUS if verdict.anomalous else NEAR
                ):
                    if verdict.frame == 0:
                        self.timelines.append(video_log.timeline)
                        if overlay_path:
                            white = self._model.input_spec.white
                            draw = stack.enter_context(overlay(overlay_path, frame_rate(path), white))
                    if draw:
                        draw(frame, verdict)
                    self._add_row(
                        [path_cell(path), verdict.frame, *verdict_cells(verdict), *verdict.terms.values()]
                    )
                    self.histogram.add(verdict.class_name, verdict.score, verdict.anomalous)
                    yield verdict
            except UnreadableImage as error:
                self.errors.append(str(error))
        self.gallery.merge(video_log.gallery)


def _write(model: VideoDetector, videos: Sequence[Path], staging: Staging, overlays: bool) -> list[str]:
    out, listed, count = staging.folder, list[Event](), 0
    in_use = staging.names_in_use() if overlays else []
    columns = "path", "frame", "score", "threshold", "anomalous", *model.terms
    with (
        table(out / PREDICTIONS, columns) as add_row,
        table(out / EVENTS, Event._fields) as add_event,
    ):
        inspection = _Inspection(model, add_row)
        for number, path in enumerate(videos, start=1):
            stem = picture_stem(str(number), path, {OVERLAYS: ".mp4"}, in_use)
            overlay_path = out / OVERLAYS / f"{stem}.mp4" if overlays else None
            for event in events(inspection.verdicts(path, overlay_path)):
                add_event([path_cell(path), *event[1:-1], json.dumps(event.box)])
                listed = sorted([*listed, event], key=lambda e: -e.score)[:_LISTED_EVENTS]
                count += 1
    rows = [[str(e.path), *map(str, (e.start, e.end, e.peak)), f"{e.score:.2f}", str(e.box)] for e in listed]
    Report(
        model.calibrations,
        inspection.gallery.figures(),
        inspection.histogram,
        [["Events, the worst first", "Start", "End", "Peak", "Score", "Box"], *rows] if rows else [],
        inspection.errors,
        f"Events: {count}.",
        timelines=[timeline.plot() for timeline in inspection.timelines],
        about=About.of(model),
    ).write(out)
    if not inspection.histogram.total:
        staging.mark_empty()
    log.info("Events: %d", count)
    return inspection.errors


def inspect_videos(
    model: VideoDetector, paths: Sequence[str], out: Path, *, overlays: bool = False
) -> list[str]:
    """Writes `predictions.csv`, `events.csv`, `report.html` and, if asked, `overlays/`.

    Returns a message for each video that was not read, and for each file that could not be replaced.
    """
    videos = list(expand_videos(paths))
    with staged(out, "predict", tables=[PREDICTIONS, EVENTS], inputs=videos) as staging:
        errors = _write(model, videos, staging, overlays)
    return errors + staging.errors
