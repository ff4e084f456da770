"""Unpacks zip and tar archives safely: within size limits, and only inside the target folder."""

import lzma
import os
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, TypeVar

from anomaly_jax.system.progress import progress

Member = TypeVar("Member")

MAX_BYTES, MAX_FILES = 50_000_000_000, 1_000_000
"""Of an unpacked archive. MVTec AD, the largest here, has 5 GB in 7,000 files."""
ARCHIVE_ERRORS = ValueError, EOFError, tarfile.TarError, zipfile.BadZipFile, lzma.LZMAError, zlib.error


def _within_limits(members: Iterable[Member], size: Callable[[Member], int]) -> Iterator[Member]:
    total = 0
    for count, member in enumerate(members, start=1):
        total += size(member)
        if total > MAX_BYTES or count > MAX_FILES:
            raise ValueError(f"it is larger than the limit of {MAX_BYTES / 1e9:g} GB or {MAX_FILES:,} files")
        yield member


def _content(tar: tarfile.TarFile, member: tarfile.TarInfo) -> IO[bytes]:
    """A link gives the content of the member that it leads to, and never that of a file on the disk."""
    with suppress(KeyError, RecursionError):  # a link to no member, or a circle of links
        if content := tar.extractfile(member):
            return content
    raise ValueError(f"{member.name!r} is not a file, a folder or a link to a file in the archive")


def _unpack_tar(tar: tarfile.TarFile, folder: Path) -> None:
    """Writes plain files and folders only. `extractall` cannot be made safe before Python 3.11.4."""

    def size(member: tarfile.TarInfo) -> int:
        return (
            member.size if member.isfile() or member.isdir() else _content(tar, member).seek(0, os.SEEK_END)
        )

    for member in progress(_within_limits(tar, size), "unpacking", unit="file"):
        target = (folder / member.name).resolve()
        if not target.is_relative_to(folder.resolve()):
            raise ValueError(f"{member.name!r} lies outside the archive's folder")
        if member.isdir():
            target.mkdir(parents=True, exist_ok=True)
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            with _content(tar, member) as content, target.open("wb") as copy:
                shutil.copyfileobj(content, copy)


def unpack(file: Path, name: str, folder: Path) -> None:
    """Unpacks an archive, and writes nothing outside `folder`. Any other file is copied."""
    if name.endswith(".zip"):
        with zipfile.ZipFile(file) as zipped:
            listed = list(_within_limits(zipped.infolist(), lambda member: member.file_size))
            zipped.extractall(folder, progress(listed, "unpacking", unit="file"))
    elif ".tar" in name:
        with tarfile.open(file) as tar:
            _unpack_tar(tar, folder)
    else:
        shutil.copyfile(file, folder / name)
