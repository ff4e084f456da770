"""A first pass over the training videos, which finds a bad file before any work is done."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from anomaly_jax.data.images import white_level
from anomaly_jax.data.video.footage import Video
from anomaly_jax.data.video.frames import read_frames
from anomaly_jax.data.video.labels import check_length
from anomaly_jax.system.progress import progress

log = logging.getLogger(__name__)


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
    for video in progress(videos, "checking", unit="video"):
        digest, count = hashlib.sha256(), 0
        for frame in read_frames(video.source):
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
    whole = hashlib.sha256(repr(digests).encode()).hexdigest()
    return FootageStats(segments, sizes, white_level(peak) if peak >= 0 else None, whole, list(digests))


def read_segments(segments: Sequence[Segment]) -> Iterator[Iterator[np.ndarray]]:
    """Yields each segment's frames. Read them all before the next segment: a video is decoded only once."""
    video, position, frames = None, 0, iter(list[np.ndarray]())
    for segment in segments:
        if segment.video is not video:
            video, position, frames = segment.video, 0, read_frames(segment.video.source)
        yield islice(frames, segment.start - position, segment.stop - position)
        position = segment.stop
