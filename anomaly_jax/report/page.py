"""Renders the report, and the server's page."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2

from anomaly_jax.models.calibration import Calibration
from anomaly_jax.report.figures import Figure
from anomaly_jax.report.score_histogram import ScoreHistogram
from anomaly_jax.report.timeline import TimelinePlot
from anomaly_jax.system.files import write_whole


def render(template: str, **values: object) -> str:
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    return environment.get_template(template).render(**values)


class Report(NamedTuple):
    calibrations: dict[str, Calibration]
    figures: dict[str, list[Figure]]
    histogram: ScoreHistogram
    table: Sequence[Sequence[str]] = ()
    """Its first row is its header."""
    errors: Sequence[str] = ()
    note: str = ""
    linked: bool = False
    """Whether each class has a report of its own, in a folder of its name."""
    timelines: Sequence[TimelinePlot] = ()

    def write(self, folder: Path) -> None:
        """Writes `report.html`, one file that needs no network."""
        self.write_to(folder / "report.html")

    def write_to(self, file: Path) -> None:
        thresholds = {name: calibration.threshold for name, calibration in self.calibrations.items()}
        page = render("report.html", **self._asdict(), thresholds=thresholds)
        write_whole(file, page.encode(errors="replace"))
