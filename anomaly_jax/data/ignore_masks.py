"""Masks of the regions that a user wants ignored.

A mask is white on black, any colour on a transparent layer, or white paint on a photo.
"""

import logging
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path

import numpy as np
import scipy  # It loads `ndimage`, which is slow, only when a mask is read.

from anomaly_jax.data.images import ImageSource, name_of, read_with_alpha, resize_map, white_level
from anomaly_jax.data.layout.listing import images_in
from anomaly_jax.data.transparency import painted_area
from anomaly_jax.errors import UserError

log = logging.getLogger(__name__)

MAX_IGNORED_SHARE = 0.95
_MAX_SIDE = 1024
_ADVICE = "paint what to ignore in white on black, or on a transparent layer"


@lru_cache(maxsize=256)
def _warn_once(message: str) -> None:
    """A program may pass the same mask with every frame."""
    log.warning(message)


def _near(marked: np.ndarray, distance: int) -> np.ndarray:
    return scipy.ndimage.maximum_filter(marked, 2 * distance + 1)


def _solid(marked: np.ndarray) -> np.ndarray:
    """The areas that are as wide as a brush stroke, without specks."""
    radius = max(1, min(marked.shape) // 128)
    return _near(~_near(~marked, radius), radius)


def _colour_codes(colour: np.ndarray) -> np.ndarray:
    """One number for each different colour."""
    return colour @ (2 ** (16 * np.arange(colour.shape[-1], dtype=np.int64)))


def _has_few_colours(colours: np.ndarray) -> bool:
    """Whether these pixels are paint rather than a photo."""
    _, counts = np.unique(_colour_codes(colours), return_counts=True)
    return bool(np.sort(counts)[-8:].sum() >= 0.9 * counts.sum())


def _white_of_drawing(colour: np.ndarray) -> np.ndarray | None:
    """The white of a black-and-white drawing, whether it is 1, 240 or 255. None for any other picture."""
    brightest, darkest = colour.max(axis=-1), colour.min(axis=-1)
    if not brightest.any():
        return np.zeros(brightest.shape, bool)
    level = np.median(brightest[brightest > brightest.max() / 2])
    white = (darkest >= 0.96 * level) & (brightest <= 1.04 * level)
    black = brightest <= 0.06 * level
    # Soft brushes and JPEG leave other values, but only along the edges.
    other = ~white & ~black
    if other.any():
        reach = max(8, max(other.shape) // 25)
        stray = other & ~(_near(white, reach) & _near(black, reach))
        if other.mean() > 0.25 or stray.sum() > 0.1 * other.sum():
            return None
    return darkest > level / 2


def _has_coloured_paint(colour: np.ndarray, white: int) -> bool:
    """Whether an area has exactly one strong colour, which a camera's noise would not allow."""
    strong = np.ptp(colour, axis=-1) > white / 2
    if not strong.any():
        return False
    codes = _colour_codes(colour)
    values, counts = np.unique(codes[strong], return_counts=True)
    return bool(_solid(codes == values[counts.argmax()]).any())


def _white_paint(colour: np.ndarray, name: str) -> np.ndarray:
    """The solid white areas of a photo that end in a sharp edge. A highlight is small, or it fades."""
    white = 255 if colour.dtype == np.uint8 else white_level(int(colour.max()))
    darkest = colour.min(axis=-1)
    pure = darkest >= 0.98 * white
    areas, count = scipy.ndimage.label(_solid(pure))
    around = np.where(pure, 0, scipy.ndimage.maximum_filter(areas, 5))
    fading = np.bincount(around[darkest >= 0.95 * white], minlength=count + 1)
    sharp = fading <= np.bincount(around.ravel(), minlength=count + 1) / 2
    paint = (areas > 0) & sharp[areas]
    if not paint.any():
        raise UserError(f"{name}: has no area that is clearly painted white; {_ADVICE}")
    sides = sum(side.any() for side in (paint[0], paint[-1], paint[:, 0], paint[:, -1]))
    if sides == 4 and _has_coloured_paint(colour, white):
        raise UserError(f"{name}: is painted in colour, so only its white background would count; {_ADVICE}")
    _warn_once(
        f"{name}: is not black and white, so only its solid white areas are ignored ({paint.mean():.1%} "
        f"of the frame). If the photo has white areas of its own, {_ADVICE}"
    )
    return paint


def _marked(source: ImageSource, name: str) -> np.ndarray:
    colour, alpha = read_with_alpha(source)
    if (painted := painted_area(colour, alpha)) is not None:
        if not painted.any() or _has_few_colours(colour[painted]):
            return painted
        colour = colour * painted[..., None]
    drawn = _white_of_drawing(colour)
    return _white_paint(colour, name) if drawn is None else drawn


def _read(source: ImageSource, sizes: Iterable[tuple[int, int]]) -> np.ndarray:
    name = name_of(source) or "the ignore mask"
    marked = _marked(source, name)
    mask = resize_map(marked, *(min(side, _MAX_SIDE) for side in marked.shape)) > 0
    share = mask.mean()
    if share > MAX_IGNORED_SHARE:
        raise UserError(
            f"{name}: would ignore {share:.1%} of the frame, which is nearly everything (the limit is "
            f"{MAX_IGNORED_SHARE:.0%}); white marks what to ignore, and black what to inspect"
        )
    if not mask.any():
        _warn_once(f"{name}: marks nothing, so nothing is ignored; {_ADVICE}")
    log.info("%s: ignores %.1f%% of the frame", name, 100 * share)
    rows, columns = marked.shape
    for height, width in sizes:
        if abs(np.log(rows * width / (columns * height))) > 0.05:
            _warn_once(
                f"{name}: is {columns}×{rows}, and is stretched to fit images of {width}×{height}; "
                "check that it was drawn for this camera"
            )
    return mask


def check_together(name: str, mask: np.ndarray, saved: np.ndarray | None) -> None:
    """Refuses a mask that, together with the model's saved mask, would ignore almost the whole frame."""
    if (
        saved is not None
        and (share := (mask | (resize_map(saved, *mask.shape) > 0)).mean()) > MAX_IGNORED_SHARE
    ):
        raise UserError(
            f"this ignore mask and the model's own would together ignore {share:.1%} of '{name}'; "
            "use a mask that ignores less"
        )


def read_ignore_masks(
    source: ImageSource | None,
    classes: Iterable[str],
    *,
    sizes: Mapping[str, tuple[int, int]] | None = None,
) -> dict[str, np.ndarray]:
    """Reads what to ignore in each class, and logs its share of the frame.

    Args:
        source: one mask for all classes, or a folder of `<class>.png`. A mask spans the whole frame.
        classes: their names.
        sizes: the height and width of each class's images. A mask of another shape gets a warning.

    Returns:
        For each class that has a mask, booleans that are true in the areas to ignore.
    """
    name, sizes = None if source is None else name_of(source), sizes or {}
    if source is None or name == "":
        return {}
    if name is None or not Path(name).is_dir():
        return dict.fromkeys(classes, _read(source, sizes.values()))
    files = {path.stem: path for path in images_in(Path(name))}
    if not files or files.keys() - set(classes):
        raise UserError(f"{name}: must hold masks named after the classes, which are {', '.join(classes)}")
    return {key: _read(path, [sizes[key]] if key in sizes else []) for key, path in files.items()}
