"""Thumbnails of good images, kept beside a model rather than in it, so that sharing it leaks no photo."""

import io
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from anomaly_jax.data.images import ImageSource, read_image, thumbnail
from anomaly_jax.ops.coreset import farthest_points
from anomaly_jax.system.files import write_json, write_whole
from anomaly_jax.system.ownership import EXAMPLES, EXAMPLES_INDEX, thumbnails_in

__all__ = ["EXAMPLES", "Examples"]

PER_CLASS = 32
_SIDE = 256


class Examples:
    """A folder with a varied few images of each class, under a key that the class's model knows."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._embeddings: dict[str, np.ndarray | None] = {}

    def write(
        self, key: str, images: Sequence[ImageSource], embeddings: np.ndarray, white: int | None
    ) -> None:
        chosen = farthest_points(embeddings, PER_CLASS)
        for number, index in enumerate(chosen):
            jpeg = io.BytesIO()
            thumbnail(read_image(images[index]), _SIDE, white).save(jpeg, "JPEG", quality=85)
            write_whole(self._folder / key / f"{number}.jpg", jpeg.getvalue())
        write_json(self._folder / key / EXAMPLES_INDEX, embeddings[chosen].tolist())

    def keep_only(self, keys: Iterable[str]) -> None:
        """Deletes the examples of the models that a run has replaced, and no file of the user's."""
        for folder in set(self._folder.glob("*/")) - {self._folder / key for key in keys}:
            names = thumbnails_in(folder)
            for name in names:
                (folder / name).unlink()
            if names and not any(folder.iterdir()):
                folder.rmdir()

    def has(self, key: str) -> bool:
        return key.isalnum() and (self._folder / key / EXAMPLES_INDEX).exists()

    def nearest(self, key: str, embedding: np.ndarray) -> Path | None:
        """The kept image that is most like a new one, if the class has any here."""
        if key not in self._embeddings:
            index = self._folder / key / EXAMPLES_INDEX
            found = self.has(key)
            self._embeddings[key] = np.array(json.loads(index.read_bytes()), np.float32) if found else None
        if (embeddings := self._embeddings[key]) is None:
            return None
        return self._folder / key / f"{((embeddings - embedding) ** 2).sum(axis=1).argmin()}.jpg"
