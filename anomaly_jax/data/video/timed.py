"""Gives each frame of any source its time."""

import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from anomaly_jax.data.images import name_of
from anomaly_jax.data.video.frames import Stamped, VideoSource, read_stamped
from anomaly_jax.data.video.live import is_live, live_name, read_live
from anomaly_jax.errors import UserError

USUAL_RATE = 25.0
"""Frames a second, where nothing says otherwise."""


class TimedFrame(NamedTuple):
    seconds: float
    """Since the first frame."""
    pixels: np.ndarray


def is_live_source(source: object) -> bool:
    """Whether it is a stream's URL or a camera's number. A folder may also have a number as its name."""
    return isinstance(source, int | str) and is_live(str(source)) and not Path(str(source)).exists()


def source_name(source: VideoSource) -> str | None:
    """A name that can be shown. It holds no password."""
    return live_name(str(source)) if is_live_source(source) else name_of(source)


def check_frame_rate(rate: float | None) -> None:
    if rate is not None and not 0 < rate < math.inf:
        raise UserError(f"a frame rate is a positive number of frames a second, such as 25, not {rate}")


def in_seconds(frames: Iterable[Stamped], rate: float) -> Iterator[TimedFrame]:
    """Times that start at 0 and always rise, also where two recordings were joined.

    Args:
        rate: for frames that have no timestamps.

    >>> [frame.seconds for frame in in_seconds([(7.0, None), (7.5, None), (0.0, None), (2.0, None)], 25)]
    [0.0, 0.5, 1.0, 3.0]
    """
    seconds, step, previous = 0.0, 1 / rate, None
    for number, (stamp, pixels) in enumerate(frames):
        if stamp is not None and previous is not None and stamp > previous:
            step = stamp - previous
        seconds, previous = seconds + step if number else 0.0, stamp
        yield TimedFrame(round(seconds, 6), pixels)


def read_timed(
    source: VideoSource, *, usual_rate: float | None, rate: float | None = None
) -> Iterator[TimedFrame]:
    """The frames of a file, a folder, a stream, a camera or an iterable.

    Args:
        usual_rate: for a source without timestamps.
        rate: replaces the source's timestamps.
    """
    check_frame_rate(rate)
    if is_live_source(source):
        frames: Iterable[Stamped] = read_live(str(source))
    else:
        frames = read_stamped(Path(source).expanduser() if isinstance(source, str | os.PathLike) else source)
    if rate:
        frames = ((None, pixels) for _, pixels in frames)
    return in_seconds(frames, rate or usual_rate or USUAL_RATE)
