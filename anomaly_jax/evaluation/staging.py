"""Moves a command's results to their folder when they are complete. Replaces only its own earlier files.

The results are written to a hidden staging folder first. A record keeps the checksum of each file, so the
next command can tell a file that it may delete from one that the user has added or edited.
"""

import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

from anomaly_jax.errors import UserError
from anomaly_jax.parallel import hosts
from anomaly_jax.system import ownership
from anomaly_jax.system.files import locked, uninterrupted, write_json
from anomaly_jax.system.ownership import (
    EVENTS,
    MASKS,
    METRICS,
    OVERLAYS,
    PREDICTIONS,
    RECORDS,
    REPORT,
    Record,
)

log = logging.getLogger(__name__)

TABLES = {"train": (METRICS,), "evaluate": (METRICS,), "predict": (PREDICTIONS, EVENTS)}
"""What each command writes for programs to read, under names that never change."""


def _names_of_others(out: Path, command: str) -> dict[str, str]:
    """The command that wrote each file in `out`, for the commands other than this one."""
    others = {
        name: other for other in TABLES if other != command for name in ownership.read_record(out, other)
    }
    if command != "train" and ownership.read_run_file(out):
        others = {METRICS: "train", REPORT: "train"} | others
    return others


def check_names_are_free(out: Path, command: str, names: Iterable[str]) -> None:
    """Raises a UserError if one of the files that `command` will write belongs to somebody else."""
    record, others = ownership.read_record(out, command), _names_of_others(out, command)
    option = "--workdir" if command == "train" else "--out"
    for name in names:
        if name in record or not (out / name).exists():
            continue
        if name in others:
            owner = "training" if others[name] == "train" else others[name]
            raise UserError(f"{out / name}: holds the results of {owner}; choose another {option}")
        if not ownership.has_our_format(out / name):
            raise UserError(
                f"{out / name}: was not written by this program; move it, or choose another {option}"
            )


def _with_ending(name: str, ending: str) -> str:
    path = Path(name)
    return path.with_stem(f"{path.stem}-{ending}").as_posix()


def _move(source: Path, target: Path) -> None:
    """A table is replaced in one step. The folder of a picture may be a link to another disk."""
    if target.parent.name in (OVERLAYS, MASKS):
        shutil.move(source, target)
    else:
        source.replace(target)


