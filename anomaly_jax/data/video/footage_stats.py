"""A first pass over the training videos, which finds a bad file before any work is done."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from anomaly_jax.data.images import white_level
from anomaly_jax.data.video.footage import Video
from anomaly_jax.data.video.frames import read_stamped
from anomaly_jax.data.video.labels import check_length
from anomaly_jax.data.video.timed import TimedFrame, read_timed
from anomaly_jax.system.progress import progress

log = logging.getLogger(__name__)

_LONGEST_STEP_SECONDS = 5
"""A longer time between two frames is a break in the recording, and says nothing about its rate."""


class Segment(NamedTuple):
    """Consecutive frames of one video."""

    video: Video
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


class FootageStats(NamedTuple):
    segments: list[Segment]
    """The normal parts of the distinct videos, in order."""
    sizes: list[tuple[int, int]]
    white: int | None
    digest: str
    digests: list[bytes]
    """The SHA-256 of each video's frames."""
    frame_rate: float | None
    """Of most of the frames. None if no video has timestamps."""


def runs(flags: np.ndarray) -> list[tuple[int, int]]:
    """The start and the exclusive end of each run of true values.

    >>> runs(np.array([1, 1, 0, 1], bool))
    [(0, 2), (3, 4)]
    """
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def footage_stats(videos: Sequence[Video]) -> FootageStats:
    """Decodes every frame. Copies of a video are dropped, because they would make the threshold too low."""
    segments, sizes, peak, digests = [], [], -1, dict[bytes, object]()
    rates = Counter[float]()
    for video in progress(videos, "checking", unit="video"):
        digest, count, seconds, steps, previous = hashlib.sha256(), 0, 0.0, 0, None
        for stamp, frame in read_stamped(video.source):
            if stamp is not None and previous is not None and 0 < stamp - previous <= _LONGEST_STEP_SECONDS:
                seconds, steps = seconds + stamp - previous, steps + 1
            previous = stamp
            digest.update(np.ascontiguousarray(frame).data)
            peak = max(peak, int(frame.max())) if frame.dtype == np.uint16 else peak
            count += 1
        check_length(video.name, count, video.labels)
        if digest.digest() in digests:
            log.warning("Leaving out %s: it is a copy of another video", video.name)
            continue
        normal = digests[digest.digest()] = [(0, count)] if video.labels is None else runs(~video.labels)
        segments += [Segment(video, start, stop) for start, stop in normal]
        sizes.append(frame.shape[:2])
        if steps:
            rates[round(steps / seconds, 2)] += steps
    whole = hashlib.sha256(repr(digests).encode()).hexdigest()
    white, rate = white_level(peak) if peak >= 0 else None, max(rates, key=rates.__getitem__, default=None)
    return FootageStats(segments, sizes, white, whole, list(digests), rate)


def read_segments(
    segments: Sequence[Segment], usual_rate: float | None = None, rate: float | None = None
) -> Iterator[Iterator[TimedFrame]]:
    """Yields each segment's frames. Read them all before the next segment: a video is decoded only once.

    The rates are those of `read_timed`.
    """
    video, position, frames = None, 0, iter(list[TimedFrame]())
    for segment in segments:
        if segment.video is not video:
            video, position = segment.video, 0
            frames = read_timed(video.source, usual_rate=usual_rate, rate=rate)
        yield islice(frames, segment.start - position, segment.stop - position)
        position = segment.stop
