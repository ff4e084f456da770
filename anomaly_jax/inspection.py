"""Inspects files, and writes their table, their overlays and masks, and the report."""

import json
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from anomaly_jax import hosts
from anomaly_jax.data.listing import expand_folders
from anomaly_jax.detector import Detector
from anomaly_jax.prediction import Prediction
from anomaly_jax.progress import progress
from anomaly_jax.report.album import Album
from anomaly_jax.report.gallery import ANOMALOUS, NEAR, Gallery
from anomaly_jax.report.page import Report
from anomaly_jax.report.tally import Tally
from anomaly_jax.sweep import Finding, sweep
from anomaly_jax.tables import path_cell, table, text_cell, verdict_cells

log = logging.getLogger(__name__)

COLUMNS = "path", "class", "score", "threshold", "anomalous", "regions", "nearest_normal", "overlay", "mask"


def _write(model: Detector, findings: Iterable[Finding], out: Path) -> list[str]:
    gallery, tally, errors = Gallery(model.view.white), Tally(), []
    with table(out / "predictions.csv", COLUMNS + model.terms) as add_row:
        for verdict, detail in findings:
            if verdict is None:
                errors.append(detail)
                continue
            regions, *pictures = detail
            names = path_cell(verdict.path), text_cell(verdict.class_name)
            cells = *verdict_cells(verdict), regions, verdict.nearest_normal, *pictures
            add_row([*names, *cells, *verdict.terms.values()])
            gallery.add(ANOMALOUS if verdict.anomalous else NEAR, verdict, str(verdict.path))
            tally.add(verdict.class_name, verdict.score, verdict.anomalous)
    Report(model.calibrations, gallery.figures(), tally, errors=errors).write(out)
    log.info(
        "%d of %d anomalous. Wrote %s and report.html", tally.alarms, tally.total, out / "predictions.csv"
    )
    return errors


def inspect_files(
    model: Detector, paths: Sequence[str], out: Path, overlays: bool = True, **options: Any
) -> list[str]:
    """Writes `predictions.csv`, `report.html` and, if asked, `overlays/` and `masks/`.

    Returns a message for each file that was not read.
    """
    files = list(expand_folders(paths))
    album = Album(out, files, model.view.white) if overlays else None

    def describe(place: int, pixels: np.ndarray, verdict: Prediction) -> list[str]:
        regions = json.dumps([region.as_dict() for region in verdict.regions])
        return [regions, *(album.add(place, pixels, verdict) if album else ("", ""))]

    findings = sweep(model, files, describe, **options)
    if not hosts.is_first():
        return [detail for verdict, detail in findings if verdict is None]
    return _write(model, progress(findings, "inspecting", len(files)), out)
