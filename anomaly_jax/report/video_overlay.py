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

_TIME_BASE = Fraction(1, 900_000)


@contextmanager
def overlay(path: Path, white: int | None) -> Iterator[Callable[[np.ndarray, FramePrediction], None]]:
    """Gives a function that adds a frame to an H.264 file, which appears when it is complete."""
    av = import_extra("av", "video")
    with replacing(path) as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("h264", options={"preset": "veryfast"})
        stream.codec_context.time_base = _TIME_BASE

        def add(frame: np.ndarray, verdict: FramePrediction) -> None:
            picture = overlaid(frame, verdict, white)
            if verdict.frame == 0:
                # H.264 needs even sides.
                codec = stream.codec_context
                codec.width, codec.height = (side + side % 2 for side in picture.size)
            encoded = av.VideoFrame.from_image(picture)
            # Each frame keeps its time. Two that came at once must still differ in it.
            encoded.pts, encoded.time_base = round(verdict.seconds / _TIME_BASE) + verdict.frame, _TIME_BASE
            container.mux(stream.encode(encoded))

        yield add
        container.mux(stream.encode())
