"""Writes a video with its heat map laid over."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from anomaly_jax.data.images import resize_map, thumbnail
from anomaly_jax.extras import import_extra
from anomaly_jax.files import replacing
from anomaly_jax.report.figures import heat_colours
from anomaly_jax.video.events import FramePrediction

_MAX_SIDE = 1280


def _picture(frame: np.ndarray, verdict: FramePrediction, white: int | None) -> Image.Image:
    """Normal places stay as they are, and an anomalous frame has a red border."""
    picture = thumbnail(frame, min(_MAX_SIDE, max(verdict.size)), white)
    heat = Image.fromarray(heat_colours(verdict.coarse_map, verdict.pixel_threshold))
    opacity = resize_map(
        160 * (2 * verdict.coarse_map / verdict.pixel_threshold - 1).clip(0, 1), *picture.size[::-1]
    )
    picture.paste(
        heat.resize(picture.size, Image.Resampling.BILINEAR), mask=Image.fromarray(opacity.astype(np.uint8))
    )
    if verdict.anomalous:
        ImageDraw.Draw(picture).rectangle(
            (0, 0, picture.width - 1, picture.height - 1), outline="red", width=4
        )
    return picture


@contextmanager
def overlay(
    path: Path, rate: Fraction, white: int | None
) -> Iterator[Callable[[np.ndarray, FramePrediction], None]]:
    """Gives a function that adds a frame to an H.264 file, which appears once it is whole."""
    av = import_extra("av", "video")
    with replacing(path) as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("h264", rate.limit_denominator(1001), options={"preset": "veryfast"})

        def add(frame: np.ndarray, verdict: FramePrediction) -> None:
            picture = _picture(frame, verdict, white)
            if verdict.frame == 0:
                # H.264 needs even sides.
                stream.width, stream.height = (side + side % 2 for side in picture.size)
            container.mux(stream.encode(av.VideoFrame.from_image(picture)))

        yield add
        container.mux(stream.encode())
