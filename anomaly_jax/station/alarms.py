"""What is wrong with the station at present, and who is told."""

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol

from anomaly_jax.station.parts import Record, now
from anomaly_jax.station.store import Store, StoreError

log = logging.getLogger(__name__)

STORE, SOURCE, DRIFT, EVENT, CAMERA = KINDS = "store", "source", "drift", "event", "camera"
FAILURES = {STORE, SOURCE, CAMERA}
"""While one of these is active, something may pass unseen."""


class Listener(Protocol):
    """Hears of each verdict after it is saved, and of each alarm."""

    def verdict(self, record: Record) -> None: ...

    def alarm(self, change: dict[str, object]) -> None: ...


class Alarms:
    """Each alarm has a kind and a subject, such as a class or a source."""

    def __init__(self, store: Store, listeners: Sequence[Listener]) -> None:
        self._store, self._listeners, self._lock = store, listeners, threading.Lock()
        self._active: dict[tuple[str, str], str] = {}

    def active(self) -> list[dict[str, str]]:
        with self._lock:
            return [{"kind": kind, "text": text} for (kind, _), text in self._active.items()]

    def note(self, kind: str, text: str) -> None:
        """Records an event. If the disk is full, only the log has it."""
        log.warning("%s", text)
        with suppress(StoreError):
            self._store.add_event(kind, text)

    def _announce(self, kind: str, text: str, is_active: bool, details: dict[str, object]) -> None:
        self.note(kind, text)
        for listener in self._listeners:
            listener.alarm({"time": now(), "kind": kind, "active": is_active, "text": text, **details})

    def start(self, kind: str, subject: str, text: str, **details: object) -> None:
        """It is announced once, however often it is started. The listeners also get the `details`."""
        with self._lock:
            if (kind, subject) in self._active:
                return
            self._active[kind, subject] = text
        self._announce(kind, text, True, details)

    def end(self, kind: str, subject: str, text: str, **details: object) -> None:
        with self._lock:
            if self._active.pop((kind, subject), None) is None:
                return
        self._announce(kind, text, False, details)

    def run_source(self, name: str, work: Callable[[], None]) -> threading.Thread:
        """Starts a thread. If that fails, the line must not go on looking healthy."""

        def run() -> None:
            try:
                work()
            except Exception as error:
                # The error's text may hold a URL with its password.
                self.start(
                    SOURCE, name, f"Reading {name} has stopped ({type(error).__name__}); restart the station"
                )

        (thread := threading.Thread(target=run, name=name, daemon=True)).start()
        return thread
