"""Tells whether two folders seem to show one product, whatever language their names are in."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from anomaly_jax.data.images import WHITE_16, ImageSource, read_image, resize_image
from anomaly_jax.errors import UnreadableImage
from anomaly_jax.parallel.prefetch import prefetch

_IMAGES, _SIDE = 24, 64
_ALIKE = 1.5
"""Images of one product are at most this many times as far from the other folder's as from their own."""


class Appearance(NamedTuple):
    """Three descriptions of an image or, stacked, of several. More light changes none of them."""

    layout: np.ndarray
    colours: np.ndarray
    texture: np.ndarray


def _appearance(image: ImageSource) -> Appearance | None:
    try:
        pixels = read_image(image)
    except UnreadableImage:  # Training or scoring reports it later.
        return None
    small = resize_image(pixels, _SIDE, _SIDE, WHITE_16)
    small = small / (small.mean() + 1e-3)
    grey = small.mean(axis=-1)
    power = np.abs(np.fft.rfft2(grey, norm="forward")) ** 2
    cycles = _SIDE * np.hypot(np.fft.fftfreq(_SIDE)[:, None], np.fft.rfftfreq(_SIDE))
    half_octaves = np.rint(2 * np.log2(1 + cycles)).astype(int)
    return Appearance(
        layout=grey.reshape(8, _SIDE // 8, 8, _SIDE // 8).mean(axis=(1, 3)).ravel(),
        colours=np.quantile(small.reshape(-1, 3), np.linspace(0.05, 0.95, 10), axis=0).ravel(),
        texture=np.sqrt(np.bincount(half_octaves.ravel(), power.ravel())[1:]),
    )


def _appearances(images: Sequence[ImageSource]) -> list[Appearance]:
    spread = np.unique(np.linspace(0, len(images) - 1, _IMAGES).round().astype(int))
    return [look for look in prefetch(_appearance, [images[i] for i in spread]) if look]


def _stacked(appearances: list[Appearance]) -> Appearance:
    return Appearance(*map(np.stack, zip(*appearances, strict=True)))


def _distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.linalg.norm(a[:, None] - b, axis=-1)


def _overlap(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether a good share of the images has a near neighbour in the other folder."""
    within = max(np.median(np.sort(_distances(x, x))[:, 1]) for x in (a, b) if len(x) > 1)
    noise = 0.02 * min(np.linalg.norm(x, axis=1).mean() for x in (a, b))
    across = _distances(a, b)
    nearest = min(np.quantile(across.min(axis=axis), 0.25) for axis in (0, 1))
    return bool(nearest < _ALIKE * (within + noise))


def look_alike_pairs(folders: Mapping[str, Sequence[ImageSource]]) -> list[tuple[str, str]]:
    """The pairs of names whose images agree in layout, in colour and in texture."""
    looks = {name: _appearances(images) for name, images in folders.items() if images}
    pairs = []
    for (first, a), (second, b) in combinations(looks.items(), 2):
        comparable = a and b and max(len(a), len(b)) > 2
        if comparable and all(map(_overlap, _stacked(a), _stacked(b))):
            pairs.append((first, second))
    return pairs
