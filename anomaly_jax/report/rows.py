"""A row for every image, so that the report can list any of them, and their pictures beside the page."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from anomaly_jax.data.images import thumbnail
from anomaly_jax.models.prediction import Prediction
from anomaly_jax.report.figures import heat_layer, jpeg
from anomaly_jax.system.ownership import RECORDS

_MOST_REGIONS = 8
_MOST_SIDE = 16_000
"""Browsers do not show much larger pictures."""


class Row(NamedTuple):
    name: str
    class_name: str
    """The class that it was recognised as, whose threshold judges it."""
    score: float
    label: str | None
    """Its type of defect, "" if it is labelled as good, and None if it has no label."""
    defect_type: str
    """What the model calls its defect, if it was taught any."""
    boxes: list[tuple[int, int, int, int]]
    picture: str
    """The path of its picture from the page, without the suffix. Empty if there is none."""


def row_of(verdict: Prediction, picture: str, label: str | None = None) -> Row:
    boxes = [region.box for region in verdict.regions[:_MOST_REGIONS]] if picture else []
    defect_type = verdict.defect_type if verdict.type_names else ""
    name = verdict.path or "(in memory)"
    return Row(name, verdict.class_name, verdict.score, label, defect_type, boxes, picture)


def compact(rows: list[Row]) -> dict[str, object]:
    """For the page's script. The folder that all names share is given once."""
    folder = os.path.commonprefix([row.name for row in rows])  # noqa: RUF071 (cut below)
    folder = folder[: max(folder.rfind("/"), folder.rfind("\\")) + 1]
    return {"folder": folder, "rows": [row._replace(name=row.name[len(folder) :]) for row in rows]}


class PictureWriter:
    """Writes each image at its own size, and its heat map, into a hidden folder beside the report."""

    def __init__(self, out: Path, command: str, white: int | None) -> None:
        self._out, self._folder, self._white = out, f"{RECORDS}/{command}-pictures", white
        (out / self._folder).mkdir(parents=True, exist_ok=True)

    def add(self, stem: str, pixels: np.ndarray, verdict: Prediction) -> str:
        """Returns the value for `Row.picture`."""
        path = f"{self._folder}/{stem}"
        photo = jpeg(thumbnail(pixels, min(max(verdict.size), _MOST_SIDE), self._white), quality=90)
        (self._out / f"{path}.jpg").write_bytes(photo)
        (self._out / f"{path}.png").write_bytes(heat_layer(verdict))
        return path
