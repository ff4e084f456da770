"""The overlay and the mask of each inspected image, as files."""

import io
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image

from anomaly_jax import hosts
from anomaly_jax.data.listing import RESULTS_FILE, entries
from anomaly_jax.errors import UserError
from anomaly_jax.prediction import Prediction
from anomaly_jax.report.figures import jpeg, overlaid

_FOLDERS = {"overlays": ".jpg", "masks": ".png"}
_NAME_BYTES = 200


def _png(mask: np.ndarray) -> bytes:
    Image.fromarray(mask * np.uint8(255)).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


@lru_cache(4)
def _empty_mask(size: tuple[int, int]) -> bytes:
    return _png(np.zeros(size, bool))


def _clear(out: Path) -> None:
    """Pictures of an earlier inspection would pass for this one's. A user's own files are never touched."""
    for name, suffix in _FOLDERS.items():
        (folder := out / name).mkdir(parents=True, exist_ok=True)
        if entries(folder) and not (folder / RESULTS_FILE).exists():
            raise UserError(f"{folder}: holds files that predict did not write; choose another --out")
        (folder / RESULTS_FILE).touch()
        for stale in folder.glob(f"[0-9]*-*{suffix}"):
            stale.unlink()


class Album:
    """Names each picture by its image's place in the list and its stem, as stems may repeat."""

    def __init__(self, out: Path, files: Sequence[object], white: int | None) -> None:
        self._out, self._files, self._white = out, files, white
        inputs = {folder.resolve() for folder in {Path(str(file)).parent for file in files}}
        if inputs & {(out / name).resolve() for name in _FOLDERS}:
            raise UserError(f"{out}: its overlays or masks are among the inputs; choose another --out")
        hosts.from_first(lambda: _clear(out))

    def add(self, place: int, pixels: np.ndarray, verdict: Prediction) -> list[str]:
        """Writes both pictures, and returns their paths within `out`."""
        stem = (
            Path(str(self._files[place])).stem.encode(errors="replace")[:_NAME_BYTES].decode(errors="ignore")
        )
        number = str(place + 1).zfill(len(str(len(self._files))))
        names = [f"{folder}/{number}-{stem}{suffix}" for folder, suffix in _FOLDERS.items()]
        mask = _png(verdict.mask) if verdict.anomalous else _empty_mask(verdict.size)
        for name, data in zip(names, (jpeg(overlaid(pixels, verdict, self._white)), mask), strict=True):
            try:
                (self._out / name).write_bytes(data)
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(self._out / name)) from error
        return names
