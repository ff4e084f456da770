"""Inspects files, and writes their table, their overlays and masks, and the report."""

import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from anomaly_jax.data.images import Frame, ImageSource
from anomaly_jax.data.layout.listing import entries, expand_folders, image_suffixes
from anomaly_jax.data.suffixes import VIDEO_SUFFIXES
from anomaly_jax.data.video.frames import read_frames
from anomaly_jax.errors import UnreadableImage, UserError
from anomaly_jax.evaluation.batch_predict import Result, batch_predict
from anomaly_jax.evaluation.staging import Staging, staged
from anomaly_jax.models.detector import Detector
from anomaly_jax.models.input_checks import InputWarnings
from anomaly_jax.models.prediction import Prediction
from anomaly_jax.parallel import hosts
from anomaly_jax.report.gallery import ANOMALOUS, NEAR, Gallery
from anomaly_jax.report.overlay_writer import OverlayWriter
from anomaly_jax.report.page import About, Report
from anomaly_jax.report.rows import PictureWriter, Row, row_of
from anomaly_jax.report.score_histogram import ScoreHistogram
from anomaly_jax.report.tables import path_cell, table, text_cell, verdict_cells
from anomaly_jax.system.ownership import (
    MASKS,
    OVERLAYS,
    PICTURES_MARKER,
    PREDICTIONS,
    outputs_in,
    record_file,
)
from anomaly_jax.system.progress import progress

log = logging.getLogger(__name__)

COLUMNS = "path", "class", "score", "threshold", "anomalous", "regions", "nearest_normal", "overlay", "mask"
_FRAME_DIGITS = 6


class _Inputs:
    """The images of some files. A video gives its frames."""

    def __init__(self, files: Sequence[ImageSource]) -> None:
        self._files, self.errors = files, list[str]()
        self.has_video = any(map(self._is_video, files))
        self._frames = dict[str, Frame]()

    @staticmethod
    def _is_video(file: ImageSource) -> bool:
        return Path(str(file)).suffix.lower() in VIDEO_SUFFIXES - image_suffixes()

    def __iter__(self) -> Iterator[ImageSource]:
        for file in self._files:
            if not self._is_video(file):
                yield file
                continue
            try:
                for number, pixels in enumerate(read_frames(Path(str(file)))):
                    frame = Frame(str(file), number, pixels)
                    self._frames[frame.name] = frame
                    yield frame
            except UnreadableImage as error:
                self.errors.append(str(error))

    def take(self, name: str) -> ImageSource:
        """The source that a verdict is about. A frame is not kept after this."""
        return self._frames.pop(name, name)


def _write(
    model: Detector, inputs: _Inputs, results: Iterable[Result[list[str]] | str], staging: Staging
) -> list[str]:
    gallery, histogram, errors = Gallery(model.input_spec.white), ScoreHistogram(), inputs.errors
    warnings, rows = InputWarnings(), list[Row]()
    columns = *COLUMNS, *model.terms, "warning", "defect_type", *(["frame"] if inputs.has_video else ())
    with table(staging.folder / PREDICTIONS, columns) as add_row:
        for result in results:
            if isinstance(result, str):
                errors.append(result)
                continue
            verdict, (regions, picture, *overlay_and_mask) = result
            source = inputs.take(str(verdict.path))
            path, frame = (source.source, source.number) if isinstance(source, Frame) else (source, "")
            names = path_cell(path), text_cell(verdict.class_name)
            cells = *verdict_cells(verdict), regions, verdict.nearest_normal, *overlay_and_mask
            last = verdict.warning, text_cell(verdict.defect_type), frame
            add_row([*names, *cells, *verdict.terms.values(), *last][: len(columns)])
            warnings.add(verdict)
            gallery.add(ANOMALOUS if verdict.anomalous else NEAR, verdict, source)
            histogram.add(verdict.class_name, verdict.score, verdict.anomalous)
            rows.append(row_of(verdict, picture))
    if note := " ".join(warnings.summary()):
        log.warning("%s", note)
    Report(
        model.calibrations,
        gallery.figures(),
        histogram,
        errors=errors,
        note=note,
        rows=rows,
        about=About.of(model),
    ).write(staging.folder)
    if not histogram.total:
        staging.mark_empty()
    log.info("%d of %d anomalous", histogram.alarms, histogram.total)
    return errors


def _check_picture_folders(out: Path, paths: Sequence[str]) -> None:
    """Refuses to write pictures into a folder of the user's own files, such as ground-truth masks."""
    for folder in (out / OVERLAYS, out / MASKS):
        if folder.resolve() in {Path(path).resolve() for path in paths}:
            raise UserError(f"{out}: its overlays or masks are among the inputs; choose another --out")
        if not folder.is_dir() or record_file(out, "predict").exists() or (folder / PICTURES_MARKER).exists():
            continue
        if entries(folder) and not outputs_in(folder):
            raise UserError(f"{folder}: holds files that predict did not write; choose another --out")


def _ignore_mask_files(source: str | None) -> list[Path]:
    if not source:
        return []
    return entries(Path(source)) if Path(source).is_dir() else [Path(source)]


def inspect_files(
    model: Detector, paths: Sequence[str], out: Path, *, overlays: bool = True, **options: Any
) -> list[str]:
    """Writes `predictions.csv`, `report.html` and, if asked, `overlays/` and `masks/`.

    Returns a message for each file that was not read, or that could not be replaced.
    """
    files = list(expand_folders(paths))
    images, white = _Inputs(files), model.input_spec.white
    if images.has_video and hosts.are_several():
        raise UserError("a video is inspected on one host; remove --coordinator")
    if overlays:
        _check_picture_folders(out, paths)
    inputs = [*map(str, files), *map(str, _ignore_mask_files(options.get("ignore_mask")))]
    with staged(out, "predict", tables=[PREDICTIONS], inputs=inputs) as staging:
        if overlays:
            digits = _FRAME_DIGITS if images.has_video else len(str(len(files)))
            in_use = hosts.broadcast_from_first(staging.names_in_use)
            overlay_writer = OverlayWriter(staging.folder, digits, white, in_use)
            pictures = PictureWriter(staging.folder, "predict", white)

        def describe(index: int, pixels: np.ndarray, verdict: Prediction) -> list[str]:
            regions = json.dumps([region.as_dict() for region in verdict.regions])
            if not overlays:
                return [regions, "", "", ""]
            picture = pictures.add(str(index), pixels, verdict)
            return [regions, picture, *overlay_writer.add(index, pixels, verdict)]

        results = batch_predict(model, images, describe, **options)
        if hosts.is_first():
            total = None if images.has_video else len(files)
            errors = _write(model, images, progress(results, "inspecting", total), staging)
        else:
            errors = [result for result in results if isinstance(result, str)]
    return errors + staging.errors
