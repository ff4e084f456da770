"""The station's memory: verdicts, pictures and events, in one SQLite file.

A verdict, its picture and the note that its file is done are written in one transaction. So after a kill,
each file has exactly one verdict, or none and is inspected again.
"""

import json
import sqlite3
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from anomaly_jax.errors import UserError
from anomaly_jax.station.parts import GOOD, FileVersion, Record, now

FORMAT_VERSION = 1
DATABASE = "station.sqlite"
RECENT_GOOD = 300
"""So many passed parts keep their pictures, so that a miss can still be marked and taught."""
_SPARE_GOOD = 20
"""So many of those are kept even if rejects must make room for them."""
_APPLICATION_ID = 0x52444346
_SCHEMA = f"""
BEGIN;
CREATE TABLE verdicts (
    time TEXT, source TEXT, path TEXT, part_id TEXT, model TEXT, outcome TEXT, cause TEXT, class_name TEXT,
    score REAL, threshold REAL, defect_type TEXT, regions TEXT, terms TEXT, warning TEXT,
    id INTEGER PRIMARY KEY, mark TEXT, learnt_by TEXT NOT NULL DEFAULT ''
);
CREATE INDEX marked ON verdicts (id) WHERE mark != '';
CREATE TABLE pictures (id INTEGER PRIMARY KEY, kind INTEGER, size INTEGER, heat BLOB, image BLOB);
CREATE INDEX oldest ON pictures (kind, id, size);
CREATE TABLE files (path BLOB PRIMARY KEY, signature TEXT, sha256 BLOB) WITHOUT ROWID;
CREATE TABLE events (id INTEGER PRIMARY KEY, time TEXT, kind TEXT, text TEXT);
CREATE TABLE models (id TEXT PRIMARY KEY, parent TEXT, figures TEXT, in_use INTEGER);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_COLUMNS = ", ".join(Record._fields)
_PASSED, _REJECTED, _MARKED = range(3)
"""The kinds of picture."""


class StoreError(Exception):
    """Nothing can be saved, most likely because the disk is full."""


class Entry(NamedTuple):
    """What is saved of one part."""

    record: Record
    image: bytes = b""
    heat: bytes = b""
    file: FileVersion | None = None
    sha256: bytes = b""


def _record(row: Sequence[Any]) -> Record:
    raw = dict(zip(Record._fields, row, strict=True))
    return Record(**raw | {name: json.loads(raw[name]) for name in ("regions", "terms")})


def _connect(file: Path | None) -> sqlite3.Connection:
    connection = sqlite3.connect(file or "", check_same_thread=False)
    [(owner,)], [(version,)] = (connection.execute(f"PRAGMA {x}") for x in ("application_id", "user_version"))
    if not connection.execute("SELECT 1 FROM sqlite_master").fetchone():
        connection.executescript(_SCHEMA)
    elif owner != _APPLICATION_ID:
        raise UserError(f"{file}: was not written by this program; choose another --store")
    elif version > FORMAT_VERSION:
        raise UserError(f"{file}: has the newer format {version}, and this release reads {FORMAT_VERSION}")
    connection.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = OFF"
    )
    return connection


class Store:
    """All threads share it.

    Args:
        folder: None keeps everything in a temporary file, which goes when the process ends.
        picture_bytes: the most that all pictures may take. The oldest ones make room.
    """

    def __init__(self, folder: Path | None, picture_bytes: float) -> None:
        self.folder, self._limit, self._lock = folder, picture_bytes, threading.Lock()
        try:
            self._connection = _connect(folder and folder / DATABASE)
            self.counts = Counter(dict(self._read("SELECT outcome, count(*) FROM verdicts GROUP BY outcome")))
            self._used: int = self._read("SELECT total(size) FROM pictures INDEXED BY oldest")[0][0]
        except sqlite3.Error as error:
            raise UserError(f"{folder and folder / DATABASE}: cannot be opened ({error})") from error

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def _read(self, query: str, *values: object) -> list[Any]:
        with self._lock:
            return self._connection.execute(query, values).fetchall()

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._connection:
                yield self._connection
        except sqlite3.Error as error:
            raise StoreError(f"the store cannot be written ({error})") from error

    def _make_room(self, database: sqlite3.Connection, used: int) -> int:
        """Deletes old pictures, and returns what the others take."""
        old = "SELECT id, size FROM pictures WHERE kind = ? ORDER BY id DESC LIMIT -1 OFFSET ?"
        doomed = dict(database.execute(old, (_PASSED, RECENT_GOOD)))
        used -= sum(doomed.values())
        # The pictures that an operator has marked go last.
        oldest = "SELECT id, size FROM pictures WHERE kind = ? ORDER BY id"
        for kind, spare in ((_PASSED, _SPARE_GOOD), (_REJECTED, 0), (_PASSED, 0), (_MARKED, 0)):
            if used <= self._limit:
                break
            rows = database.execute(oldest, (kind,))
            for number, size in rows.fetchall()[:-spare] if spare else rows:
                if used <= self._limit:
                    break
                if number not in doomed:
                    doomed[number], used = size, used - size
        database.executemany("DELETE FROM pictures WHERE id = ?", zip(doomed))
        return used

    def add(self, entries: Sequence[Entry]) -> list[Record]:
        """Saves all or none. Returns the records with their ids."""
        records, used = [], self._used
        insert = f"INSERT INTO verdicts ({_COLUMNS}) VALUES ({', '.join('?' * len(Record._fields))})"
        with self._writing() as database:
            for record, image, heat, file, sha256 in entries:
                row = record._asdict() | {x: json.dumps(getattr(record, x)) for x in ("regions", "terms")}
                number = database.execute(insert, list(row.values())).lastrowid
                records.append(record._replace(id=number))
                if image:
                    kind, size = _PASSED if record.outcome == GOOD else _REJECTED, len(image) + len(heat)
                    database.execute(
                        "INSERT INTO pictures VALUES (?, ?, ?, ?, ?)", (number, kind, size, heat, image)
                    )
                    used += size
                if file:
                    database.execute("REPLACE INTO files VALUES (?, ?, ?)", (*file, sha256))
            used = self._make_room(database, used)
        self._used = used
        self.counts.update(record.outcome for record in records)
        return records

    def has_verdict(self, file: FileVersion) -> bool:
        return (self.file_state(file.path) or [""])[0] == file.signature

    def file_state(self, path: bytes) -> tuple[str, bytes] | None:
        """The signature and the SHA-256 that a file had at its last verdict."""
        return next(iter(self._read("SELECT signature, sha256 FROM files WHERE path = ?", path)), None)

    def set_signature(self, file: FileVersion) -> None:
        with self._writing() as database:
            database.execute("UPDATE files SET signature = ? WHERE path = ?", (file.signature, file.path))

    def history(
        self, *, search: str = "", outcome: str = "", before: int | None = None, limit: int = 50
    ) -> list[Record]:
        """The newest verdicts that match.

        Args:
            search: a piece of the path, the part id, the class, the type of defect or the time.
            outcome: one of the outcomes, or "rejects" for all but "good".
            before: only those with a lower id.
        """
        query = f"""
            SELECT {_COLUMNS} FROM verdicts
            WHERE id < ? AND (? IN ('', outcome) OR (? AND outcome != '{GOOD}'))
            AND instr(lower(printf('%s %s %s %s %s', path, part_id, class_name, defect_type, time)), lower(?))
            ORDER BY id DESC LIMIT ?
        """
        rows = self._read(query, before or 2**62, outcome, outcome == "rejects", search, limit)
        return list(map(_record, rows))

    def everything(self) -> Iterator[list[Record]]:
        """All verdicts, the oldest first, a few at a time."""
        last = 0
        while rows := self._read(
            f"SELECT {_COLUMNS} FROM verdicts WHERE id > ? ORDER BY id LIMIT 1000", last
        ):
            yield (records := list(map(_record, rows)))
            last = records[-1].id or 0

    def record(self, number: int) -> Record | None:
        return next(map(_record, self._read(f"SELECT {_COLUMNS} FROM verdicts WHERE id = ?", number)), None)

    def image(self, number: int) -> bytes | None:
        """The file as it came, if it is still kept."""
        return next((x for (x,) in self._read("SELECT image FROM pictures WHERE id = ?", number)), None)

    def heat(self, number: int) -> bytes | None:
        return next((x for (x,) in self._read("SELECT heat FROM pictures WHERE id = ?", number)), None)

    def mark(self, record: Record, mark: str) -> None:
        """An empty `mark` takes it back."""
        kind = _MARKED if mark else _PASSED if record.outcome == GOOD else _REJECTED
        with self._writing() as database:
            database.execute("UPDATE verdicts SET mark = ?, learnt_by = '' WHERE id = ?", (mark, record.id))
            database.execute("UPDATE pictures SET kind = ? WHERE id = ?", (kind, record.id))

    def marked(self) -> list[Record]:
        """The marked verdicts that still have a picture, and that the model in use has not learnt."""
        query = f"""
            SELECT {_COLUMNS} FROM verdicts INDEXED BY marked
            WHERE mark != '' AND learnt_by = ''
            AND EXISTS (SELECT 1 FROM pictures WHERE pictures.id = verdicts.id)
        """
        return list(map(_record, self._read(query)))

    def recent_good(self, class_name: str, limit: int) -> list[Record]:
        """The newest parts that passed, were not marked, and still have their picture."""
        query = f"""
            SELECT {_COLUMNS} FROM verdicts
            WHERE id IN (SELECT id FROM pictures WHERE kind = {_PASSED}) AND class_name = ?
            ORDER BY id DESC LIMIT ?
        """
        return list(map(_record, self._read(query, class_name, limit)))

    def add_event(self, kind: str, text: str) -> None:
        with self._writing() as database:
            database.execute("INSERT INTO events (time, kind, text) VALUES (?, ?, ?)", (now(), kind, text))

    def events(self, limit: int = 20) -> list[dict[str, str]]:
        rows = self._read("SELECT time, kind, text FROM events ORDER BY id DESC LIMIT ?", limit)
        return [dict(zip(("time", "kind", "text"), row, strict=True)) for row in rows]

    def use_model(self, model_id: str, parent: str, figures: str, learnt: Sequence[Record]) -> None:
        """Notes that a model which the station has made replaces `parent`."""
        with self._writing() as database:
            database.execute("UPDATE models SET in_use = 0 WHERE parent = ?", (parent,))
            database.execute("REPLACE INTO models VALUES (?, ?, ?, 1)", (model_id, parent, figures))
            database.executemany(
                "UPDATE verdicts SET learnt_by = ? WHERE id = ?", [(model_id, x.id) for x in learnt]
            )

    def drop_model(self, model_id: str) -> None:
        """Its parent is in use again, and its marks wait for the next model."""
        with self._writing() as database:
            database.execute("UPDATE models SET in_use = 0 WHERE id = ?", (model_id,))
            database.execute(
                "UPDATE verdicts SET learnt_by = '' WHERE mark != '' AND learnt_by = ?", (model_id,)
            )

    def successors(self, model_id: str) -> list[tuple[str, str]]:
        """The id and the figures of each model that has replaced this one in turn. The last one is in use."""
        found: list[tuple[str, str]] = []
        while rows := self._read("SELECT id, figures FROM models WHERE parent = ? AND in_use", model_id):
            found += rows
            model_id = rows[0][0]
        return found
