"""Inspects files, and writes their table, their overlays and masks, and the report."""

import json
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from anomaly_jax.data.layout.listing import entries, expand_folders
from anomaly_jax.errors import UserError
from anomaly_jax.evaluation.batch_predict import Result, batch_predict
from anomaly_jax.evaluation.staging import Staging, staged
from anomaly_jax.models.detector import Detector
from anomaly_jax.models.input_checks import InputWarnings
from anomaly_jax.models.prediction import Prediction
from anomaly_jax.parallel import hosts
from anomaly_jax.report.gallery import ANOMALOUS, NEAR, Gallery
from anomaly_jax.report.overlay_writer import OverlayWriter
from anomaly_jax.report.page import Report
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


def _write(model: Detector, results: Iterable[Result[list[str]] | str], staging: Staging) -> list[str]:
    gallery, histogram, errors = Gallery(model.input_spec.white), ScoreHistogram(), []
    warnings = InputWarnings()
    with table(staging.folder / PREDICTIONS, (*COLUMNS, *model.terms, "warning", "defect_type")) as add_row:
        for result in results:
            if isinstance(result, str):
                errors.append(result)
                continue
            verdict, (regions, *pictures) = result
            names = path_cell(verdict.path), text_cell(verdict.class_name)
            cells = *verdict_cells(verdict), regions, verdict.nearest_normal, *pictures
            add_row(
                [*names, *cells, *verdict.terms.values(), verdict.warning, text_cell(verdict.defect_type)]
            )
            warnings.add(verdict)
            gallery.add(ANOMALOUS if verdict.anomalous else NEAR, verdict, str(verdict.path))
            histogram.add(verdict.class_name, verdict.score, verdict.anomalous)
    if note := " ".join(warnings.summary()):
        log.warning("%s", note)
    Report(model.calibrations, gallery.figures(), histogram, errors=errors, note=note).write(staging.folder)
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
    if overlays:
        _check_picture_folders(out, paths)
    inputs = [*map(str, files), *map(str, _ignore_mask_files(options.get("ignore_mask")))]
    with staged(out, "predict", tables=[PREDICTIONS], inputs=inputs) as staging:
        overlay_writer = None
        if overlays:
            overlay_writer = OverlayWriter(
                staging.folder,
                files,
                model.input_spec.white,
                hosts.broadcast_from_first(staging.names_in_use),
            )

        def describe(index: int, pixels: np.ndarray, verdict: Prediction) -> list[str]:
            regions = json.dumps([region.as_dict() for region in verdict.regions])
            pictures = overlay_writer.add(index, pixels, verdict) if overlay_writer else ["", ""]
            return [regions, *pictures]

        results = batch_predict(model, files, describe, **options)
        if hosts.is_first():
            errors = _write(model, progress(results, "inspecting", len(files)), staging)
        else:
            errors = [result for result in results if isinstance(result, str)]
    return errors + staging.errors
