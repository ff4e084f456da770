"""Inspects the frames of a camera, a stream or a video file."""

import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import closing
from itertools import chain
from pathlib import Path

import numpy as np

from anomaly_jax.data.video.frames import Stamped, read_frames
from anomaly_jax.data.video.live import is_live, live_name, read_live, without_secrets
from anomaly_jax.errors import UnreadableImage, UserError
from anomaly_jax.station.alarms import SOURCE, Alarms
from anomaly_jax.station.line import Line
from anomaly_jax.station.parts import FileVersion, Part
from anomaly_jax.system.extras import import_extra

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0
_MOST_WAITING = 2
"""A live frame is skipped if so many parts wait, as its verdict would come too late."""


def checked_name(source: str) -> str:
    """The name of a source that may be readable. It holds no password."""
    if not is_live(source) and not Path(source).is_file():
        raise UserError(f"{without_secrets(source)}: is no file, no URL and no number of a camera")
    if not source.isdecimal():
        import_extra("av", "video")
    return live_name(source)


def connections(source: str, alarms: Alarms, stopping: threading.Event) -> Iterator[Iterator[Stamped]]:
    """The frames of each connection to a live source. An alarm is active from one to the next."""
    name, last_frame = live_name(source), time.monotonic()

    def connection() -> Iterator[Stamped]:
        nonlocal last_frame
        try:
            with closing(read_live(source)) as frames:
                for frame in frames:
                    if stopping.is_set():
                        return
                    gap, last_frame = time.monotonic() - last_frame, time.monotonic()
                    alarms.end(SOURCE, name, f"{name} is back after a gap of {gap:.1f} s")
                    yield frame
            alarms.start(SOURCE, name, f"No frames come from {name}: it has ended")
        except UnreadableImage as error:
            alarms.start(SOURCE, name, f"No frames come from {error}")

    while not stopping.is_set():
        frames = connection()
        if first := next(frames, None):
            yield chain([first], frames)
        stopping.wait(_RETRY_SECONDS)


class Camera:
    """A live source is opened again whenever it fails. A file is read once, and no frame of it is skipped."""

    def __init__(self, source: str, line: Line) -> None:
        self._source, self._line, self._stopping = source, line, threading.Event()
        self.name = checked_name(source)

    def start(self) -> None:
        target = self._watch if is_live(self._source) else self._play
        self._thread = self._line.alarms.run_source(self.name, target)

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(timeout=2)

    def _part(self, number: int, pixels: np.ndarray, file: FileVersion | None = None) -> Part:
        return Part(self.name, f"{self.name}, frame {number}", lambda: pixels, file=file)

    def _play(self) -> None:
        """After a restart or a full disk, it goes on with the frames that have no verdict."""
        path = Path(self._source).resolve()
        whole = FileVersion.of(path)
        while not self._stopping.is_set():
            last = None
            try:
                for number, pixels in enumerate(read_frames(path)):
                    file = whole.at(str(number))
                    if self._stopping.is_set():
                        return
                    if not self._line.store.has_verdict(file):
                        self._line.submit(last := self._part(number, pixels, file))
            except UserError as error:
                self._line.alarms.start(SOURCE, self.name, str(error))
                return
            if last is None:
                self._line.alarms.note(SOURCE, f"Every frame of {self.name} has its verdict")
                return
            wait([last.done])
            self._stopping.wait(_RETRY_SECONDS)

    def _watch(self) -> None:
        frames = chain.from_iterable(connections(self._source, self._line.alarms, self._stopping))
        for number, (_, pixels) in enumerate(frames):
            self._offer(self._part(number, pixels))

    def _offer(self, part: Part) -> None:
        if self._line.waiting < _MOST_WAITING:
            self._line.submit(part)
            return
        if not self._line.skipped_frames:
            self._line.alarms.note(
                SOURCE, f"{self.name} is faster than the model, so some frames are skipped"
            )
        self._line.skipped_frames += 1
