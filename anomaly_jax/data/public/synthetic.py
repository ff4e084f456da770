"""Draws parts and defects, so that the demo needs no data set."""

from collections.abc import Callable, Iterable

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from anomaly_jax.data.dataset import Dataset, Sample

_SIDE = 512
_CENTRE = np.array([_SIDE / 2, _SIDE / 2])
_BELT = (38, 42, 48)
Pen = ImageDraw.ImageDraw
Random = np.random.Generator


def _polar(radius: float | np.ndarray, angle: float | np.ndarray) -> np.ndarray:
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=-1)


def _disc(pen: Pen, centre: np.ndarray, radius: float, colour: tuple[int, ...]) -> None:
    pen.ellipse([*(centre - radius), *(centre + radius)], fill=colour)


def _gear(pen: Pen, centre: np.ndarray, random: Random) -> None:
    angles = np.linspace(0, 2 * np.pi, 64, endpoint=False) + random.normal(0, 0.01)
    pen.polygon(
        (centre + _polar(np.tile([195, 225, 225, 195], 16), angles)).ravel().tolist(), fill=(196, 160, 84)
    )
    _disc(pen, centre, 80, (160, 126, 62))
    _disc(pen, centre, 44, _BELT)


def _plate(pen: Pen, centre: np.ndarray, random: Random) -> None:
    pen.rounded_rectangle([*(centre - 205), *(centre + 205)], radius=36, fill=(150, 164, 180))
    _disc(pen, centre, 52, (96, 108, 126))
    for corner in _polar(225, np.pi / 4 + np.pi / 2 * np.arange(4)):
        _disc(pen, centre + corner + random.normal(0, 0.5, 2), 22, _BELT)


_PARTS: dict[str, Callable[[Pen, np.ndarray, Random], None]] = {"gear": _gear, "plate": _plate}


def _defect(kind: int, random: Random) -> tuple[Image.Image, tuple[int, ...]]:
    """The mask and colour of a scratch, a rust stain or a hole."""
    mask = Image.new("L", (_SIDE, _SIDE))
    pen = ImageDraw.Draw(mask)
    position = _CENTRE + _polar(random.uniform(110, 150), random.uniform(0, 2 * np.pi))
    if kind == 0:
        reach = _polar(random.uniform(28, 44), random.uniform(0, np.pi))
        pen.line(
            [*(position - reach), *(position + random.normal(0, 5, 2)), *(position + reach)],
            fill=255,
            width=6,
        )
        return mask, (70, 66, 62)
    outline = position + _polar(random.uniform(12, 26, 11), np.linspace(0, 2 * np.pi, 11, endpoint=False))
    pen.polygon(outline.ravel().tolist(), fill=255)
    return mask, (136, 72, 40) if kind == 1 else _BELT


def _photograph(name: str, random: Random, defect: int | None = None) -> Sample:
    image, mask = Image.new("RGB", (_SIDE, _SIDE), _BELT), None
    _PARTS[name](ImageDraw.Draw(image), _CENTRE + random.normal(0, 2, 2), random)
    if defect is not None:
        mask, colour = _defect(defect, random)
        image.paste(colour, mask=mask)
    pixels = np.asarray(image.reduce(2).filter(ImageFilter.GaussianBlur(0.6))) * random.normal(1, 0.02)
    pixels = (pixels + random.normal(0, 2.5, (*pixels.shape[:2], 1))).clip(0, 255).astype(np.uint8)
    return Sample(pixels, name, mask is not None, (np.asarray(mask.reduce(2)) > 127,) if mask else ())


def synthetic_parts(train: int = 100, test: int = 12, names: Iterable[str] = tuple(_PARTS)) -> Dataset:
    """Draws gears and plates. The same arguments always give the same images.

    Args:
        train: the number of good training images of each class.
        test: the number of good test images of each class, and also the number of defective ones.
        names: the classes to draw, from "gear" and "plate".

    Returns:
        The images as arrays, with a mask for each defect.
    """
    random = np.random.default_rng(0)
    data = Dataset(note="These parts and their defects were drawn by the program, not photographed.")
    for name in names:
        data.train += [_photograph(name, random) for _ in range(train)]
        data.test += [_photograph(name, random) for _ in range(test)]
        data.test += [_photograph(name, random, defect=i % 3) for i in range(test)]
    return data
