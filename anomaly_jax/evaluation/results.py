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
from anomaly_jax.report.page import Report
from anomaly_jax.report.score_histogram import ScoreHistogram
from anomaly_jax.report.timeline import TimelinePlot
from anomaly_jax.system.files import write_json

log = logging.getLogger(__name__)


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
        return {"mean": self.mean, "classes": self.classes}

    def table(self) -> list[list[str]]:
        """A header, then a row of percentages per class and one for their mean."""
        mean = self.mean
        rows = list(self.classes.items())
        if len(rows) > 1:
            rows.append(("mean", mean))
        cells = [[name, *(f"{100 * row[k]:.2f}" if k in row else "-" for k in mean)] for name, row in rows]
        return [["Class", *(f"{metrics.title(k)} %" for k in mean)], *cells] if mean else []

    def log(self) -> None:
        if table := self.table():
            widths = [max(map(len, column)) for column in zip(*table, strict=True)]
            log.info("%s", "\n".join("  ".join(map(str.rjust, row, widths)) for row in table))

    def write(self, folder: Path, calibrations: dict[str, Calibration], *, linked: bool = False) -> None:
        """Writes `metrics.json` and `report.html`.

        Args:
            linked: whether each class has a report of its own, in a folder of its name.
        """
        if not hosts.is_first():
            return
        write_json(folder / "metrics.json", self.metrics)
        note = " ".join(self.notes)
        histogram, figures = ScoreHistogram(), self.gallery.figures() | self.more_figures
        for name, (scores, _, alarms, anomalous) in self.outcomes.items():
            for score, alarm, defective in zip(scores, alarms, anomalous.tolist(), strict=True):
                histogram.add(name, score, alarm, defective)
        Report(
            calibrations, figures, histogram, self.table(), self.errors, note, linked, self.timelines
        ).write(folder)
