"""What passes through the station: a part that waits, and the record of its verdict."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from anomaly_jax.data.picture_quality import measure_quality, picture_fault
from anomaly_jax.models.detector import Detector, Inspected
from anomaly_jax.models.prediction import CERTAIN, Prediction

GOOD, DEFECT, BAD_PICTURE, WRONG_PRODUCT, NOT_INSPECTED = OUTCOMES = (
    "good",
    "defect",
    "bad picture",
    "wrong product",
    "not inspected",
)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


class FileVersion(NamedTuple):
    """Says which file, in which state, a verdict is about."""

    path: bytes
    signature: str
    """Changes when the file does."""

    @classmethod
    def of(cls, video: Path) -> "FileVersion":
        return cls(os.fsencode(video), f"{video.stat().st_size} {video.stat().st_mtime_ns}")

    def at(self, place: str) -> "FileVersion":
        """Of one frame or one second of a video."""
        return self._replace(path=self.path + os.fsencode(f"#{place}"))


class Record(NamedTuple):
    """One verdict, as the store keeps it."""

    time: str
    source: str
    path: str
    part_id: str
    model: str
    outcome: str
    cause: str = ""
    """In words, if the outcome is neither good nor a defect."""
    class_name: str = ""
    score: float | None = None
    threshold: float | None = None
    defect_type: str = ""
    regions: list[dict[str, Any]] = []  # noqa: RUF012 (a record never changes)
    terms: dict[str, float] = {}  # noqa: RUF012
    warning: str = ""
    id: int | None = None
    mark: str = ""
    """What an operator says that it really is: "good", or a type of defect."""

    def as_json(self) -> dict[str, Any]:
        """Whatever is not good is anomalous, so that a line which reads only that never passes it."""
        fields = self._asdict()
        return {"class": fields.pop("class_name"), "anomalous": self.outcome != GOOD, **fields}


@dataclass(frozen=True, eq=False)
class Part:
    """An image that waits for its verdict."""

    source: str
    name: str
    read: Callable[[], bytes | np.ndarray]
    """Gives the file's bytes, or a frame's pixels."""
    part_id: str = ""
    product: str = ""
    """The class that it should be."""
    file: FileVersion | None = None
    may_be_incomplete: bool = False
    """If it cannot be read, it gets no verdict, as it will come again."""
    done: "Future[Done]" = field(default_factory=Future)


class Done(NamedTuple):
    record: Record
    result: Inspected | Exception


def _rejected(verdict: Prediction, term: str) -> Prediction:
    """With one more term, which keeps the rule that an image is anomalous if it is above its threshold."""
    value = CERTAIN * verdict.threshold
    return replace(verdict, score=max(verdict.score, value), terms=verdict.terms | {term: value})


def unjudged(part: Part, model: Detector, cause: str) -> Record:
    # A name from a file system may hold bytes that are no text.
    source, name, cause = (x.encode(errors="replace").decode() for x in (part.source, part.name, cause))
    return Record(
        now(), source, name, part.part_id.encode(errors="replace").decode(), model.id, NOT_INSPECTED, cause
    )


def judged(part: Part, model: Detector, pixels: np.ndarray, verdict: Prediction, *, product: str) -> Record:
    """The model's verdict, unless the picture is bad or shows another product than it should."""
    usual = model.classes[verdict.class_name].quality
    outcome, cause = DEFECT if verdict.anomalous else GOOD, ""
    regions, defect_type = [region.as_dict() for region in verdict.regions], verdict.defect_type
    if fault := picture_fault(measure_quality(pixels), usual):
        outcome, cause, verdict = BAD_PICTURE, f"the picture is {fault}", _rejected(verdict, "picture")
    elif product not in ("", verdict.class_name):
        cause = f"it should be '{product}', but is '{verdict.class_name}'"
        outcome, verdict = WRONG_PRODUCT, _rejected(verdict, "product")
    return unjudged(part, model, cause)._replace(
        outcome=outcome,
        class_name=verdict.class_name,
        score=verdict.score,
        threshold=verdict.threshold,
        defect_type=defect_type if outcome == DEFECT else "",
        regions=[] if outcome == BAD_PICTURE else regions,
        terms=verdict.terms,
        warning=verdict.warning,
    )
