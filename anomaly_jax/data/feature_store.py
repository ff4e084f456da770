"""Frozen features on disk, so that they are computed once and memory stays flat."""

import logging
import shutil
import tempfile
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from anomaly_jax.errors import UserError

log = logging.getLogger(__name__)


class FeatureStore:
    """`count` records, each a tuple of arrays with the shapes and types of the first record's.

    They are kept in a temporary file, which is deleted when the process ends, so it is never out of date.
    It is read, not mapped, since mapped pages count towards the process's memory.
    """

    def __init__(self, count: int, folder: Path | None = None) -> None:
        self._count = count
        self._folder = folder or Path(tempfile.gettempdir())
        self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115 (closed by __exit__)
        self._lock = threading.Lock()
        self._record_bytes = self._appended = 0
        self.shapes: list[tuple[int, ...]] = []
        self._dtypes: list[np.dtype] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.raw.close()  # What a full disk left in the buffer is of no more use.

    def __len__(self) -> int:
        return self._count

    def _reserve(self, record: Sequence[np.ndarray]) -> None:
        self.shapes, self._dtypes = [x.shape for x in record], [x.dtype for x in record]
        self._record_bytes = sum(x.nbytes for x in record)
        needed = self._count * self._record_bytes
        free = shutil.disk_usage(self._folder).free
        if needed > 0.9 * free:
            raise UserError(
                f"{self._folder}: the features need {needed / 1e9:.1f} GB while training, and only "
                f"{free / 1e9:.1f} GB are free; make room, or choose a workdir on another disk"
            )
        log.info("Keeping %.0f MB of features in %s while training", max(1, needed / 1e6), self._folder)

    def write(self, index: int, arrays: Iterable[ArrayLike]) -> None:
        record = [np.ascontiguousarray(x) for x in arrays]
        if not self.shapes:
            self._reserve(record)
        try:
            self._file.seek(index * self._record_bytes)
            self._file.writelines(
                x.astype(t, copy=False).data for x, t in zip(record, self._dtypes, strict=True)
            )
            self._file.flush()
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._folder)) from error

    def append(self, arrays: Iterable[ArrayLike]) -> None:
        self.write(self._appended, arrays)
        self._appended += 1

    def read(self, indices: Sequence[int] | np.ndarray) -> tuple[np.ndarray, ...]:
        """The records at `indices`, stacked."""
        arrays = tuple(
            np.empty((len(indices), *s), t) for s, t in zip(self.shapes, self._dtypes, strict=True)
        )
        with self._lock:
            for row, index in enumerate(indices):
                self._file.seek(int(index) * self._record_bytes)
                for array in arrays:
                    self._file.readinto(array[row].data)
        return arrays

    def __getitem__(self, index: int) -> tuple[np.ndarray, ...]:
        return tuple(x[0] for x in self.read([index]))


@dataclass(frozen=True)
class Rows:
    """Some records of a store whose records are one array each. It reads like an array of them."""

    store: FeatureStore
    records: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.records), *self.store.shapes[0]

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        return self.store.read(self.records[indices])[0]
