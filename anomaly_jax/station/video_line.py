"""Watches a camera with a model of video. It saves a verdict for each second, and announces each event."""

import time
from collections.abc import Iterable, Sequence
from itertools import groupby, takewhile
from pathlib import Path
from threading import Event as Flag

import numpy as np

from anomaly_jax.data.images import thumbnail
from anomaly_jax.data.video.frames import Stamped, read_stamped
from anomaly_jax.data.video.live import is_live
from anomaly_jax.data.video.timed import USUAL_RATE, in_seconds
from anomaly_jax.errors import UserError
from anomaly_jax.models.events import FAULTS, Event, EventTracker, FramePrediction
from anomaly_jax.models.video_detector import VideoDetector
from anomaly_jax.report.figures import heat_layer, jpeg
from anomaly_jax.station.alarms import CAMERA, EVENT, SOURCE, STORE, Alarms, Listener
from anomaly_jax.station.camera import checked_name, connections
from anomaly_jax.station.parts import BAD_PICTURE, DEFECT, GOOD, FileVersion, Record, now
from anomaly_jax.station.store import Entry, Store, StoreError

_MOST_LAG_SECONDS = 5


class VideoLine:
    """It reads its source itself, because a verdict on a frame depends on the frames before it."""

    waiting = skipped_frames = 0

    def __init__(
        self, model: VideoDetector, store: Store, listeners: Sequence[Listener], source: str
    ) -> None:
        self.model, self.store, self.alarms = model, store, Alarms(store, listeners)
        self._listeners, self._source, self._name = listeners, source, checked_name(source)
        self._stopping = Flag()
        model.warm_up()
        self._thread = self.alarms.run_source(self._name, self._watch if is_live(source) else self._play)

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(timeout=10)

    def _watch(self) -> None:
        for frames in connections(self._source, self.alarms, self._stopping):
            self._inspect(frames, None)

    def _play(self) -> None:
        path = Path(self._source).resolve()
        try:
            frames = takewhile(lambda _: not self._stopping.is_set(), read_stamped(path))
            self._inspect(frames, FileVersion.of(path))
            if not self._stopping.is_set():
                self.alarms.note(SOURCE, f"{self._name} has been watched to its end")
        except UserError as error:
            self.alarms.start(SOURCE, self._name, str(error))

    def _inspect(self, frames: Iterable[Stamped], file: FileVersion | None) -> None:
        """The seconds of a file that have their verdict from an earlier start get no second one."""
        tracker, started, is_new = EventTracker(), None, True
        verdicts = self.model.judge(in_seconds(frames, self.model.frame_rate or USUAL_RATE), self._name)
        try:
            for second, some in groupby(verdicts, lambda pair: int(pair[1].seconds)):
                part = file and file.at(f"{second}s")
                is_new = not (part and self.store.has_verdict(part))
                worst = None
                for pixels, verdict in some:
                    self._announce(tracker.add(verdict), is_new)
                    worst = worst if worst and worst[1].score >= verdict.score else (pixels, verdict)
                if worst and is_new:
                    self._save(*worst, part)
                started = started or time.monotonic()
                if not file:
                    self._check_lag(time.monotonic() - started - second)
        finally:
            self._announce(tracker.finish(), is_new)

    def _check_lag(self, seconds: float) -> None:
        subject = f"lag of {self._name}"
        if seconds > _MOST_LAG_SECONDS:
            text = f"The verdicts on {self._name} come over {_MOST_LAG_SECONDS} s late"
            self.alarms.start(SOURCE, subject, f"{text}. Lower its resolution or its frame rate")
        elif seconds < _MOST_LAG_SECONDS / 2:
            self.alarms.end(SOURCE, subject, f"The verdicts on {self._name} are on time again")

    def _announce(self, changes: list[Event], is_new: bool) -> None:
        for event in changes if is_new else ():
            announce = self.alarms.start if event.ongoing else self.alarms.end
            kind = CAMERA if event.kind in FAULTS else EVENT
            announce(kind, self._name, f"{self._name}: {event.describe()}", event=event._asdict())

    def _entry(self, pixels: np.ndarray, verdict: FramePrediction, file: FileVersion | None) -> Entry:
        outcome = BAD_PICTURE if verdict.is_fault else DEFECT if verdict.anomalous else GOOD
        name = self._name.encode(errors="replace").decode()
        record = Record(now(), name, f"{name}, frame {verdict.frame}", "", self.model.id, outcome)._replace(
            cause=verdict.kind if outcome == BAD_PICTURE else "",
            class_name=verdict.class_name,
            score=verdict.score,
            threshold=verdict.threshold,
            defect_type=verdict.kind if outcome == DEFECT else "",
            regions=[region.as_dict() for region in verdict.regions] if outcome == DEFECT else [],
            terms=verdict.terms,
        )
        picture = jpeg(thumbnail(pixels, max(verdict.size), self.model.input_spec.white))
        return Entry(record, picture, heat_layer(verdict) if outcome == DEFECT else b"", file)

    def _save(self, pixels: np.ndarray, verdict: FramePrediction, file: FileVersion | None) -> None:
        try:
            [record] = self.store.add([self._entry(pixels, verdict, file)])
        except StoreError as error:
            self.alarms.start(STORE, "", f"Events are announced, but no verdict is saved, because {error}")
            return
        self.alarms.end(STORE, "", "The store can be written again")
        for listener in self._listeners:
            listener.verdict(record)
