"""Writes files so that a kill or a full disk leaves either the old one or the new one."""

import json
import os
import signal
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from anomaly_jax.errors import UserError

PARTIAL = ".partial"


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Opens a temporary file, which replaces `path` when it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.filename not in (None, str(partial)):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def write_whole(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


def write_json(path: Path, value: object) -> None:
    write_whole(path, (json.dumps(value, indent=2, allow_nan=False) + "\n").encode())


def delete_partial_files(folder: Path) -> None:
    """Deletes what `replacing` had half written in `folder` when a process was killed."""
    for path in folder.glob(f".{'[0-9a-f]' * 32}{PARTIAL}"):
        path.unlink()


@contextmanager
def locked(path: Path, message: str) -> Iterator[None]:
    """Holds a lock, which a kill frees too. Raises a UserError with `message` if another process has it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path, timeout=0).acquire()
    except Timeout as error:
        raise UserError(message) from error
    with lock:
        yield


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Makes Ctrl-C wait until the block has ended."""
    # Only the main thread handles signals.
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            signal.raise_signal(received[0])
