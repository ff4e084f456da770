"""Finds the masks that mark the defects of an image: in a folder of masks, or beside it."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from anomaly_jax.data.images import read_with_alpha
from anomaly_jax.data.layout.listing import images_in, images_under
from anomaly_jax.errors import UnreadableImage

log = logging.getLogger(__name__)

Masks = dict[Path, list[Path]]
"""The masks of each image. Most have one or none."""

_LOSSY = ".jpg", ".jpeg"
_NUMBER = r"[-_ .]?\(?\d+\)?"
_MASK_WORD = re.compile(rf"[-_ .](mask|label|gt|seg|groundtruth|ground_truth)s?({_NUMBER})?$", re.IGNORECASE)
_SECOND = re.compile(r"([-_ .]\d+| ?\(\d+\))$")


def _image_stems(mask: Path) -> Iterator[str]:
    """The stems that a mask's image may have, the likeliest first.

    >>> list(_image_stems(Path("x_2_mask.png")))
    ['x_2_mask', 'x_2', 'x']
    """
    yield mask.stem
    yield (plain := _MASK_WORD.sub("", mask.stem))
    yield _SECOND.sub("", plain)


def _looks_like_mask(path: Path) -> bool:
    """Whether nearly all of it has one of a few values, most of all black. Soft edges make up the rest."""
    try:
        colour, alpha = read_with_alpha(path)
    except UnreadableImage:  # Training or scoring reports it later.
        return False
    on_a_layer = alpha is not None and not alpha.all()
    step = max(1, max(colour.shape) // 256)
    values = (alpha[..., None] if alpha is not None and on_a_layer else colour)[::step, ::step].max(axis=-1)
    if path.suffix.lower() in _LOSSY:
        values = np.where(values < 16, 0, np.where(values > 239, 255, values))
    counts = np.bincount(values.ravel())
    has_background = counts[0] > 0.05 * values.size or np.count_nonzero(counts) <= 2
    return bool(has_background and np.sort(counts)[-3:].sum() > 0.9 * values.size)


def masks_beside(folder: Path) -> Masks:
    """The images directly in a folder, each with the masks that lie beside it.

    The masks of `x.jpg` are named like `x_mask.png`, `x_label.bmp` or `x.png`. A photo may have such a
    name too, so their pixels decide.
    """
    files, by_stem = images_in(folder), defaultdict(list)
    for path in files:
        by_stem[path.stem].append(path)
    named = {path for path in files if _MASK_WORD.search(path.stem) and _looks_like_mask(path)}
    for same_stem in (paths for paths in by_stem.values() if len(paths) > 1):
        found = [path for path in same_stem if _looks_like_mask(path)]
        if len(found) == len(same_stem):  # The photo is mostly black too. A mask is seldom a JPEG.
            found = [path for path in found if path.suffix.lower() not in _LOSSY]
        if len(found) < len(same_stem):
            named.update(found)
    images = [path for path in files if path not in named]
    masks = [path for path in files if path in named]
    return _paired(images, folder, masks, folder)


def _paired(images: list[Path], image_root: Path, masks: Iterable[Path], mask_root: Path) -> Masks:
    """Gives each image the masks that have its relative path, or are in a folder named like the image."""
    by_location = defaultdict(list)
    for image in images:
        by_location[image.parent.relative_to(image_root), image.stem].append(image)
    result: Masks = {image: [] for image in images}
    unused = []
    for mask in masks:
        folder = mask.parent.relative_to(mask_root)
        locations = [(folder.parent, folder.name), *((folder, stem) for stem in _image_stems(mask))]
        owners = next((by_location[location] for location in locations if location in by_location), [])
        for image in owners:
            result[image].append(mask)
        if not owners:
            unused.append(mask)
    if unused:
        more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        log.warning("Leaving out the mask %s%s: no image has that name", unused[0], more)
    return result


def masks_apart(images: list[Path], folder: Path, root: Path) -> Masks:
    """The masks of images under `folder`, which lie in `root/<folder's name>/`, or else in `root/`."""
    if (own := root / folder.name).is_dir():
        return _paired(images, folder, images_under(own), own)
    # Several folders of images may share this root, so the masks of the others are passed over here.
    stems = {image.stem for image in images}
    masks = [
        mask
        for mask in images_under(root)
        if (stems.intersection(_image_stems(mask)) if mask.parent == root else mask.parent.name in stems)
    ]
    return _paired(images, folder, masks, root)
