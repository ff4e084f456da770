"""Reads VisA, whose split and labels are in a table."""

import csv
from pathlib import Path

from anomaly_jax.data.dataset import Dataset, Sample
from anomaly_jax.errors import UserError

TABLE = Path("split_csv", "1cls.csv")
_COLUMNS = ("object", "split", "label", "image", "mask")


def _rows(table: Path) -> list[list[str]]:
    try:
        with table.open(encoding="utf-8-sig", newline="") as file:
            return [[cell.strip() for cell in row] for row in csv.reader(file, skipinitialspace=True)]
    except (UnicodeDecodeError, csv.Error) as error:
        raise UserError(f"{table}: not a CSV file in UTF-8 ({error}); save it in that format") from error


def read_visa(root: Path) -> Dataset:
    """The one-class split of a folder in VisA's layout."""
    table = root / TABLE
    rows = [(number, row) for number, row in enumerate(_rows(table), start=1) if any(row)]
    header = [cell.lower() for cell in rows[0][1]] if rows else []
    if any(header.count(column) != 1 for column in _COLUMNS):
        raise UserError(
            f"{table}: the first row must name the columns {','.join(_COLUMNS)}, separated by commas"
        )
    data = Dataset()
    for number, row in rows[1:]:
        cells = dict(zip(header, row, strict=False))
        name, split, label, image, mask = (cells.get(column, "").replace("\\", "/") for column in _COLUMNS)
        kind = split.lower(), label.lower()
        if kind not in (("train", "normal"), ("test", "normal"), ("test", "anomaly")) or not (name and image):
            raise UserError(
                f"{table}, row {number}: expected an object; train,normal or test,normal or test,anomaly; "
                f"then an image; found {','.join(row)!r}"
            )
        anomalous = kind[1] == "anomaly"
        sample = Sample(root / image, name, anomalous, (root / mask,) if mask and anomalous else ())
        (data.train if kind[0] == "train" else data.test).append(sample)
    return data
