"""Inspects the frames of a camera, a stream or a video file."""

import logging
import os
import threading
import time
from concurrent.futures import wait
from contextlib import closing
from pathlib import Path

import numpy as np

from anomaly_jax.data.video.frames import read_frames
from anomaly_jax.data.video.live import is_live, read_live, without_secrets
from anomaly_jax.errors import UnreadableImage, UserError
from anomaly_jax.station.alarms import SOURCE
from anomaly_jax.station.line import Line
from anomaly_jax.station.parts import FileVersion, Part
from anomaly_jax.system.extras import import_extra

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0
_MOST_WAITING = 2
"""A live frame is skipped if so many parts wait, as its verdict would come too late."""


class Camera:
    """A live source is opened again whenever it fails. A file is read once, and no frame of it is skipped."""

    def __init__(self, source: str, line: Line) -> None:
        if not is_live(source) and not Path(source).is_file():
            raise UserError(f"{without_secrets(source)}: is no file, no URL and no number of a camera")
        if not source.isdecimal():
            import_extra("av", "video")
        self._source, self._line, self._stopping = source, line, threading.Event()
        self.name = f"camera {source}" if source.isdecimal() else without_secrets(source)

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
        signature = f"{path.stat().st_size} {path.stat().st_mtime_ns}"
        while not self._stopping.is_set():
            last = None
            try:
                for number, pixels in enumerate(read_frames(path)):
                    file = FileVersion(os.fsencode(f"{path}#{number}"), signature)
                    if self._stopping.is_set():
                        return
                    if (self._line.store.file_state(file.path) or [""])[0] != signature:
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
        number, last_frame = 0, time.monotonic()
        while not self._stopping.is_set():
            try:
                with closing(read_live(self._source)) as frames:
                    for pixels in frames:
                        if self._stopping.is_set():
                            return
                        gap, last_frame = time.monotonic() - last_frame, time.monotonic()
                        self._line.alarms.end(
                            SOURCE, self.name, f"{self.name} is back after a gap of {gap:.1f} s"
                        )
                        self._offer(self._part(number, pixels))
                        number += 1
            except UnreadableImage as error:
                self._line.alarms.start(SOURCE, self.name, f"No frames come from {error}")
            self._stopping.wait(_RETRY_SECONDS)

    def _offer(self, part: Part) -> None:
        if self._line.waiting < _MOST_WAITING:
            self._line.submit(part)
            return
        if not self._line.skipped_frames:
            self._line.alarms.note(
                SOURCE, f"{self.name} is faster than the model, so some frames are skipped"
            )
        self._line.skipped_frames += 1
