"""Renders the report."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from anomaly_jax.calibration import Calibration
from anomaly_jax.files import write_whole
from anomaly_jax.report.figures import Figure


def write_report(
    folder: Path,
    calibrations: dict[str, Calibration],
    figures: dict[str, list[Figure]],
    table: Sequence[Sequence[str]] = (),
    errors: Sequence[str] = (),
    note: str = "",
    linked: bool = False,
    timelines: Sequence[dict[str, Any]] = (),
) -> None:
    """Writes `report.html`, one file that needs no network. The first row of `table` is its header.

    If `linked`, each class has a report of its own, in a folder of its name.
    """
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    page = environment.get_template("report.html").render(
        calibrations=calibrations,
        figures=figures,
        table=table,
        errors=errors,
        note=note,
        linked=linked,
        timelines=timelines,
    )
    write_whole(folder / "report.html", page.encode(errors="replace"))
