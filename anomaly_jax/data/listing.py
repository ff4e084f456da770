"""Finds the images in a folder, among whatever else is kept there."""

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from PIL import Image

from anomaly_jax.data.images import Encoded, ImageSource, image_formats, name_of
from anomaly_jax.errors import UserError

RUN_FILE = "run.json"
"""Marks a run's folder, whose thumbnails are not data."""
RESULTS_FILE = ".results"
"""Marks a folder of overlays or masks, which are not data either."""


@cache
def image_suffixes() -> set[str]:
    """Those of phones' photos too, which must be named as unreadable rather than go uninspected."""
    return {s for s, kind in Image.registered_extensions().items() if kind in image_formats()} | {
        ".heic",
        ".heif",
    }


def entries(folder: Path) -> list[Path]:
    """What is not hidden, with 2.png before 10.png."""

    def key(path: Path) -> tuple[list[str], str]:
        return [x.zfill(20) if x.isdigit() else x for x in re.split(r"(\d+)", path.name)], path.name

    return sorted(
        (p for p in folder.iterdir() if not p.name.startswith((".", "__MACOSX", "@eaDir"))), key=key
    )


def images_in(folder: Path) -> list[Path]:
    """The image files directly in `folder`."""
    return [p for p in entries(folder) if p.suffix.lower() in image_suffixes() and not p.is_dir()]


def folders_in(folder: Path) -> list[Path]:
    """The folders directly in `folder`, but for runs and results, and for links that lead back up."""
    here = folder.resolve()
    folders = (
        p
        for p in entries(folder)
        if p.is_dir() and not any((p / x).exists() for x in (RUN_FILE, RESULTS_FILE))
    )
    return [p for p in folders if not here.is_relative_to(p.resolve())]


def images_under(folder: Path) -> list[Path]:
    """The image files in `folder`, at any depth."""
    return images_in(folder) + [path for child in folders_in(folder) for path in images_under(child)]


def expand_folders(sources: Iterable[ImageSource]) -> Iterable[ImageSource]:
    """Replaces each folder by the images under it."""
    for source in sources:
        name = None if isinstance(source, Encoded) else name_of(source)
        if name is None or not Path(name).is_dir():
            yield source
        elif images := images_under(Path(name)):
            yield from images
        else:
            raise UserError(f"{name}: holds no images")