class Staging:
    """The new results of one command, on their way to the folder `out`.

    Attributes:
        folder: where to write them.
        errors: a message for each file that could not take the place of the earlier one.
    """

    def __init__(self, out: Path, command: str, inputs: Iterable[str | os.PathLike[str]]) -> None:
        self.folder = out / RECORDS / command
        self.errors: list[str] = []
        self._out, self._command = out, command
        self._inputs = {os.path.realpath(path) for path in inputs}
        self._is_empty = False

    def mark_empty(self) -> None:
        """Notes that no input could be read. Such results never replace earlier ones."""
        self._is_empty = True

    def names_in_use(self) -> list[str]:
        """The files in `overlays/` and `masks/` that will stay, so a new picture needs another name.

        They are in lower case, as Windows and macOS do not tell upper from lower case in names.
        """
        record, unrecorded = self._record(), self._unrecorded()
        names = [f"{x}/{path.name}" for x in (OVERLAYS, MASKS) for path in (self._out / x).glob("*")]
        staying = (name for name in names if name not in unrecorded and not self._may_delete(name, record))
        return [name.casefold() for name in staying]

    def _record(self) -> Record:
        return ownership.read_record(self._out, self._command)

    def _is_input(self, name: str) -> bool:
        return os.path.realpath(self._out / name) in self._inputs

    def _may_delete(self, name: str, record: Record) -> bool:
        """Whether the file is still as we wrote it, and the user has not given it to this command."""
        if not record.get(name) or self._is_input(name):
            return False
        try:
            return ownership.checksum(self._out / name) in record[name]
        except OSError:
            return False

    def _unrecorded(self) -> set[str]:
        """This command's earlier results, if they have no record that could show the user's edits."""
        out, tables = self._out, TABLES[self._command]
        if ownership.record_file(out, self._command).exists():
            return set()
        names = {name for name in (*tables, REPORT) if ownership.has_our_format(out / name)}
        if tables[0] not in names:
            return set()
        if self._command == "predict":
            names |= ownership.unrecorded_pictures(out)
        names -= _names_of_others(out, self._command).keys()
        return {name for name in names if (out / name).is_file() and not self._is_input(name)}

    def _name_report(self, record: Record, unrecorded: set[str]) -> None:
        """Leaves `report.html` to another command or to the user, if it is theirs."""
        if REPORT in record or REPORT in unrecorded or not (self.folder / REPORT).exists():
            return
        if (self._out / REPORT).exists() or REPORT in _names_of_others(self._out, self._command):
            (self.folder / REPORT).rename(self.folder / _with_ending(REPORT, self._command))

    def _set_aside(self, names: set[str]) -> None:
        """Moves files that may hold the user's work to a new folder. One that is open stays where it is."""
        folders = (self._out / f"earlier-results-{number}" for number in count(1))
        aside, moved = next(folder for folder in folders if not folder.exists()), []
        for name in sorted(names):
            (aside / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                _move(self._out / name, aside / name)
            except PermissionError:
                continue
            moved.append(name)
        if moved:
            # With no checksums, this record keeps the pictures from being read as data, and deletes nothing.
            write_json(ownership.record_file(aside, self._command), {name: [] for name in moved})
            tables = [name for name in moved if "/" not in name] or moved
            log.warning(
                "Moved the earlier %s to %s, because you may have edited them", ", ".join(tables), aside
            )

    def _put(self, name: str, replaceable: set[str]) -> str:
        """Moves one new file to its place, or beside it. Returns the name that it has there."""
        target = self._out / name
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            if name in replaceable or not target.exists():
                _move(self.folder / name, target)
                return name
        except PermissionError:
            pass
        names = (_with_ending(name, "new" if number == 1 else f"new-{number}") for number in count(1))
        beside = next(other for other in names if not (self._out / other).exists())
        _move(self.folder / name, self._out / beside)
        self.errors.append(
            f"{target}: cannot be replaced, perhaps because another program has it open; "
            f"it is now out of date, and the new results are in {self._out / beside}"
        )
        return beside

    def publish(self) -> None:
        """Moves the results to `out`. The order of steps keeps a table from having another's pictures."""
        out, record, unrecorded = self._out, self._record(), self._unrecorded()
        if self._is_empty and any((out / name).exists() for name in (*record, *unrecorded)):
            log.warning("No input could be read, so the earlier results in %s are unchanged", out)
            return
        self._name_report(record, unrecorded)
        staged = (path for path in self.folder.rglob("*") if path.is_file())
        new = {path.relative_to(self.folder).as_posix(): ownership.checksum(path) for path in staged}
        replaceable = {name for name in record if self._may_delete(name, record)}
        in_the_way = {name for name in new if name not in replaceable and (out / name).exists()}
        # A file that the user has edited or used stays on the record, but is never deleted.
        kept: Record = {name: [] for name in record if name not in replaceable and (out / name).exists()}
        file = ownership.record_file(out, self._command)
        with uninterrupted():
            self._set_aside(unrecorded | in_the_way)
            # After a kill, the record must know both the old and the new files.
            both = kept | {name: record[name] for name in replaceable}
            write_json(file, both | {name: [*both.get(name, []), new[name]] for name in new})
            for name in replaceable - {name for name in new if "/" not in name}:
                try:
                    (out / name).unlink()
                except PermissionError:
                    kept[name] = record[name]
            written = {}
            for name in sorted(new, key=lambda name: ("/" in name, name)):
                placed = self._put(name, replaceable)
                written[placed] = [new[name]]
                if placed != name:
                    kept[name] = both.get(name, [])
            write_json(file, kept | written)
        log.info("Wrote %s", ", ".join(str(out / name) for name in written if "/" not in name))


@contextmanager
def staged(
    out: Path, command: str, *, tables: Iterable[str], inputs: Iterable[str | os.PathLike[str]] = ()
) -> Iterator[Staging]:
    """Provides a folder for new results. They replace the earlier ones if the block raises no error.

    Every host enters it, and may write to the staging folder. The first one moves the files.

    Args:
        out: the folder of the results.
        command: "train", "evaluate" or "predict". Each has results of its own, even in one folder.
        tables: the files that must get their usual name. It stops at once if one is somebody else's.
        inputs: files that the command reads, which are never deleted or moved.
    """
    staging = Staging(out, command, inputs)
    with ExitStack() as stack:

        def prepare() -> None:
            check_names_are_free(out, command, tables)
            busy = f"{out}: another {command} command is writing to this folder"
            stack.enter_context(locked(out / RECORDS / f"{command}.lock", busy))
            # A killed command leaves its staging folder behind.
            shutil.rmtree(staging.folder, ignore_errors=True)
            staging.folder.mkdir()
            stack.callback(shutil.rmtree, staging.folder, ignore_errors=True)

        hosts.broadcast_from_first(prepare)
        yield staging
        if hosts.is_first():
            staging.publish()
