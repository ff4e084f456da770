"""Gives each image file that appears in a folder exactly one verdict.

On Linux, the system says at once when a file is complete. A regular scan finds the rest: files from before
the start, on a network share, or on another system.
"""

import hashlib
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from anomaly_jax.data.layout.listing import image_suffixes
from anomaly_jax.errors import UnreadableImage, UserError
from anomaly_jax.station.alarms import SOURCE
from anomaly_jax.station.line import Line
from anomaly_jax.station.parts import Done, FileVersion, Part
from anomaly_jax.station.store import StoreError
from anomaly_jax.system.extras import import_extra

if TYPE_CHECKING:
    from watchdog import events
    from watchdog.observers.api import BaseObserver
else:
    events = import_extra("watchdog.events", "serve")

log = logging.getLogger(__name__)

_SCAN_SECONDS = 1.0
"""A scan takes a file that has not changed for this long."""
PATIENCE_SECONDS = 10.0
"""A file that cannot be read is taken for damaged when it has not changed for this long."""
_OPEN_SECONDS = 60.0
"""A file that its writer keeps open is taken when it has not changed for this long."""


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX", "@eaDir"))


def _is_image(name: str) -> bool:
    return not _is_hidden(name) and f".{name.rpartition('.')[2].lower()}" in image_suffixes()


def _files_under(folder: str) -> Iterator[str]:
    """Unlike `images_under`, it holds only names, as there may be millions."""
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not _is_hidden(name))
        yield from (f"{parent}{os.sep}{name}" for name in sorted(names) if _is_image(name))


class WatchedFolder(events.FileSystemEventHandler):
    """The files are never changed, moved or deleted."""

    def __init__(self, folder: Path, line: Line) -> None:
        if not folder.is_dir():
            raise UserError(f"{folder}: no such folder")
        self._folder, self._line = str(folder.resolve()), line
        self._lock, self._stopping = threading.Lock(), threading.Event()
        self._in_hand: set[str] = set()
        self._open: dict[str, float] = {}
        """When each file that is being written last changed."""
        self._unreadable: dict[str, tuple[str, float]] = {}
        """The signature of each such file, and since when it has had it."""
        self._observer: BaseObserver | None = None

    def start(self) -> None:
        if sys.platform == "linux":
            from watchdog.observers.inotify import InotifyObserver

            kinds = [
                events.FileClosedEvent,
                events.FileMovedEvent,
                events.FileModifiedEvent,
                events.DirCreatedEvent,
            ]
            self._observer = InotifyObserver(generate_full_events=True)
            self._observer.schedule(self, self._folder, recursive=True, event_filter=kinds)
            self._observer.start()
        self._scanner = self._line.alarms.run_source(self._folder, self._scan_regularly)

    def stop(self) -> None:
        self._stopping.set()
        if self._observer:
            self._observer.stop()
            self._observer.join(timeout=2)
        self._scanner.join(timeout=2)

    def on_any_event(self, event: events.FileSystemEvent) -> None:
        path = os.fsdecode(event.dest_path if event.event_type == "moved" else event.src_path)
        *folders, name = path[len(self._folder) :].split(os.sep)  # noqa: PTH206 (a Path would take longer)
        if event.is_directory or not _is_image(name) or any(map(_is_hidden, folders)):
            return
        if event.event_type == "modified":
            self._open[path] = time.monotonic()
            return
        self._open.pop(path, None)
        self._offer(path, is_complete=True)

    def _scan_regularly(self) -> None:
        while not self._stopping.is_set():
            started = time.thread_time()
            if Path(self._folder).is_dir():
                self._line.alarms.end(SOURCE, self._folder, f"The folder {self._folder} is back")
            else:
                self._line.alarms.start(SOURCE, self._folder, f"The folder {self._folder} is gone")
            for path in _files_under(self._folder):
                if self._stopping.is_set():
                    return
                self._offer(path, is_complete=False)
            self._forget_deleted()
            # However many files lie there, scanning them takes only a little of the time.
            self._stopping.wait(max(_SCAN_SECONDS, 20 * (time.thread_time() - started)))

    def _forget_deleted(self) -> None:
        for path, changed in list(self._open.items()):
            if time.monotonic() - changed > _OPEN_SECONDS:
                self._open.pop(path, None)
        for path in [path for path in list(self._unreadable) if not Path(path).exists()]:
            self._unreadable.pop(path, None)

    def _is_done(self, path: str, file: FileVersion, was_written: bool) -> bool:
        """A file whose date alone has changed is still the same part, unless it was written anew."""
        if (state := self._line.store.file_state(file.path)) is None:
            return False
        if state[0] == file.signature:
            return True
        if was_written or hashlib.sha256(Path(path).read_bytes()).digest() != state[1]:
            return False
        self._line.store.set_signature(file)
        return True

    def _part(self, path: str, is_complete: bool) -> Part | None:
        """None if the file has its verdict, or must still wait."""
        status = os.stat(path)  # noqa: PTH116 (a Path would take longer)
        file = FileVersion(os.fsencode(path[len(self._folder) :]), f"{status.st_size} {status.st_mtime_ns}")
        is_changing = path in self._open or abs(time.time() - status.st_mtime) < _SCAN_SECONDS
        if (is_changing and not is_complete) or self._is_done(path, file, is_complete):
            return None
        signature, since = self._unreadable.get(path, ("", 0.0))
        if signature == file.signature and time.monotonic() - since < PATIENCE_SECONDS:
            return None
        return Part(
            "folder",
            path,
            Path(path).read_bytes,
            Path(path).stem,
            file=file,
            may_be_incomplete=signature != file.signature,
        )

    def _offer(self, path: str, *, is_complete: bool) -> None:
        with self._lock:
            if path in self._in_hand:
                return
            self._in_hand.add(path)
        part = None
        # The file may be gone, or the disk full. The next scan tries again.
        with suppress(OSError, StoreError):
            part = self._part(path, is_complete)
        if part is None or self._stopping.is_set():
            self._in_hand.discard(path)
            return
        part.done.add_done_callback(partial(self._finished, part))
        self._line.submit(part)

    def _finished(self, part: Part, done: "Future[Done]") -> None:
        if part.file and not done.cancelled() and isinstance(done.exception(), UnreadableImage):
            self._unreadable[part.name] = part.file.signature, time.monotonic()
        else:
            self._unreadable.pop(part.name, None)
        self._in_hand.discard(part.name)
