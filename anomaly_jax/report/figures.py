"""The pictures of one verdict: input, truth, score map and segmentation."""

import base64
import io
from collections.abc import Mapping
from typing import TypedDict

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageFilter

from anomaly_jax.data.images import ImageSource, read_image, resize_map, thumbnail
from anomaly_jax.models.prediction import Prediction, segment

_SIDE, _OVERLAY_SIDE = 208, 1280
_BACKGROUND_TINT = 70, 110, 170
_RAMP = np.array([(20, 30, 110), (30, 130, 200), (250, 225, 60), (225, 30, 30)])


class Figure(TypedDict):
    """One verdict in the report. It can be stored as JSON."""

    name: str
    class_name: str
    score: float
    threshold: float
    anomalous: bool
    defect_type: str
    terms: Mapping[str, float]
    warning: str
    panels: dict[str, str]
    """Each picture as a data URL, by its title."""


def heat_colours(values: np.ndarray, pixel_threshold: float) -> np.ndarray:
    """Blue for good pixels, yellow at the threshold and red beyond it.

    The scale comes from the calibration and not from the picture, so a good image looks cold.
    """
    stops = pixel_threshold * np.array([0.55, 0.85, 1.0, 1.4])
    return np.stack([np.interp(values, stops, channel) for channel in _RAMP.T], axis=-1).astype(np.uint8)


def jpeg(image: Image.Image, quality: int = 80) -> bytes:
    (image if image.mode == "RGB" else image.convert("RGB")).save(
        file := io.BytesIO(), "JPEG", quality=quality
    )
    return file.getvalue()


def embed(image: Image.Image) -> str:
    """Encodes an image as a data URL."""
    return "data:image/jpeg;base64," + base64.b64encode(jpeg(image)).decode()


def _heat(verdict: Prediction) -> Image.Image:
    """The coarse map in colour. It is transparent where the image is normal."""
    values = verdict.coarse_map
    opacity = (150 * (5 * values / verdict.pixel_threshold - 4).clip(0, 1)).astype(np.uint8)
    if not opacity.any():
        return Image.new("RGBA", (1, 1))
    return Image.fromarray(np.dstack([heat_colours(values, verdict.pixel_threshold), opacity]))


def heat_layer(verdict: Prediction) -> bytes:
    """A small PNG that a page stretches over the image."""
    _heat(verdict).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def overlaid(pixels: np.ndarray, verdict: Prediction, white: int | None) -> Image.Image:
    """Draws a heat map over an image. Normal areas are unchanged, and an anomalous image gets a red border.

    Args:
        pixels: the result of `read_image`.
        verdict: the model's prediction for that image.
        white: the 16-bit value that is white, or None for 8-bit images.

    Returns:
        An RGB picture, whose longer side has at most 1280 pixels.
    """
    picture = thumbnail(pixels, min(_OVERLAY_SIDE, max(verdict.size)), white)
    heat = _heat(verdict)
    if shown := heat.getbbox():
        # Only the part that shows is enlarged.
        left, top, right, bottom = shown
        gain = np.tile(np.divide(picture.size, heat.size), 2)
        box = np.rint(gain * (left - 1, top - 1, right + 1, bottom + 1)).clip(0, picture.size * 2).astype(int)
        source = (box / gain).clip(0, heat.size * 2)
        if (size := box[2:] - box[:2]).all():
            heat = heat.resize(size.tolist(), Image.Resampling.BILINEAR, tuple(source))
            picture.paste(heat, tuple(box[:2].tolist()), heat)
    if verdict.anomalous:
        border = max(1, min(picture.size) // 100)
        ImageDraw.Draw(picture).rectangle((0, 0, picture.width - 1, picture.height - 1), None, "red", border)
    return picture


def _outlined(picture: Image.Image, mask: np.ndarray) -> Image.Image:
    """With a thin line around the mask, which leaves what is inside it visible."""
    inside = Image.fromarray(resize_map(mask, picture.height, picture.width) > 0).convert("L")
    inner, outer = (inside.filter(ImageFilter.MaxFilter(side)) for side in (3, 5))
    result = picture.copy()
    result.paste((255, 0, 0), mask=ImageChops.subtract(outer, inner))
    return result


def _close_up(pixels: np.ndarray, verdict: Prediction, white: int | None) -> Image.Image:
    """The image's own pixels around the peak of the map."""
    peak = np.unravel_index(verdict.coarse_map.argmax(), verdict.coarse_map.shape)
    centre = (np.array(peak) + 0.5) / verdict.coarse_map.shape * verdict.size
    top, left = np.minimum(centre - _SIDE / 2, np.subtract(verdict.size, _SIDE)).clip(min=0).astype(int)
    return thumbnail(pixels[top : top + _SIDE, left : left + _SIDE], _SIDE, white)


def figure(
    verdict: Prediction,
    source: ImageSource,
    white: int | None,
    truth: np.ndarray | None = None,
    *,
    is_taught: bool = False,
) -> Figure:
    """With `is_taught`, `truth` is what was taken for the defect."""
    pixels = read_image(source)
    picture = thumbnail(pixels, _SIDE, white)
    size = picture.height, picture.width
    heat = Image.fromarray(heat_colours(resize_map(verdict.coarse_map, *size), verdict.pixel_threshold))
    panels = {"Input": picture}
    if truth is not None and is_taught:
        panels["Taken for the defect"] = _outlined(picture, truth)
    elif truth is not None:
        panels["Truth"] = Image.fromarray(resize_map(truth, *size) > 0)
    if verdict.reconstruction is not None and verdict.reconstruction.ndim == 3:
        rebuilt = thumbnail(read_image(verdict.reconstruction.clip(0, 1)), _SIDE)
        panels["Reconstruction"] = rebuilt.resize(picture.size)
    if verdict.part is not None:
        shown = 0.25 + 0.75 * resize_map(verdict.part, *size)[..., None]
        dimmed = shown * np.asarray(picture) + (1 - shown) * np.array(_BACKGROUND_TINT)
        panels["Part; the background is blue"] = Image.fromarray(dimmed.astype(np.uint8))
    panels["Score map"] = Image.blend(picture, heat, 0.6)
    if verdict.anomalous:
        panels["Outline"] = _outlined(picture, segment(verdict.coarse_map, verdict.pixel_threshold))
    if max(verdict.size) > 2 * _SIDE:
        panels["Highest score, in original pixels"] = _close_up(pixels, verdict, white)
    if verdict.nearest_normal:
        panels["Nearest good example"] = thumbnail(read_image(verdict.nearest_normal), _SIDE)
    return {
        "name": verdict.path or "(in memory)",
        "class_name": verdict.class_name,
        "score": verdict.score,
        "threshold": verdict.threshold,
        "anomalous": verdict.anomalous,
        "defect_type": verdict.defect_type if verdict.type_names else "",
        "terms": verdict.terms,
        "warning": verdict.warning,
        "panels": {title: embed(panel) for title, panel in panels.items()},
    }
