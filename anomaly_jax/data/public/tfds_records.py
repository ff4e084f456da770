"""Random access to the records in the files of tensorflow-datasets."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from anomaly_jax.errors import UserError
from anomaly_jax.system.extras import import_extra

Record = Callable[[], bytes]

_LENGTH, _CHECKSUM = 8, 4


def _slice(path: Path, start: int, length: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(length)


def _tfrecords(path: Path) -> Iterator[Record]:
    """Only TensorFlow reads these. A record is its length and its bytes, each followed by a checksum."""
    start, size = 0, path.stat().st_size
    while start < size:
        length = int.from_bytes(_slice(path, start, _LENGTH), "little")
        body = start + _LENGTH + _CHECKSUM
        start = body + length + _CHECKSUM
        if start > size:
            raise UserError(f"{path}: cut off or damaged")
        yield partial(_slice, path, body, length)


def _array_records(path: Path) -> Iterator[Record]:
    module = import_extra("array_record.python.array_record_data_source", "tfds")
    try:
        source = module.ArrayRecordDataSource([str(path)])
    except RuntimeError as error:
        raise UserError(f"{path}: cut off or damaged") from error
    lock = threading.Lock()

    def read(index: int) -> bytes:
        with lock:
            return source[index]

    return (partial(read, index) for index in range(len(source)))


def read_records(paths: Iterable[os.PathLike[str]]) -> Iterator[Record]:
    """For each record, a function that reads it."""
    for path in map(Path, paths):
        reader = {".tfrecord": _tfrecords, ".array_record": _array_records}.get(path.suffix.partition("-")[0])
        if reader is None:
            raise UserError(f"{path}: prepare the data set with the file format array_record or tfrecord")
        yield from reader(path)
