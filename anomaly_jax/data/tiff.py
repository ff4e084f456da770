"""Finds the main picture in a TIFF file, among thumbnails and the previews of camera raw files."""

import math

import numpy as np
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import TiffImageFile

_TAG = ExifTags.Base


def _is_marked_as_reduced(image: TiffImageFile) -> bool:
    return bool(image.tag_v2.get(_TAG.NewSubfileType, 0) & 1) or image.tag_v2.get(_TAG.SubfileType) == 2


def _outline(image: TiffImageFile, page: int) -> np.ndarray:
    """The page at 8×8, without its brightness and contrast: a thumbnail often has fewer bits."""
    image.seek(page)
    values = np.asarray(image.convert("F").resize((8, 8), Image.Resampling.BOX), np.float64).ravel()
    values -= values.mean()
    return values / (np.linalg.norm(values) or 1)


def seek_main_page(image: TiffImageFile) -> None:
    """Moves to the largest page.

    Raises:
        ValueError: if another page is more than a small copy of it, and so would go uninspected.
    """
    areas, marked = [], []
    for page in range(image.n_frames):
        image.seek(page)
        areas.append(math.prod(image.size))
        marked.append(_is_marked_as_reduced(image))
    main = areas.index(max(areas))
    image.seek(main)
    if _TAG.DNGVersion in image.tag_v2 or (marked[main] and _TAG.SubIFDs in image.tag_v2):
        raise ValueError(
            "this format is not supported, as only its preview can be read; convert it to PNG or plain TIFF"
        )
    # Many programs do not mark the thumbnails that they write.
    unmarked = [page for page in range(len(areas)) if page != main and not marked[page]]
    all_smaller = all(2 * areas[page] <= areas[main] for page in unmarked)
    if unmarked and all_smaller:
        outline = _outline(image, main)
        unmarked = [page for page in unmarked if outline @ _outline(image, page) < 0.8]
    if unmarked:
        raise ValueError("it holds several frames; save each frame as a separate file")
    image.seek(main)


def is_inverted(image: Image.Image) -> bool:
    """Whether 0 is white (MinIsWhite) in the pixels that Pillow gives. It inverts only up to 8 bits."""
    return (
        isinstance(image, TiffImageFile)
        and image.tag_v2.get(_TAG.PhotometricInterpretation) == 0
        and (image.mode == "F" or image.mode.startswith("I;16"))
    )
