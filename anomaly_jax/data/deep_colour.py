"""Reads colour of more than 8 bits with OpenCV, because Pillow keeps only the top 8."""

import io
import re

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

_TAG = ExifTags.Base
_JPEG_2000_START = b"\xff\x4f\xff\x51"
_JPEG_2000_DEPTH = 42
"""How many bytes after the start of the code stream the first channel's depth is stored."""


def _file_bytes(image: ImageFile.ImageFile) -> bytes:
    assert image.fp is not None
    image.fp.seek(0)
    return image.fp.read()


def _full_scale(image: ImageFile.ImageFile) -> int:
    """The largest value that the file's header allows, if Pillow cuts it to 8 bits. Otherwise 255."""
    if image.mode not in ("L", "RGB", "RGBA", "CMYK"):
        return 255
    if image.format == "TIFF":
        return 2 ** max(image.tag_v2.get(_TAG.BitsPerSample, [8])) - 1  # type: ignore[attr-defined]
    if not image.tile:  # it is decoded already, and Pillow has forgotten the depth
        return 255
    decoder, _, _, arguments = image.tile[0]
    if decoder in ("ppm", "ppm_plain") and isinstance(arguments, tuple):
        return int(arguments[-1])
    if decoder == "jpeg2k":
        data = _file_bytes(image)
        return 2 ** (data[data.index(_JPEG_2000_START) + _JPEG_2000_DEPTH] % 128 + 1) - 1
    if decoder == "sgi_rle" and isinstance(arguments, tuple):
        return 256 ** int(arguments[-1]) - 1
    return 65535 if decoder == "SGI16" or re.search(";16[BL]", str(arguments)) else 255


def _opencv_can_read(image: ImageFile.ImageFile) -> bool:
    """OpenCV scrambles a 16-bit TIFF file that stores one channel after the other."""
    planar = getattr(image, "tag_v2", {}).get(_TAG.PlanarConfiguration) == 2
    known = image.format in ("PNG", "TIFF", "PPM", "JPEG2000") and image.mode in ("RGB", "RGBA")
    return known and not planar and image.fp is not None


def _upright(plane: np.ndarray, orientation: int) -> np.ndarray:
    image = Image.fromarray(plane)
    image.getexif()[_TAG.Orientation] = orientation
    return np.asarray(ImageOps.exif_transpose(image))


def _decode(data: bytes, page: int, full_scale: int) -> np.ndarray:
    import cv2  # slow to import, and few files need it

    with Image.open(io.BytesIO(data)) as image:
        image.seek(page)
        # Pillow says what is wrong with a damaged file, and OpenCV does not. Its PPM decoder is very slow.
        if image.format != "PPM":
            image.load()
        # OpenCV turns a TIFF file upright by itself.
        orientation = 1 if image.format != "PNG" else image.getexif().get(_TAG.Orientation, 1)
        premultiplied = getattr(image, "tag_v2", {}).get(_TAG.ExtraSamples) == (1,)
        has_alpha = image.has_transparency_data and not premultiplied
    decoded, pages = cv2.imdecodemulti(
        np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED, range=(page, page + 1)
    )
    if not decoded:
        raise ValueError("it is damaged or cut off")
    channels = (2, 1, 0, 3) if has_alpha else (2, 1, 0)
    pixels = np.dstack([_upright(pages[0][..., channel], orientation) for channel in channels])
    if full_scale == 65535:
        return pixels
    return np.rint(pixels.clip(0, full_scale) * np.float32(65535 / full_scale)).astype(np.uint16)


def read_deep_colour(image: Image.Image) -> np.ndarray | None:
    """Upright RGB or RGBA pixels in uint16, or None for an image that is left to Pillow.

    A file that declares its depth, such as a PPM file with values up to 4095, is scaled to 16 bits.

    Raises:
        ValueError: if only the top 8 bits can be read, and they hold little of the picture.
    """
    if not isinstance(image, ImageFile.ImageFile) or (full_scale := _full_scale(image)) <= 255:
        return None
    if _opencv_can_read(image):
        return _decode(_file_bytes(image), image.tell(), full_scale)
    if np.atleast_3d(np.asarray(image))[..., :3].max() <= 64:
        raise ValueError(
            "in this format only the top 8 of 16 bits of colour can be read, and they are almost black; "
            "convert it to a 16-bit PNG file"
        )
    return None
