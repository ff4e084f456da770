"""The one place where a file, a PIL image or an array becomes pixels."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps

from anomaly_jax.errors import UnreadableImage

MAX_PIXELS = 160_000_000
"""The largest industrial sensors have 151 million."""
WHITE_16 = 65535

_REASONS: dict[type, str] = {
    Image.UnidentifiedImageError: "damaged, or not in a format that Pillow opens",
    Image.DecompressionBombError: f"it is past the limit of {MAX_PIXELS:,} pixels",
    MemoryError: "there is not enough memory to decode it",
}


@dataclass(frozen=True)
class Encoded:
    """An image file that has no path, such as an upload or a record of a data set."""

    name: str
    open: Callable[[], IO[bytes]]


ImageSource = str | os.PathLike[str] | Image.Image | np.ndarray | Encoded


@cache
def image_formats() -> list[str]:
    """Pillow recognises a few more, but cannot decode them, or would start Ghostscript to do so."""
    Image.init()
    return [kind for kind in Image.ID if kind not in ("BUFR", "GRIB", "HDF5", "MPEG", "WMF", "EPS", "IPTC")]


def name_of(source: object) -> str | None:
    """The path or the name of a source that is a file."""
    if isinstance(source, Encoded):
        return source.name
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None


def is_picture(value: object) -> bool:
    """Whether it is one image in memory. An array of three axes is one if it ends in channels."""
    shape: tuple[int, ...] = getattr(value, "shape", ())
    numeric = np.dtype(getattr(value, "dtype", object)).kind in "buif"
    return isinstance(value, Image.Image) or (
        numeric and (len(shape) == 2 or (len(shape) == 3 and shape[-1] <= 4))
    )


def _from_pil(image: Image.Image) -> np.ndarray:
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"{image.width}×{image.height} is past the limit of {MAX_PIXELS:,} pixels")
    # A phone's JPEG holds previews as further frames (MPO). Elsewhere they would go uninspected.
    if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":
        raise ValueError("it holds several frames; save each as a file of its own")
    cut_to_8_bits = image.mode in ("RGB", "RGBA") and re.search(";16[BLN]", str(getattr(image, "tile", "")))
    image = ImageOps.exif_transpose(image)
    if cut_to_8_bits and np.asarray(image)[..., :3].max() < 16:
        raise ValueError(
            "only the top 8 of 16 bits of colour are read, and they are nearly empty; scale it up"
        )
    if image.mode in ("L", "RGB", "F") or image.mode.startswith("I;16"):
        return np.asarray(image)
    if image.mode == "I":  # how Pillow opens a 16-bit PGM
        pixels = np.asarray(image)
        return pixels.astype(np.uint16) if pixels.min() >= 0 and pixels.max() <= WHITE_16 else pixels
    return np.asarray(image.convert("RGBA"))


def _from_array(array: np.ndarray) -> np.ndarray:
    pixels = array[..., None] if array.ndim == 2 else array
    if pixels.ndim != 3 or pixels.shape[-1] > 4 or not pixels.size:
        raise ValueError(
            f"expected the shape (height, width) or (height, width, channels), not {array.shape}"
        )
    if pixels.shape[0] * pixels.shape[1] > MAX_PIXELS:
        raise ValueError(f"{array.shape} is past the limit of {MAX_PIXELS:,} pixels")
    pixels = pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., :1]
    kind = pixels.dtype.kind
    if kind == "u" and pixels.itemsize <= 2:
        return pixels.astype(f"u{pixels.itemsize}", copy=False)
    if kind in "fb":
        if not (pixels.min() >= 0 and pixels.max() <= 1):
            raise ValueError("floating-point pixels must lie from 0 to 1")
        return np.rint(pixels.astype(np.float32) * 255).astype(np.uint8)
    raise ValueError(f"pixels must be uint8, uint16 or floats from 0 to 1, not {array.dtype}")


def read_image(source: ImageSource | Any) -> np.ndarray:
    """Upright pixels as (height, width, 1 or 3), in uint8 or uint16. Alpha is dropped."""
    name = name_of(source)
    try:
        if name is not None:
            # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles one that is turned.
            file = source.open() if isinstance(source, Encoded) else Path(name).open("rb")  # noqa: SIM115
            with file, Image.open(file, formats=image_formats()) as image:
                return _from_array(_from_pil(image))
        return _from_array(_from_pil(source) if isinstance(source, Image.Image) else np.asarray(source))
    except Exception as error:  # Pillow's decoders raise many unrelated types on a damaged file
        reason = _REASONS.get(type(error)) or getattr(error, "strerror", None) or error
        raise UnreadableImage(f"{name or 'an image in memory'}: cannot be read ({reason})") from error


def read_mask(source: ImageSource) -> np.ndarray:
    """Where a mask is marked: any value above 0, but for the noise that JPEG adds."""
    lossy = (name_of(source) or "").lower().endswith((".jpg", ".jpeg"))
    return read_image(source).max(axis=-1) > (127 if lossy else 0)


def white_level(peak: int) -> int:
    """The full scale of the camera whose brightest 16-bit value seen is `peak`."""
    return next(2**bits - 1 for bits in (8, 10, 12, 14, 16) if peak < 2**bits)


def resize_map(values: np.ndarray, height: int, width: int) -> np.ndarray:
    """Scales a single-channel image bilinearly, in float32."""
    image = Image.fromarray(np.ascontiguousarray(values, np.float32))
    return np.array(image.resize((width, height), Image.Resampling.BILINEAR))


def _resize_bytes(pixels: np.ndarray, height: int, width: int) -> Image.Image:
    image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    return image.resize((width, height), Image.Resampling.BICUBIC)


def resize_image(pixels: np.ndarray, height: int, width: int, white: int | None = None) -> np.ndarray:
    """Scales the result of `read_image` to float32 RGB in which white is 1.

    Args:
        white: the 16-bit value that is white; brighter ones are kept, above 1. It is None for a model
            of 8-bit images, onto which the full 16-bit range is mapped.
    """
    if pixels.dtype == np.uint16 and white:
        planes = [resize_map(pixels[..., i], height, width) for i in range(pixels.shape[-1])]
        scaled = np.stack(planes, axis=-1) / np.float32(white)
    else:
        if pixels.dtype == np.uint16:
            pixels = np.rint(pixels * np.float32(255 / WHITE_16)).astype(np.uint8)
        scaled = np.asarray(_resize_bytes(pixels, height, width)).reshape(height, width, -1) / np.float32(255)
    return np.broadcast_to(scaled, (height, width, 3))


def thumbnail(pixels: np.ndarray, side: int, white: int | None = None) -> Image.Image:
    """An 8-bit picture for people to look at, whose longer side is `side`."""
    height, width = (max(1, round(x * side / max(pixels.shape[:2]))) for x in pixels.shape[:2])
    if pixels.dtype == np.uint8:
        return _resize_bytes(pixels, height, width).convert("RGB")
    return Image.fromarray(
        np.rint(255 * resize_image(pixels, height, width, white).clip(0, 1)).astype(np.uint8)
    )
