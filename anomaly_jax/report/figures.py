"""The pictures of one verdict: input, truth, score map and segmentation."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

from anomaly_jax.data.images import ImageSource, read_image, resize_map, thumbnail
from anomaly_jax.prediction import Prediction, segment

Figure = dict[str, Any]
"""Text and embedded pictures, which can be stored as JSON."""

_SIDE = 224
_RAMP = np.array([(20, 30, 110), (30, 130, 200), (250, 225, 60), (225, 30, 30)])


def heat_colours(values: np.ndarray, pixel_threshold: float) -> np.ndarray:
    """Blue for good pixels, yellow at the threshold and red beyond it.

    The scale comes from the calibration and not from the picture, so a good image looks cold.
    """
    stops = pixel_threshold * np.array([0.55, 0.85, 1.0, 1.4])
    return np.stack([np.interp(values, stops, channel) for channel in _RAMP.T], axis=-1).astype(np.uint8)


def _embed(image: Image.Image) -> str:
    jpeg = io.BytesIO()
    image.convert("RGB").save(jpeg, "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode()


def _outlined(picture: Image.Image, mask: np.ndarray) -> Image.Image:
    inside = Image.fromarray(resize_map(mask, picture.height, picture.width) > 0).convert("L")
    result = picture.copy()
    result.paste((255, 0, 0), mask=inside.filter(ImageFilter.MaxFilter(5)))
    result.paste(Image.blend(picture, Image.new("RGB", picture.size, (255, 0, 0)), 0.2), mask=inside)
    return result


def figure(
    verdict: Prediction, source: ImageSource, white: int | None, truth: np.ndarray | None = None
) -> Figure:
    picture = thumbnail(read_image(source), _SIDE, white)
    size = picture.height, picture.width
    heat = Image.fromarray(heat_colours(resize_map(verdict.coarse_map, *size), verdict.pixel_threshold))
    panels = {"Input": picture}
    if truth is not None:
        panels["Truth"] = Image.fromarray(resize_map(truth, *size) > 0)
    if verdict.reconstruction is not None and verdict.reconstruction.ndim == 3:
        rebuilt = thumbnail(read_image(verdict.reconstruction.clip(0, 1)), _SIDE)
        panels["Reconstruction"] = rebuilt.resize(picture.size)
    panels["Score map"] = Image.blend(picture, heat, 0.6)
    panels["Segmentation"] = _outlined(
        picture, verdict.anomalous & segment(verdict.coarse_map, verdict.pixel_threshold)
    )
    if verdict.nearest_normal:
        panels["Nearest good example"] = thumbnail(read_image(verdict.nearest_normal), _SIDE)
    return {
        "name": verdict.path or "(in memory)",
        "class_name": verdict.class_name,
        "score": verdict.score,
        "threshold": verdict.threshold,
        "anomalous": verdict.anomalous,
        "terms": verdict.terms,
        "panels": {title: _embed(panel) for title, panel in panels.items()},
    }
