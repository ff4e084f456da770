"""Writes the CSV files of results."""

import csv
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from anomaly_jax.models.prediction import Prediction

AddRow = Callable[[Iterable[object]], object]


def text_cell(cell: str, guard: str = "'") -> str:
    """Keeps a spreadsheet from reading a name as a formula."""
    return guard + cell if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def path_cell(path: object) -> str:
    return text_cell(str(path), "./")


def verdict_cells(verdict: Prediction) -> list[object]:
    return [verdict.score, verdict.threshold, str(verdict.anomalous).lower()]


@contextmanager
def table(path: Path, columns: Iterable[str]) -> Iterator[AddRow]:
    """Gives a function that adds a row. Use a staging folder, because the file is written bit by bit."""
    with path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        yield writer.writerow
