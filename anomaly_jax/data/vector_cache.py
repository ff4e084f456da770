"""A disk cache of one vector for each input. The key is a hash of everything that the vector depends on."""

import hashlib
import logging
import shutil
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

log = logging.getLogger(__name__)

FILE = "features.sqlite"
_SPARE_BYTES = 2_000_000_000


class VectorCache:
    """Float16 vectors in one file of `folder`. It stops growing when the disk has under 2 GB free.

    Args:
        recipe: identifies the weights and the settings that turn an input into its vector.
    """

    def __init__(self, folder: Path, recipe: bytes) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path, self._recipe = folder / FILE, recipe
        if not self._path.exists():
            log.info("Keeping features in %s, at about 4 kB an image; it is safe to delete", self._path)

    @contextmanager
    def _table(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self._path, timeout=60)) as connection, connection:
                connection.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, value BLOB)")
                yield connection
        except sqlite3.Error as error:
            raise OSError(None, f"{error}; this cache is safe to delete", str(self._path)) from error

    def key(self, pixels: np.ndarray) -> bytes:
        digest = hashlib.sha256(self._recipe + repr((pixels.shape, pixels.dtype)).encode())
        digest.update(np.ascontiguousarray(pixels).data)
        return digest.digest()

    def get(self, keys: Sequence[bytes]) -> list[np.ndarray | None]:
        with self._table() as table:
            rows = [
                table.execute("SELECT value FROM vectors WHERE key = ?", [key]).fetchone() for key in keys
            ]
        return [row and np.frombuffer(row[0], np.float16) for row in rows]

    def put(self, keys: Sequence[bytes], vectors: np.ndarray) -> None:
        if shutil.disk_usage(self._path.parent).free > _SPARE_BYTES:
            with self._table() as table:
                rows = zip(keys, (x.tobytes() for x in vectors.astype(np.float16)), strict=True)
                table.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?)", rows)
