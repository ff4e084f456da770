"""Scores videos and live sources, and writes the tables and the report of their verdicts."""

import json
import logging
import math
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from anomaly_jax.data.video.footage import as_videos
from anomaly_jax.data.video.frames import VideoSource
from anomaly_jax.data.video.timed import check_frame_rate, is_live_source, source_name
from anomaly_jax.errors import UnreadableImage, UserError
from anomaly_jax.evaluation.staging import Staging, staged
from anomaly_jax.models.events import MIN_SECONDS, PAUSE_SECONDS, Event, EventTracker
from anomaly_jax.models.video_detector import VideoDetector
from anomaly_jax.report.gallery import ANOMALOUS, NEAR, Gallery
from anomaly_jax.report.overlay_writer import picture_stem
from anomaly_jax.report.page import About, Report
from anomaly_jax.report.score_histogram import ScoreHistogram
from anomaly_jax.report.tables import AddRow, path_cell, table, verdict_cells
from anomaly_jax.report.timeline import TimelinePlot
from anomaly_jax.report.video_log import VideoLog
from anomaly_jax.report.video_overlay import overlay
from anomaly_jax.system.ownership import EVENTS, OVERLAYS, PREDICTIONS
from anomaly_jax.system.progress import progress

log = logging.getLogger(__name__)

_EVENT_COLUMNS = "path", "start", "end", "peak", "score", "box", "start_seconds", "end_seconds", "kind"


class VideoOptions(NamedTuple):
    """The options of `predict` for video, as its `--help` describes them."""

    ignore_mask: str | None = None
    frame_rate: float | None = None
    seconds: float = math.inf
    pause: float = PAUSE_SECONDS
    min_duration: float = MIN_SECONDS


@contextmanager
def _until_interrupted() -> Iterator[threading.Event]:
    """Ctrl-C is the usual end of a live source, so it must not lose the results."""
    stop = threading.Event()
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, lambda *_: stop.set()))
        yield stop


class _Inspection:
    """Fills the tables, and collects the report's data, while the videos are scored."""

    def __init__(
        self, model: VideoDetector, options: VideoOptions, add_row: AddRow, add_event: AddRow
    ) -> None:
        self._model, self._options, self._add_row, self._add_event = model, options, add_row, add_event
        self.histogram, self.gallery = ScoreHistogram(), Gallery(model.input_spec.white)
        self.timelines, self.errors, self.event_count = list[TimelinePlot](), list[str](), 0

    def _record(self, changes: list[Event], name: str, is_live: bool) -> None:
        for event in changes:
            if is_live:
                log.info("%s: %s", name, event.describe())
            if not event.ongoing:
                cells = event._asdict() | {"path": path_cell(name), "box": json.dumps(event.box)}
                self._add_event([cells[column] for column in _EVENT_COLUMNS])
                self.event_count += 1

    def watch(self, source: VideoSource, overlay_path: Path | None) -> None:
        """Scores each frame that can be read."""
        model, options, name, is_live = (
            self._model,
            self._options,
            str(source_name(source)),
            is_live_source(source),
        )
        video_log = VideoLog(model, name, EventTracker(options.pause, options.min_duration))
        verdicts = model.watch(source, frame_rate=options.frame_rate, ignore_mask=options.ignore_mask)
        with ExitStack() as stack:
            draw: Callable[..., None] | None = None
            stop = stack.enter_context(_until_interrupted()) if is_live else threading.Event()
            if is_live:
                log.info("Watching %s. Press Ctrl-C to stop, and to write the results", name)
            try:
                for frame, verdict in progress(verdicts, name, unit="frame"):
                    if stop.is_set() or verdict.seconds >= options.seconds:
                        break
                    if overlay_path:
                        draw = draw or stack.enter_context(overlay(overlay_path, model.input_spec.white))
                        draw(frame, verdict)
                    numbers = *verdict_cells(verdict), *verdict.terms.values()
                    self._add_row([path_cell(name), verdict.frame, *numbers, verdict.seconds, verdict.kind])
                    self.histogram.add(verdict.class_name, verdict.score, verdict.anomalous)
                    section = ANOMALOUS if verdict.anomalous else NEAR
                    self._record(video_log.add(frame, verdict, section), name, is_live)
            except UnreadableImage as error:
                self.errors.append(str(error))
        self._record(video_log.finish(self.timelines), name, is_live)
        self.gallery.merge(video_log.gallery)


def _write(
    model: VideoDetector,
    sources: Sequence[VideoSource],
    staging: Staging,
    overlays: bool,
    options: VideoOptions,
) -> list[str]:
    out, in_use = staging.folder, staging.names_in_use() if overlays else []
    columns = "path", "frame", "score", "threshold", "anomalous", *model.terms, "seconds", "kind"
    with table(out / PREDICTIONS, columns) as add_row, table(out / EVENTS, _EVENT_COLUMNS) as add_event:
        inspection = _Inspection(model, options, add_row, add_event)
        for number, source in enumerate(sources, start=1):
            path = source if isinstance(source, Path) else Path("live")
            stem = picture_stem(str(number), path, {OVERLAYS: ".mp4"}, in_use)
            inspection.watch(source, out / OVERLAYS / f"{stem}.mp4" if overlays else None)
    Report(
        model.calibrations,
        inspection.gallery.figures(),
        inspection.histogram,
        errors=inspection.errors,
        timelines=inspection.timelines,
        about=About.of(model),
    ).write(out)
    if not inspection.histogram.total:
        staging.mark_empty()
    log.info("Events: %d", inspection.event_count)
    return inspection.errors


def inspect_videos(
    model: VideoDetector, paths: Sequence[str], out: Path, options: VideoOptions, *, overlays: bool = False
) -> list[str]:
    """Writes `predictions.csv`, `events.csv`, `report.html` and, if asked, `overlays/`.

    Returns a message for each video that was not read, and for each file that could not be replaced.
    """
    check_frame_rate(options.frame_rate)
    if not options.seconds > 0:
        raise UserError(f"--seconds must be positive, not {options.seconds:g}")
    sources = as_videos(paths)
    files = [source for source in sources if isinstance(source, Path)]
    with staged(out, "predict", tables=[PREDICTIONS, EVENTS], inputs=files) as staging:
        errors = _write(model, sources, staging, overlays, options)
    return errors + staging.errors
