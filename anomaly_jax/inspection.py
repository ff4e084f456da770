"""Inspects files, and writes the table and the report of their verdicts."""

import json
import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from anomaly_jax.data.listing import expand_folders
from anomaly_jax.detector import Detector
from anomaly_jax.prediction import Prediction
from anomaly_jax.progress import progress
from anomaly_jax.report.gallery import ANOMALOUS, NEAR, Gallery
from anomaly_jax.report.page import write_report
from anomaly_jax.tables import path_cell, table, text_cell, verdict_cells

log = logging.getLogger(__name__)

COLUMNS = "path", "class", "score", "threshold", "anomalous", "regions", "nearest_normal"


def _row(verdict: Prediction) -> list[object]:
    regions = [region._replace(score=round(region.score, 4))._asdict() for region in verdict.regions]
    names = path_cell(verdict.path), text_cell(verdict.class_name)
    return [
        *names,
        *verdict_cells(verdict),
        json.dumps(regions),
        verdict.nearest_normal,
        *verdict.terms.values(),
    ]


def inspect_files(model: Detector, paths: Sequence[str], out: Path, **options: Any) -> list[str]:
    """Writes `predictions.csv` and `report.html`. Returns a message for each file that was not read."""
    files = list(expand_folders(paths))
    errors: list[str] = []
    gallery, counts = Gallery(model.view.white), Counter[tuple[str, bool]]()
    verdicts = model.stream(files, on_error=lambda _, error: errors.append(str(error)), **options)
    with table(out / "predictions.csv", COLUMNS + model.terms) as add_row:
        for verdict in progress(verdicts, "inspecting", len(files)):
            add_row(_row(verdict))
            gallery.add(ANOMALOUS if verdict.anomalous else NEAR, verdict, str(verdict.path))
            counts[verdict.class_name, verdict.anomalous] += 1
    rows = [
        [name, str(counts[name, False]), str(counts[name, True])] for name in sorted({k for k, _ in counts})
    ]
    write_report(out, model.calibrations, gallery.figures(), [["Class", "Good", "Anomalous"], *rows], errors)
    alarms = sum(count for (_, anomalous), count in counts.items() if anomalous)
    log.info("%d of %d anomalous. Wrote %s and report.html", alarms, counts.total(), out / "predictions.csv")
    return errors
