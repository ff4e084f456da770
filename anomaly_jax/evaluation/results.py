"""The metrics of a test on images or on video, and the files that show them."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from anomaly_jax.evaluation import metrics
from anomaly_jax.models.calibration import Calibration
from anomaly_jax.parallel import hosts
from anomaly_jax.report.figures import Figure
from anomaly_jax.report.gallery import Gallery
from anomaly_jax.report.page import About, Report
from anomaly_jax.report.rows import Row
from anomaly_jax.report.score_histogram import ScoreHistogram
from anomaly_jax.report.tables import path_cell, table, text_cell
from anomaly_jax.report.timeline import TimelinePlot
from anomaly_jax.system.files import write_json
from anomaly_jax.system.ownership import EVALUATION

log = logging.getLogger(__name__)

_OUTCOMES = {
    (False, False): "passed",
    (False, True): "false alarm",
    (True, False): "miss",
    (True, True): "found",
}
"""By whether an image is defective, and whether it raised an alarm."""


class Outcomes(NamedTuple):
    """An entry for each test input of a class."""

    scores: np.ndarray
    terms: Mapping[str, np.ndarray]
    alarms: np.ndarray
    anomalous: np.ndarray


@dataclass
class Evaluation:
    """The metrics of each class, a few example images, and the files that could not be read."""

    gallery: Gallery = field(default_factory=Gallery)
    classes: dict[str, dict[str, float]] = field(default_factory=dict)
    outcomes: dict[str, Outcomes] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)
    timelines: list[TimelinePlot] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What a reader must know to trust the figures."""
    more_figures: dict[str, list[Figure]] = field(default_factory=dict)
    """Sections of the report that follow the gallery's."""
    rows: list[Row] = field(default_factory=list)
    """Of a test on images."""
    type_recalls: dict[str, dict[str, float]] = field(default_factory=dict)
    """By class, and by type of defect."""

    def note(self, text: str) -> None:
        log.warning("%s", text)
        self.notes.append(f"{text}.")

    def add(self, name: str, row: dict[str, float], outcomes: Outcomes) -> None:
        rates = metrics.alarm_rates(outcomes.alarms, outcomes.anomalous)
        by_term = metrics.aurocs(outcomes.terms, outcomes.anomalous) if len(outcomes.terms) > 1 else {}
        self.classes[name] = row | rates | by_term
        self.outcomes[name] = outcomes

    def merge(self, other: "Evaluation") -> None:
        """Adds the metrics, errors and notes of another evaluation."""
        self.classes |= other.classes
        self.outcomes |= other.outcomes
        self.type_recalls |= other.type_recalls
        self.errors += other.errors
        self.notes += other.notes

    @property
    def mean(self) -> dict[str, float]:
        """Each metric's mean over the classes. The false-alarm rate and the recall pool all inputs."""
        keys = dict.fromkeys([*metrics.TITLES, *(key for row in self.classes.values() for key in row)])
        columns = {key: [row[key] for row in self.classes.values() if key in row] for key in keys}
        pairs = [(x.alarms, x.anomalous) for x in self.outcomes.values()]
        pooled = metrics.alarm_rates(*np.concatenate(pairs, axis=1)) if pairs else {}
        return {key: float(np.mean(values)) for key, values in columns.items() if values} | pooled

    @property
    def metrics(self) -> dict[str, Any]:
        by_type = {"recall_by_type": self.type_recalls} if self.type_recalls else {}
        return {"mean": self.mean, "classes": self.classes} | by_type

    def table(self) -> list[list[str]]:
        """A header, then a row of percentages per class and one for their mean."""
        mean = self.mean
        rows = list(self.classes.items())
        if len(rows) > 1:
            rows.append(("mean", mean))
        cells = [[name, *(f"{100 * row[k]:.2f}" if k in row else "-" for k in mean)] for name, row in rows]
        return [["Class", *(f"{metrics.title(k)} %" for k in mean)], *cells] if mean else []

    def log(self) -> None:
        if lines := self.table():
            widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
            log.info("%s", "\n".join("  ".join(map(str.rjust, row, widths)) for row in lines))

    def _histogram(self, calibrations: dict[str, Calibration]) -> ScoreHistogram:
        histogram = ScoreHistogram()
        for row in self.rows:
            alarm = row.score > calibrations[row.class_name].threshold
            histogram.add(row.class_name, row.score, alarm, bool(row.label))
        for name, (scores, _, alarms, anomalous) in self.outcomes.items() if not self.rows else ():
            for score, alarm, defective in zip(scores, alarms, anomalous.tolist(), strict=True):
                histogram.add(name, score, alarm, defective)
        return histogram

    def _write_rows(self, file: Path, calibrations: dict[str, Calibration]) -> None:
        columns = "path", "class", "label", "score", "threshold", "anomalous", "outcome", "defect_type"
        with table(file, columns) as add_row:
            for row in self.rows:
                threshold = calibrations[row.class_name].threshold
                alarm = row.score > threshold
                names = path_cell(row.name), text_cell(row.class_name), text_cell(row.label or "good")
                outcome = _OUTCOMES[bool(row.label), alarm]
                add_row(
                    [*names, row.score, threshold, str(alarm).lower(), outcome, text_cell(row.defect_type)]
                )

    def write(
        self, folder: Path, calibrations: dict[str, Calibration], about: About, *, linked: bool = False
    ) -> None:
        """Writes `metrics.json`, `report.html` and, for images, `evaluation.csv`.

        Args:
            linked: whether each class has a report of its own, in a folder of its name.
        """
        if not hosts.is_first():
            return
        write_json(folder / "metrics.json", self.metrics)
        if self.rows:
            self._write_rows(folder / EVALUATION, calibrations)
        Report(
            calibrations,
            self.gallery.figures() | self.more_figures,
            self._histogram(calibrations),
            self.table(),
            self.errors,
            " ".join(self.notes),
            linked,
            self.timelines,
            self.rows,
            about,
        ).write(folder)
