"""Finds the images in a folder, among whatever else is kept there."""

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from PIL import Image

from anomaly_jax.data.images import ImageSource, name_of
from anomaly_jax.errors import UserError

RUN_FILE = "run.json"
"""Marks a run's folder, whose thumbnails are not data."""


@cache
def image_suffixes() -> set[str]:
    # Pillow recognises these but cannot decode them, and they often lie beside images.
    stubs = {"BUFR", "GRIB", "HDF5", "MPEG", "WMF", "EPS", "IPTC"}
    return {
        s for s, kind in Image.registered_extensions().items() if kind in Image.OPEN and kind not in stubs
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
    """The folders directly in `folder`, but for runs, and for links that lead back up."""
    here = folder.resolve()
    folders = (p for p in entries(folder) if p.is_dir() and not (p / RUN_FILE).exists())
    return [p for p in folders if not here.is_relative_to(p.resolve())]


def images_under(folder: Path) -> list[Path]:
    """The image files in `folder`, at any depth."""
    return images_in(folder) + [path for child in folders_in(folder) for path in images_under(child)]


def expand_folders(sources: Iterable[ImageSource]) -> Iterable[ImageSource]:
    """Replaces each folder by the images under it."""
    for source in sources:
        name = name_of(source)
        if name is None or not Path(name).is_dir():
            yield source
        elif images := images_under(Path(name)):
            yield from images
        else:
            raise UserError(f"{name}: holds no images")
