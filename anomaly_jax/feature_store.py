"""Frozen features on disk, so that they are computed once and memory stays flat."""

import logging
import shutil
import tempfile
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from anomaly_jax.errors import UserError

log = logging.getLogger(__name__)


class FeatureStore:
    """`count` records, each a tuple of arrays of fixed shapes, at 16 bits.

    The file has no name. It goes with the process, however that ends, and so can never be stale.
    It is read, not mapped, since mapped pages count towards the process's memory.
    """

    def __init__(self, count: int, folder: Path | None = None) -> None:
        self._count = count
        self._folder = folder or Path(tempfile.gettempdir())
        self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115 (closed by __exit__)
        self._lock = threading.Lock()
        self._record_bytes = self._appended = 0
        self.shapes: list[tuple[int, ...]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def __len__(self) -> int:
        return self._count

    def _reserve(self, record: Sequence[np.ndarray]) -> None:
        self.shapes = [x.shape for x in record]
        self._record_bytes = sum(x.nbytes for x in record)
        needed, free = self._count * self._record_bytes, shutil.disk_usage(self._folder).free
        if needed > 0.9 * free:
            raise UserError(
                f"{self._folder}: the features need {needed / 1e9:.1f} GB while training, and only "
                f"{free / 1e9:.1f} GB are free; make room, or choose a workdir on another disk"
            )
        log.info("Keeping %.0f MB of features in %s while training", needed / 1e6, self._folder)

    def write(self, index: int, arrays: Iterable[ArrayLike]) -> None:
        record = [np.ascontiguousarray(x, np.float16) for x in arrays]
        if not self.shapes:
            self._reserve(record)
        self._file.seek(index * self._record_bytes)
        self._file.writelines(x.data for x in record)

    def append(self, arrays: Iterable[ArrayLike]) -> None:
        self.write(self._appended, arrays)
        self._appended += 1

    def read(self, indices: Sequence[int] | np.ndarray) -> tuple[np.ndarray, ...]:
        """The records at `indices`, stacked."""
        arrays = tuple(np.empty((len(indices), *shape), np.float16) for shape in self.shapes)
        with self._lock:
            for row, index in enumerate(indices):
                self._file.seek(int(index) * self._record_bytes)
                for array in arrays:
                    self._file.readinto(array[row].data)
        return arrays

    def __getitem__(self, index: int) -> tuple[np.ndarray, ...]:
        return tuple(x[0] for x in self.read([index]))
