"""Writes a video with a heat map over each frame."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import numpy as np

from anomaly_jax.models.events import FramePrediction
from anomaly_jax.report.figures import overlaid
from anomaly_jax.system.extras import import_extra
from anomaly_jax.system.files import replacing


@contextmanager
def overlay(
    path: Path, rate: Fraction, white: int | None
) -> Iterator[Callable[[np.ndarray, FramePrediction], None]]:
    """Gives a function that adds a frame to an H.264 file, which appears when it is complete."""
    av = import_extra("av", "video")
    with replacing(path) as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("h264", rate.limit_denominator(1001), options={"preset": "veryfast"})

        def add(frame: np.ndarray, verdict: FramePrediction) -> None:
            picture = overlaid(frame, verdict, white)
            if verdict.frame == 0:
                # H.264 needs even sides.
                codec = stream.codec_context
                codec.width, codec.height = (side + side % 2 for side in picture.size)
            container.mux(stream.encode(av.VideoFrame.from_image(picture)))

        yield add
        container.mux(stream.encode())
