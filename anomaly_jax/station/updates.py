"""Makes a new model from the verdicts that an operator has marked as wrong, and goes back."""

import io
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from anomaly_jax.data.dataset import Dataset, Sample
from anomaly_jax.data.images import Encoded
from anomaly_jax.errors import UserError
from anomaly_jax.models.detector import Detector
from anomaly_jax.models.prediction import UNKNOWN
from anomaly_jax.models.video_detector import VideoDetector
from anomaly_jax.station.line import Line
from anomaly_jax.station.parts import BAD_PICTURE, DEFECT, GOOD, Record
from anomaly_jax.station.store import Store
from anomaly_jax.station.video_line import VideoLine

MODELS = "models"
_GOOD_IMAGES = 100


def model_in_use(given: Detector, store: Store) -> Detector:
    """The model that was given, or the last one that the station has made from it."""
    if store.folder and (successors := store.successors(given.id)):
        return type(given).load(store.folder / MODELS / successors[-1][0])
    return given


class Updates:
    """The line goes on with its model until the new one is saved and compiled."""

    def __init__(self, given: Detector | VideoDetector, line: Line | VideoLine) -> None:
        self._given, self._line, self._store, self._busy = given, line, line.store, threading.Lock()

    @property
    def obstacle(self) -> str:
        """Why no new model can be made, or ""."""
        if isinstance(self._given, VideoDetector):
            return "To treat a false alarm as normal, give its stretch of the recording to the command extend"
        if not getattr(self._given, "can_learn", False):
            return "This kind of model cannot learn from marks; train it again instead"
        return "" if self._store.folder else "A new model needs a place; start the station with --store DIR"

    def state(self) -> dict[str, object]:
        successors = self._store.successors(self._given.id)
        return {
            "marked": len(self._store.marked()),
            "obstacle": self.obstacle,
            "busy": self._busy.locked(),
            "figures": successors[-1][1] if successors else "",
            "can_go_back": bool(successors),
        }

    def mark(self, record: Record, really: str) -> None:
        """Notes what a part really is: "good", or a type of defect. An empty text takes the mark back."""
        really = really.strip()
        really = GOOD if really.lower() == GOOD else really
        if really and record.outcome not in ((DEFECT, BAD_PICTURE) if really == GOOD else (GOOD, DEFECT)):
            raise UserError(f"a verdict of '{record.outcome}' cannot be marked as '{really}'")
        if really == UNKNOWN:
            raise UserError(f"'{UNKNOWN}' stands for a defect of no taught type; choose another name")
        if really and not self._store.image(record.id or 0):
            raise UserError("its picture is no longer kept, so nothing can be learnt from it")
        self._store.mark(record, really)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        if not self._busy.acquire(blocking=False):
            raise UserError("the model is being changed already; wait until that has finished")
        try:
            yield
        finally:
            self._busy.release()

    def _samples(self, records: Iterable[Record]) -> Iterator[Sample]:
        """They hold their pictures, which the store may delete at any time."""
        for record in records:
            if content := self._store.image(record.id or 0):
                image = Encoded(f"verdict {record.id} ({record.path})", partial(io.BytesIO, content))
                defect_type = "" if record.mark == GOOD else record.mark
                yield Sample(image, record.class_name, bool(defect_type), defect_type=defect_type)

    def _learnt(self, model: Any, marked: Sequence[Sample], allow_misses: bool) -> Detector:
        if good := [sample for sample in marked if not sample.anomalous]:
            model = model.extend(Dataset(good), allow_misses=allow_misses)
        if defects := [sample for sample in marked if sample.anomalous]:
            names = {sample.class_name for sample in defects}
            passed = list(
                self._samples(x for name in names for x in self._store.recent_good(name, _GOOD_IMAGES))
            )
            model = model.teach(Dataset(passed, defects), allow_misses=allow_misses)
        return model

    @staticmethod
    def _figures(old: Detector, new: Detector, marked: Sequence[Sample]) -> list[str]:
        lines = [f"{x.action}: {x.added}. {x.estimates}" for x in new.history[len(old.history) :]]
        for is_defect, what in ((False, "good parts that pass"), (True, "defects that are found")):
            if images := [sample.image for sample in marked if sample.anomalous == is_defect]:
                right = [sum(v.anomalous == is_defect for v in model.stream(images)) for model in (old, new)]
                lines.append(f"Marked {what}: {right[0]} -> {right[1]} of {len(images)}")
        return lines

    def learn(self, *, allow_misses: bool = False) -> None:
        """Extends the model by the false alarms, teaches it the defects, and swaps it in."""
        with self._alone():
            if self.obstacle or not self._store.folder or isinstance(self._line, VideoLine):
                raise UserError(self.obstacle)
            if not (records := self._store.marked()):
                raise UserError("no verdict is marked as wrong")
            old, marked = self._line.model, list(self._samples(records))
            new = self._learnt(old, marked, allow_misses)
            figures = "\n".join(self._figures(old, new, marked))
            new.save(self._store.folder / MODELS / new.id, overwrite=True)
            self._store.use_model(new.id, old.id, figures, records)
            self._line.use(new)
            self._line.alarms.note("model", f"The model {new.id} replaces {old.id}. {figures}")

    def go_back(self) -> None:
        with self._alone():
            given, line = self._given, self._line
            if not (
                self._store.successors(given.id) and isinstance(given, Detector) and isinstance(line, Line)
            ):
                raise UserError("this is the model that the station was started with")
            dropped = self._line.model.id
            self._store.drop_model(dropped)
            line.use(model_in_use(given, self._store))
            self._line.alarms.note("model", f"Went back from the model {dropped} to {self._line.model.id}")
