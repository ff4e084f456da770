"""Renders the report, and the station's pages."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import jinja2

from anomaly_jax.models.base_model import BaseModel
from anomaly_jax.models.calibration import Calibration
from anomaly_jax.report.figures import Figure
from anomaly_jax.report.gallery import OF_VERDICTS
from anomaly_jax.report.rows import Row, compact
from anomaly_jax.report.score_histogram import ScoreHistogram
from anomaly_jax.report.timeline import TimelinePlot
from anomaly_jax.system.files import write_whole


def render(template: str, **values: object) -> str:
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template(template).render(**values)


class About(NamedTuple):
    """The model that a report is about."""

    id: str = ""
    folder: str = ""
    program: str = ""
    """The command that takes such a model."""
    lacks_examples: bool = False

    @classmethod
    def of(cls, model: BaseModel) -> "About":
        keys = [own.examples_key for own in model.classes.values() if own.examples_key]
        lacks_examples = bool(keys) and not (model.examples and any(map(model.examples.has, keys)))
        folder = str(model.folder.resolve()) if model.folder else ""
        program = f"python -m {type(model).__module__.partition('.')[0]}.main"
        return cls(model.id, folder, program, lacks_examples)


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
    rows: Sequence[Row] = ()
    """With them, the page lists the verdicts that the chosen thresholds give."""
    about: About = About()

    def write(self, folder: Path) -> None:
        """Writes `report.html`, one file that needs no network."""
        self.write_to(folder / "report.html")

    def write_to(self, file: Path) -> None:
        listed = OF_VERDICTS if self.rows else ()
        data = compact(list(self.rows)) | {
            "groups": self.histogram.groups(),
            "saved": [(name, calibration.threshold) for name, calibration in self.calibrations.items()],
            "figures": [figure for section in listed for figure in self.figures.get(section, ())],
            "unit": "frame" if self.timelines else "image",
            "timelines": self.timelines,
            "about": self.about._asdict(),
        }
        sections = {title: figures for title, figures in self.figures.items() if title not in listed}
        date = datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z")
        page = render("report.html", **self._asdict(), data=data, sections=sections, date=date)
        write_whole(file, page.encode(errors="replace"))
