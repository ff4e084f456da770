"""Finds the images in a folder, among whatever else is kept there."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from pathlib import Path

from PIL import Image

from anomaly_jax.data.images import Encoded, ImageSource, image_formats, name_of
from anomaly_jax.data.suffixes import (
    CAMERA_RAW_SUFFIXES,
    CLUTTER_SUFFIXES,
    UNSUPPORTED_IMAGE_SUFFIXES,
    VIDEO_SUFFIXES,
)
from anomaly_jax.errors import UserError
from anomaly_jax.system.ownership import outputs_in, read_run_file

log = logging.getLogger(__name__)

_NOTES = {"changelog", "copying", "licence", "license", "makefile", "notice", "readme"}
_RUN_FOLDERS = {"checkpoints", "tensorboard"}
_NAMED_FILES = 20


@cache
def image_suffixes() -> set[str]:
    """All image suffixes. Unsupported formats are included, so that they are reported and not skipped."""
    supported = {suffix for suffix, kind in Image.registered_extensions().items() if kind in image_formats()}
    return supported | UNSUPPORTED_IMAGE_SUFFIXES


def entries(folder: Path) -> list[Path]:
    """The files and folders that are not hidden, in natural order: 2.png comes before 10.png."""

    def key(path: Path) -> tuple[list[str], str]:
        return [x.zfill(20) if x.isdigit() else x for x in re.split(r"(\d+)", path.name)], path.name

    return sorted(
        (p for p in folder.iterdir() if not p.name.startswith((".", "__MACOSX", "@eaDir"))), key=key
    )


def files_in(folder: Path) -> list[Path]:
    """The files directly in `folder`, except the thumbnails, overlays and masks that this program wrote."""
    outputs = outputs_in(folder)
    return [path for path in entries(folder) if path.name not in outputs and not path.is_dir()]


def _images_among(files: list[Path]) -> list[Path]:
    """A raw file beside a readable image of the same stem is the same shot again."""
    images = [path for path in files if path.suffix.lower() in image_suffixes()]
    readable = {path.stem for path in images if path.suffix.lower() not in UNSUPPORTED_IMAGE_SUFFIXES}
    return [
        path for path in images if path.suffix.lower() not in CAMERA_RAW_SUFFIXES or path.stem not in readable
    ]


def images_in(folder: Path) -> list[Path]:
    """The user's image files directly in `folder`."""
    return _images_among(files_in(folder))


def folders_in(folder: Path) -> list[Path]:
    """The folders directly in `folder`, except a run's checkpoints and curves, and links back up."""
    here = folder.resolve()
    ours = _RUN_FOLDERS if read_run_file(folder) else set()
    folders = (path for path in entries(folder) if path.is_dir() and path.name not in ours)
    return [path for path in folders if not here.is_relative_to(path.resolve())]


def images_under(folder: Path) -> list[Path]:
    """The image files in `folder`, at any depth."""
    return images_in(folder) + [path for child in folders_in(folder) for path in images_under(child)]


def files_under(folder: Path) -> Iterator[Path]:
    """The user's files in `folder`, at any depth."""
    yield from files_in(folder)
    for child in folders_in(folder):
        yield from files_under(child)


def _is_clutter(path: Path) -> bool:
    # Editors leave a backup as `notes.txt~`.
    suffix = path.suffix.lower().rstrip("~")
    return suffix in CLUTTER_SUFFIXES or (not suffix and path.name.lower() in _NOTES)


def log_skipped(files: Iterable[Path], reason: str) -> None:
    """Names in one line the files that are not read, except notes, labels and the like."""
    skipped = [path for path in files if not _is_clutter(path)]
    if not skipped:
        return
    names = ", ".join(map(str, skipped[:_NAMED_FILES]))
    if rest := Counter(path.suffix.lower() or "no suffix" for path in skipped[_NAMED_FILES:]):
        counts = ", ".join(f"{suffix}: {count}" for suffix, count in rest.items())
        names += f" and {rest.total()} more ({counts})"
    log.warning("Skipping %s: %s", reason, names)


def log_files_that_are_not_images(folder: Path, images: Collection[Path] | None = None) -> None:
    """Names the files under `folder` that may be inputs, but that a model of images does not read.

    Args:
        images: `images_under(folder)`, if the caller has it.
    """
    listed = set(images_under(folder) if images is None else images)
    log_skipped(
        (path for path in files_under(folder) if path not in listed),
        "files that are not images by their suffix, or are the raw copy of an image",
    )


def expand_folders(sources: Iterable[ImageSource]) -> Iterable[ImageSource]:
    """Replaces each folder by the images under it, and logs the other files there.

    Args:
        sources: images and folders.

    Yields:
        The images, in the order given. Those of a folder come in natural order.
    """
    for source in sources:
        name = None if isinstance(source, Encoded) else name_of(source)
        if name is None or not Path(name).is_dir():
            yield source
            continue
        folder = Path(name)
        # A user who names our own folder of overlays or masks means the pictures in it.
        images = images_under(folder) or _images_among([path for path in entries(folder) if path.is_file()])
        log_files_that_are_not_images(folder, images)
        if not images:
            videos = any(path.suffix.lower() in VIDEO_SUFFIXES for path in files_under(folder))
            hint = "; its videos need a model that was trained on video" if videos else ""
            raise UserError(f"{name}: holds no images{hint}")
        yield from images
