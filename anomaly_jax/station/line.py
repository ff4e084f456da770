"""Inspects the parts of all sources in turn, and saves each verdict before anybody hears of it."""

import hashlib
import io
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from anomaly_jax.data.images import Encoded, Frame, ImageSource
from anomaly_jax.errors import UnreadableImage, UserError
from anomaly_jax.models.detector import Detector, Inspected
from anomaly_jax.report.figures import heat_layer
from anomaly_jax.station.alarms import DRIFT, STORE, Alarms, Listener
from anomaly_jax.station.drift import DriftMonitor
from anomaly_jax.station.parts import DEFECT, GOOD, Done, Part, Record, judged, unjudged
from anomaly_jax.station.store import Entry, Store, StoreError
from anomaly_jax.system.out_of_memory import is_out_of_memory

log = logging.getLogger(__name__)

_LEAST_QUEUE = 32
_SAVE_SECONDS = 0.03
"""Verdicts that come faster than this share one write to the disk."""


class _Finished(NamedTuple):
    part: Part
    entry: Entry
    result: Inspected | Exception


def _lossless(pixels: np.ndarray) -> bytes:
    import cv2  # slow to import

    return cv2.imencode(".png", np.ascontiguousarray(pixels[..., ::-1]))[1].tobytes()


def _source(part: Part, content: bytes | np.ndarray | OSError) -> ImageSource:
    def opened() -> io.BytesIO:
        if isinstance(content, OSError):
            raise content
        return io.BytesIO(content)  # type: ignore[arg-type]

    return Frame(part.name, 0, content) if isinstance(content, np.ndarray) else Encoded(part.name, opened)


class Line:
    """One thread inspects. It takes all the parts that wait, so a busy line gets whole batches.

    Args:
        product: the class that every part should be, unless the part says otherwise.
    """

    def __init__(
        self, model: Detector, store: Store, listeners: Sequence[Listener] = (), product: str = ""
    ) -> None:
        self.store, self.alarms, self.product = store, Alarms(store, listeners), product
        self._listeners, self._monitors = listeners, dict[tuple[str, str], DriftMonitor]()
        self._queue: queue.Queue[Part] = queue.Queue(max(_LEAST_QUEUE, 2 * model.batch_size))
        self.skipped_frames, self._stopping = 0, threading.Event()
        self.use(model)
        self._thread = threading.Thread(target=self._run, name="line", daemon=True)
        self._thread.start()

    def use(self, model: Detector) -> None:
        """Compiles a model while the earlier one goes on, and then swaps it in."""
        model.check_classes([self.product] if self.product else [])
        model.warm_up()
        self.model = model

    @property
    def waiting(self) -> int:
        return self._queue.qsize()

    def submit(self, part: Part) -> None:
        """Waits while the queue is full. `part.done` then gets the verdict, or why there is none."""
        self._queue.put(part)

    def stop(self) -> None:
        """The parts that still wait get no verdict."""
        self._stopping.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._stopping.is_set():
            try:
                first = self._queue.get(timeout=0.1)
            except queue.Empty:
                continue
            batch = [first, *(self._queue.get() for _ in range(self.waiting))]
            parts = [part for part in batch if part.done.set_running_or_notify_cancel()]
            try:
                self._inspect(self.model, parts)
            except Exception as error:
                log.exception("The station failed on %s", first.name)
                for part in (part for part in parts if not part.done.done()):
                    part.done.set_exception(error)

    def _results(self, model: Detector, parts: list[Part]) -> Iterator[tuple[object, Inspected | Exception]]:
        """Each part's content and result. A part that makes the model fail takes no other with it."""
        contents: deque[bytes | np.ndarray | OSError] = deque()

        def sources() -> Iterator[ImageSource]:
            for part in parts:
                try:
                    contents.append(part.read())
                except OSError as error:
                    contents.append(error)
                yield _source(part, contents[-1])

        count = 0
        try:
            for result in model.inspect(sources()):
                yield contents.popleft(), result
                count += 1
        except Exception as error:
            if len(parts) == 1:
                if not (isinstance(error, UserError) or is_out_of_memory(error)):
                    log.exception("The model failed on %s", parts[0].name)
                yield b"", error
                return
            for part in parts[count:]:
                yield from self._results(model, [part])

    def _entry(self, model: Detector, part: Part, content: object, result: Inspected | Exception) -> Entry:
        sha256 = hashlib.sha256(content).digest() if part.file and isinstance(content, bytes) else b""
        if isinstance(result, Exception):
            return Entry(unjudged(part, model, cause_of(part, result)), file=part.file, sha256=sha256)
        record = judged(part, model, *result, product=part.product or self.product)
        image = content if isinstance(content, bytes) else _lossless(result.pixels)
        heat = heat_layer(result.verdict) if record.outcome == DEFECT else b""
        return Entry(record, image, heat, part.file, sha256)

    def _inspect(self, model: Detector, parts: list[Part]) -> None:
        finished, saved_at = list[_Finished](), time.monotonic()
        for part, (content, result) in zip(parts, self._results(model, parts), strict=True):
            if self._stopping.is_set():
                break
            if part.may_be_incomplete and isinstance(result, UnreadableImage):
                part.done.set_exception(result)
                continue
            finished.append(_Finished(part, self._entry(model, part, content, result), result))
            if time.monotonic() - saved_at > _SAVE_SECONDS:
                self._save(model, finished)
                finished, saved_at = [], time.monotonic()
        if finished:
            self._save(model, finished)

    def _save(self, model: Detector, finished: list[_Finished]) -> None:
        try:
            records = self.store.add([one.entry for one in finished])
        except StoreError as error:
            self.alarms.start(STORE, "", f"No part gets a verdict, because {error}")
            for one in finished:
                one.part.done.set_exception(error)
            return
        self.alarms.end(STORE, "", "The store can be written again")
        for (part, _, result), record in zip(finished, records, strict=True):
            self._watch_drift(model, record)
            for listener in self._listeners:
                listener.verdict(record)
            part.done.set_result(Done(record, result))

    def _watch_drift(self, model: Detector, record: Record) -> None:
        if record.outcome not in (GOOD, DEFECT) or record.score is None:
            return
        name = record.class_name
        if (model.id, name) not in self._monitors:
            self._monitors[model.id, name] = DriftMonitor(model.classes[name].calibration)
        monitor = self._monitors[model.id, name]
        monitor.add(record.score)
        if monitor.direction:
            text = f"Good parts of '{name}' now score {monitor.direction} than at calibration"
            self.alarms.start(DRIFT, name, f"{text}. Check the light, the camera and the material")
        else:
            self.alarms.end(DRIFT, name, f"The scores of '{name}' are as usual again")


def cause_of(part: Part, error: Exception) -> str:
    if is_out_of_memory(error):
        return f"{part.name}: there is not enough memory to inspect it"
    return str(error) if isinstance(error, UserError) else f"{part.name}: the model failed ({error!r})"
