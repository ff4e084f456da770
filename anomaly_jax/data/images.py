"""The one place where a file, a PIL image or an array becomes pixels."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import TiffImageFile

from anomaly_jax.data import tiff
from anomaly_jax.data.deep_colour import read_deep_colour
from anomaly_jax.data.suffixes import UNSUPPORTED_IMAGE_SUFFIXES, VIDEO_SUFFIXES
from anomaly_jax.data.transparency import on_black, painted_area
from anomaly_jax.errors import UnreadableImage
from anomaly_jax.system.out_of_memory import is_out_of_memory

MAX_PIXELS = 160_000_000
"""The largest industrial sensors have 151 million."""
WHITE_16 = 65535
_DARK_NOISE = 256

_REASONS: dict[type, str] = {
    Image.UnidentifiedImageError: "damaged, or not in a format that Pillow opens",
    Image.DecompressionBombError: f"it is larger than the limit of {MAX_PIXELS:,} pixels",
}


@dataclass(frozen=True)
class Encoded:
    """An image file that has no path, such as an upload or a record of a data set."""

    name: str
    open: Callable[[], IO[bytes]]


@dataclass(frozen=True, eq=False)
class Frame:
    """A frame of a video or a camera, which is inspected as an image."""

    source: str
    number: int
    pixels: np.ndarray

    @property
    def name(self) -> str:
        return f"{self.source}, frame {self.number}"


ImageSource = str | os.PathLike[str] | Image.Image | np.ndarray | Encoded | Frame


@cache
def image_formats() -> list[str]:
    """Pillow recognises a few more, but cannot decode them, or would start Ghostscript to do so."""
    Image.init()
    return [kind for kind in Image.ID if kind not in ("BUFR", "GRIB", "HDF5", "MPEG", "WMF", "EPS", "IPTC")]


def name_of(source: object) -> str | None:
    """The path or the name of a source that is a file."""
    if isinstance(source, Encoded | Frame):
        return source.name
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None


def is_picture(value: object) -> bool:
    """Whether it is one image in memory. An array of three axes is one if it ends in channels."""
    shape: tuple[int, ...] = getattr(value, "shape", ())
    numeric = np.dtype(getattr(value, "dtype", object)).kind in "buif"
    return isinstance(value, Image.Image) or (
        numeric and (len(shape) == 2 or (len(shape) == 3 and shape[-1] <= 4))
    )


def _check_size(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"{image.width}×{image.height} is larger than the limit of {MAX_PIXELS:,} pixels")


def _from_pil(image: Image.Image) -> np.ndarray:
    _check_size(image)
    if isinstance(image, TiffImageFile):
        tiff.seek_main_page(image)
        _check_size(image)
    # A phone's JPEG holds previews as further frames (MPO). Elsewhere they would go uninspected.
    elif getattr(image, "n_frames", 1) > 1 and image.format != "MPO":
        raise ValueError("it holds several frames; save each frame as a separate file")
    if (pixels := read_deep_colour(image)) is not None:
        return pixels
    upright = ImageOps.exif_transpose(image)
    if image.mode in ("L", "RGB") and not image.has_transparency_data:
        return np.asarray(upright)
    if image.mode != "F" and not image.mode.startswith("I"):
        return np.asarray(upright.convert("RGBA"))
    pixels = np.asarray(upright)
    if image.mode == "I":  # how Pillow opens a 16-bit PGM and a signed TIFF
        pixels = _unsigned(pixels)
    if tiff.is_inverted(image):
        return (1 if image.mode == "F" else WHITE_16) - pixels
    if image.has_transparency_data:
        return np.dstack([pixels, pixels != image.info["transparency"]])
    return pixels


def _unsigned(pixels: np.ndarray) -> np.ndarray:
    """Converts to uint16 without an offset. Shifting only some images would change their brightness."""
    # Subtracting a dark frame leaves a little noise below zero.
    if pixels.min() < -_DARK_NOISE:
        raise ValueError(
            f"it has negative values, down to {pixels.min()}, but black is 0; add one fixed offset to "
            "all images of this camera, and save them as unsigned 16-bit"
        )
    return pixels.clip(min=0).astype(np.uint16) if pixels.max() <= WHITE_16 else pixels


def _from_array(array: np.ndarray) -> np.ndarray:
    pixels = array[..., None] if array.ndim == 2 else array
    if pixels.ndim != 3 or pixels.shape[-1] > 4 or not pixels.size:
        raise ValueError(
            f"expected the shape (height, width) or (height, width, channels), not {array.shape}"
        )
    if pixels.shape[0] * pixels.shape[1] > MAX_PIXELS:
        raise ValueError(f"{array.shape} is larger than the limit of {MAX_PIXELS:,} pixels")
    kind = pixels.dtype.kind
    if kind == "i" and pixels.itemsize == 2:
        return _unsigned(pixels)
    if kind == "u" and pixels.itemsize <= 2:
        return pixels.astype(f"u{pixels.itemsize}", copy=False)
    if kind in "fb":
        if not (pixels.min() >= 0 and pixels.max() <= 1):
            raise ValueError("floating-point pixels must be between 0 and 1")
        return np.rint(pixels.astype(np.float32) * 255).astype(np.uint8)
    raise ValueError(f"pixels must be uint8, uint16 or floats from 0 to 1, not {array.dtype}")


def _from_file(source: str | Encoded, suffix: str) -> np.ndarray:
    # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles one that is turned.
    file = source.open() if isinstance(source, Encoded) else Path(source).open("rb")  # noqa: SIM115
    with file:
        # Many camera raw files are TIFF files inside, and Pillow would open their preview.
        if suffix in UNSUPPORTED_IMAGE_SUFFIXES and suffix not in Image.registered_extensions():
            raise ValueError(f"the {suffix} format is not supported; convert it to PNG or TIFF")
        with Image.open(file, formats=image_formats()) as image:
            return _from_pil(image)


def _reason(error: Exception, suffix: str) -> object:
    if is_out_of_memory(error):
        return "there is not enough memory to decode it"
    if isinstance(error, Image.UnidentifiedImageError) and suffix in VIDEO_SUFFIXES:
        return (
            "it is a video, not an image; save its frames as images, or use a model that was trained on video"
        )
    return _REASONS.get(type(error)) or getattr(error, "strerror", None) or " ".join(str(error).split())


def _unreadable(source: object, reason: object) -> UnreadableImage:
    return UnreadableImage(f"{name_of(source) or 'an image in memory'}: cannot be read ({reason})")


def read_with_alpha(source: ImageSource | ArrayLike) -> tuple[np.ndarray, np.ndarray | None]:
    """Decodes an image, and leaves its transparency to the caller.

    Args:
        source: a file, a PIL image or an array.

    Returns:
        The upright colour as (height, width, 1 or 3) in uint8 or uint16, and alpha if there is any.
    """
    name = name_of(source)
    suffix = Path(name or "").suffix.lower()
    try:
        if isinstance(source, Frame):
            pixels = _from_array(source.pixels)
        elif name is not None:
            pixels = _from_array(_from_file(source if isinstance(source, Encoded) else name, suffix))
        else:
            pixels = _from_array(_from_pil(source) if isinstance(source, Image.Image) else np.asarray(source))
    except Exception as error:  # Pillow's decoders raise many unrelated types on a damaged file
        raise _unreadable(source, _reason(error, suffix)) from error
    return (pixels[..., :-1], pixels[..., -1]) if pixels.shape[-1] in (2, 4) else (pixels, None)


def read_image(source: ImageSource | ArrayLike) -> np.ndarray:
    """Decodes an image. What is transparent becomes black, whatever is hidden there.

    Args:
        source: a file, a PIL image or an array.

    Returns:
        Upright pixels as (height, width, 1 or 3), in uint8 or uint16.
    """
    colour, alpha = read_with_alpha(source)
    if alpha is None:
        return colour
    if not alpha.any():
        raise _unreadable(
            source,
            "it is wholly transparent, as its last channel (alpha) is 0 everywhere; "
            "if that channel is only padding, remove it",
        )
    try:
        return on_black(colour, alpha)
    except MemoryError as error:
        raise _unreadable(source, _reason(error, "")) from error


def read_mask(source: ImageSource) -> np.ndarray:
    """Where a mask of defects is marked.

    Args:
        source: a drawing on black or on a transparent layer.

    Returns:
        Booleans as (height, width). On black, any value above 0 counts, except the noise that JPEG adds.
    """
    colour, alpha = read_with_alpha(source)
    if (painted := painted_area(colour, alpha)) is not None:
        return painted
    lossy = (name_of(source) or "").lower().endswith((".jpg", ".jpeg"))
    return colour.max(axis=-1) > (127 if lossy else 0)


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
