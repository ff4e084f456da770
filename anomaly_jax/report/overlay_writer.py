"""The overlay and the mask of each inspected image, as files."""

import io
from collections.abc import Collection
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image

from anomaly_jax.models.prediction import Prediction
from anomaly_jax.report.figures import jpeg, overlaid
from anomaly_jax.system.ownership import MASKS, OVERLAYS

_FOLDERS = {OVERLAYS: ".jpg", MASKS: ".png"}
_NAME_BYTES = 200


def _png(mask: np.ndarray) -> bytes:
    Image.fromarray(mask * np.uint8(255)).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


@lru_cache(4)
def _empty_mask(size: tuple[int, int]) -> bytes:
    return _png(np.zeros(size, bool))


def picture_stem(number: str, source: object, suffixes: dict[str, str], in_use: Collection[str]) -> str:
    """`<number>-<stem of the source>`, with a further number if a file of the user's has that name.

    Args:
        suffixes: the suffix of the picture in each folder.
        in_use: paths such as `masks/1-a.png`, in lower case.
    """
    short = Path(str(source)).stem.encode(errors="replace")[:_NAME_BYTES].decode(errors="ignore")
    stem, copy = f"{number}-{short}", 1
    while any(f"{folder}/{stem}{suffix}".casefold() in in_use for folder, suffix in suffixes.items()):
        copy += 1
        stem = f"{number}-{short}-{copy}"
    return stem


class OverlayWriter:
    """Names each picture by its image's number and stem, because stems may repeat."""

    def __init__(self, out: Path, digits: int, white: int | None, in_use: Collection[str]) -> None:
        self._out, self._digits, self._white, self._in_use = out, digits, white, set(in_use)
        for folder in _FOLDERS:
            (out / folder).mkdir(exist_ok=True)

    def add(self, index: int, pixels: np.ndarray, verdict: Prediction) -> list[str]:
        """Writes both pictures, and returns their paths within `out`."""
        number = str(index + 1).zfill(self._digits)
        stem = picture_stem(number, verdict.path, _FOLDERS, self._in_use)
        names = [f"{folder}/{stem}{suffix}" for folder, suffix in _FOLDERS.items()]
        mask = _png(verdict.mask) if verdict.anomalous else _empty_mask(verdict.size)
        for name, data in zip(names, (jpeg(overlaid(pixels, verdict, self._white)), mask), strict=True):
            try:
                (self._out / name).write_bytes(data)
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(self._out / name)) from error
        return names
