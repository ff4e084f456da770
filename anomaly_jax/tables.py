"""Writes the CSV files of results."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from anomaly_jax.files import replacing
from anomaly_jax.prediction import Prediction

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
    """Gives a function that adds a row. The file appears once it is whole."""
    with replacing(path) as file:
        text = io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="", write_through=True)
        writer = csv.writer(text)
        writer.writerow(columns)
        yield writer.writerow
        text.detach()
