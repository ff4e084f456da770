"""Changed copies of the training images, which show the bank more of what is normal."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from anomaly_jax.data.tiling import Tiles

_FEWEST_SHIFTED = 32
_ANGLES = 16
"""A part that turns freely is learnt at up to this many angles."""
_GOLDEN_ANGLE = 137.508
"""Any number of its multiples are spread evenly around the circle."""


class Copy(NamedTuple):
    source: int
    """The index of the photo that it is made from."""
    change: Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Turn:
    """A mirror that swaps left and right, or none, and then a rotation about the centre."""

    degrees: float
    mirrored: bool = False

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """What comes into view at the corners is filled by reflection."""
        import cv2  # slow to import

        height, width = pixels.shape[:2]
        matrix = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), self.degrees, 1)
        source = np.ascontiguousarray(pixels[:, ::-1] if self.mirrored else pixels)
        turned = cv2.warpAffine(
            source, matrix, (width, height), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT
        )
        return turned.reshape(pixels.shape)


FLIPS = Turn(180), Turn(0, mirrored=True), Turn(180, mirrored=True)
OBLIQUE = Turn(45), Turn(100)
"""A part that looks normal at these angles, and upside down, is taken to turn freely."""


def turned_copies(photos: int, normal: Sequence[Turn], room: int) -> list[Copy]:
    """At most `room` copies, spread evenly over the photos.

    Args:
        normal: those of `FLIPS` and `OBLIQUE` after which a good image still looks good.
    """
    flips = [turn for turn in FLIPS if turn in normal]
    turns_freely = {Turn(180), *OBLIQUE} <= set(normal)
    count = min(room, photos * (_ANGLES - 1 if turns_freely else len(flips)))
    return [
        Copy(
            number * photos // count,
            Turn((number + 1) * _GOLDEN_ANGLE % 360) if turns_freely else flips[number % len(flips)],
        )
        for number in range(count)
    ]


def _shifted(pixels: np.ndarray, reach: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Moved by up to `reach` of its height and width. What comes into view is unknown, so it varies."""
    y, x = np.rint(random.uniform(-reach, reach) * pixels.shape[:2]).astype(int)
    margins = (max(y, 0), max(-y, 0)), (max(x, 0), max(-x, 0)), (0, 0)
    padded = np.pad(pixels, margins, random.choice(["edge", "reflect"]))
    return padded[margins[0][1] :, margins[1][1] :][: pixels.shape[0], : pixels.shape[1]]


def _lit(pixels: np.ndarray, change: float, white: int | None, random: np.random.Generator) -> np.ndarray:
    """With up to this share more or less light, which the camera clips at its white."""
    top = (
        max(white or 0, int(pixels.max()))
        if white and pixels.dtype == np.uint16
        else np.iinfo(pixels.dtype).max
    )
    levels = np.arange(top + 1) * (1 + random.uniform(-change, change))
    return np.rint(levels).clip(0, top).astype(pixels.dtype)[pixels]


def shifted_copies(config: ConfigDict, photos: int, tiles: Tiles, white: int | None) -> list[Copy]:
    """Copies that are slightly shifted, and in other light."""
    count = max(photos // 3, min(2 * photos, _FEWEST_SHIFTED)) if config.view.jitter else 0
    reach = config.view.jitter / np.array(tiles)

    def change(number: int, pixels: np.ndarray) -> np.ndarray:
        random = np.random.default_rng((config.seed, photos + number))
        return _lit(_shifted(pixels, reach, random), config.view.light, white, random)

    return [Copy(number * photos // count, partial(change, number)) for number in range(count)]
