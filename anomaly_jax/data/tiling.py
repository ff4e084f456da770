"""How an image of any size becomes inputs of one shape, and their features one grid again.

A large image is cut into overlapping tiles. Of each tile's features only the inner part is kept, so
every patch is seen with its surroundings, and nothing later needs to know that there were tiles.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from PIL import Image

from anomaly_jax.data.images import resize_image, resize_map
from anomaly_jax.data.zoom import Window
from anomaly_jax.parallel.devices import is_traced

Tiles = tuple[int, int]
"""Rows and columns of tiles."""

WHOLE: Tiles = (1, 1)
_MARGIN = 2
"""The patches dropped on each side of a seam."""
_MAX_ASPECT = 4
_GREY = np.float32(0.5)


def count_tiles(size: tuple[int, int], max_tile: int) -> Tiles:
    """The fewest tiles that cover at most about `max_tile` pixels a side; one if that is 0."""
    if not max_tile or (math.prod(size) <= max_tile**2 and max(size) <= 2 * max_tile):
        return WHOLE
    return math.ceil(size[0] / max_tile), math.ceil(size[1] / max_tile)


class TileLayout(NamedTuple):
    """How an image is cut into tiles, which of its areas are ignored, and which area is enlarged."""

    tiles: Tiles = WHOLE
    ignored: np.ndarray | None = None
    """A mask over the whole frame. It is painted over."""
    fill: Float[np.ndarray, " 3"] | None = None
    """The colour to paint it with, which blends in. Without one it is grey, and its scores are cleared."""
    window: Window | None = None
    """This differs from image to image. The other fields are the same for all images of a class."""

    @property
    def cleared(self) -> np.ndarray | None:
        """The mask under and next to which no score counts, if there is one."""
        return self.ignored if self.fill is None else None

    @property
    def masks(self) -> list[np.ndarray]:
        """The `cleared` mask, or none."""
        return [] if self.cleared is None else [self.cleared]

    @property
    def untiled(self) -> "TileLayout":
        return self._replace(tiles=WHOLE)

    @property
    def is_plain(self) -> bool:
        return self.tiles == WHOLE and self.ignored is None and self.window is None


@dataclass(frozen=True)
class InputSpec:
    """The size, the stride and the white level of a model's input."""

    height: int
    width: int
    stride: int
    white: int | None = None
    """The 16-bit value that is white, if the model learnt from 16-bit images."""

    @classmethod
    def fit(cls, side: int, aspects: Iterable[float], stride: int, white: int | None) -> "InputSpec":
        """Chooses a size of about `side`² pixels, with the median of the aspect ratios (width / height)."""
        aspect = np.exp(np.median(np.log(list(aspects)))).clip(1 / _MAX_ASPECT, _MAX_ASPECT)
        height, width = (max(1, round(side * aspect**power / stride)) * stride for power in (-0.5, 0.5))
        return cls(height, width, stride, white)

    def _corners(self, tiles: Tiles) -> tuple[list[int], list[int]]:
        """The top of each row of tiles, and the left side of each column."""
        overlap = 2 * _MARGIN * self.stride
        tops = [row * (self.height - overlap) for row in range(tiles[0])]
        return tops, [column * (self.width - overlap) for column in range(tiles[1])]

    def canvas(self, tiles: Tiles) -> tuple[int, int]:
        """The height and width that these tiles cover together."""
        tops, lefts = self._corners(tiles)
        return tops[-1] + self.height, lefts[-1] + self.width

    def cut(
        self,
        pixels: np.ndarray,
        layout: TileLayout = TileLayout(),  # noqa: B008 (it is immutable)
        *,
        resize: Callable[..., Any] = resize_image,
    ) -> list[Float[np.ndarray, "height width 3"]]:
        """The tiles of a whole image, row by row, with the `ignored` regions painted over."""
        shape, window = self.canvas(layout.tiles), layout.window
        canvas = resize(pixels, *(window.enlarged(shape) if window else shape), self.white)
        if layout.ignored is not None:
            painted = resize_map(layout.ignored, *canvas.shape[:2])[..., None] > 0
            canvas = canvas * ~painted + (_GREY if layout.fill is None else layout.fill) * painted
        if window:
            canvas = window.zoomed(canvas, shape)
            canvas = canvas if is_traced(canvas) else np.asarray(canvas)
        tops, lefts = self._corners(layout.tiles)
        return [canvas[top : top + self.height, left : left + self.width] for top in tops for left in lefts]

    def grey_bytes(self, pixels: np.ndarray) -> np.ndarray:
        """A whole image in 8-bit grey."""
        if pixels.dtype == np.uint16:
            pixels = np.rint(255 * self.cut(pixels)[0].clip(0, 1)).astype(np.uint8)
        image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).convert("L")
        return np.asarray(image.resize((self.width, self.height), Image.Resampling.BILINEAR))

    def join(self, grids: Sequence[Float[Array, "h w d"]], tiles: Tiles) -> Float[Array, "H W d"]:
        """One grid of features from those of the tiles that `cut` made."""
        margin = max(1, round(_MARGIN * self.stride * len(grids[0]) / self.height))

        def inner(index: int, count: int) -> slice:
            return slice(margin if index > 0 else None, -margin if index < count - 1 else None)

        rows, columns = tiles
        strips = []
        for i in range(rows):
            row = [grids[i * columns + j][inner(i, rows), inner(j, columns)] for j in range(columns)]
            strips.append(jnp.concatenate(row, axis=1))
        return jnp.concatenate(strips)
