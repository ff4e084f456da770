"""The one place where a video file, a folder of frames or a stream of them becomes pixels."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from anomaly_jax.data.images import ImageSource, name_of, read_image
from anomaly_jax.data.layout.listing import (
    files_in,
    files_under,
    folders_in,
    image_suffixes,
    images_in,
    log_skipped,
)
from anomaly_jax.data.suffixes import VIDEO_SUFFIXES
from anomaly_jax.errors import UnreadableImage, UserError
from anomaly_jax.system.extras import import_extra

if TYPE_CHECKING:
    from av import Packet, VideoFrame, VideoStream
    from av.container import InputContainer

VideoSource = str | os.PathLike[str] | Iterable[ImageSource]
Stamped = tuple[float | None, np.ndarray]
"""A frame's timestamp in seconds, if it has one, and its pixels."""

MAX_FRAME_PIXELS, MAX_FRAMES = 40_000_000, 50_000_000
"""Of a video file. 8K has 35 million pixels, and a week at 60 frames a second has 36 million frames."""
_TRANSPORT_PACKET_BYTES = 188, 192, 204
_LONGEST_LOSS_SECONDS = 0.5
_PACKETS_TO_JOIN = 2
"""FFmpeg flags a break in a transport stream up to this many packets before the first one after it."""


def video_files_in(folder: Path) -> list[Path]:
    return [path for path in files_in(folder) if path.suffix.lower() in VIDEO_SUFFIXES]


def count_video_files(folder: Path) -> int:
    """Counts the video files in a folder and all its subfolders."""
    return len(video_files_in(folder)) + sum(map(count_video_files, folders_in(folder)))


def videos_under(folder: Path) -> list[Path]:
    """Video files and folders of frames, at any depth. Pictures beside video files are not frames."""
    own = video_files_in(folder)
    if not own and images_in(folder):
        own = [folder]
    inner = (child for child in folders_in(folder) if not child.name.endswith("_gt"))
    return own + [video for child in inner for video in videos_under(child)]


def _log_other_files(folder: Path, videos: list[Path]) -> None:
    """Names the files under `folder` that are neither videos, nor frames, nor labels."""
    read = {file for video in videos for file in (images_in(video) if video.is_dir() else [video])}

    def is_label(path: Path) -> bool:
        return path.suffix == ".npy" or any(x.endswith("_gt") for x in path.relative_to(folder).parts[:-1])

    log_skipped(
        (path for path in files_under(folder) if path not in read and not is_label(path)),
        "files that are not videos by their suffix, and pictures that lie beside videos",
    )


def expand_videos(paths: Iterable[str | os.PathLike[str]]) -> Iterator[Path]:
    """Replaces each folder by the videos under it, and names the other files there."""
    for path in map(Path, paths):
        if not path.is_dir():
            yield path
            continue
        videos = videos_under(path)
        _log_other_files(path, videos)
        if not videos:
            raise UserError(f"{path}: holds no video files or frames")
        yield from videos


def _whole_packets(container: InputContainer) -> Iterator[Packet]:
    """Yields the packets, but raises if the file is damaged, so that no frame is silently skipped."""
    end = 0.0
    for packet in container.demux():
        if packet.is_corrupt:
            raise ValueError("it is cut off or damaged")
        if packet.pts is not None:
            end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        yield packet
    # FFmpeg only logs that a Matroska file ends early.
    if "matroska" in container.format.name and (container.duration or 0) / 1e6 > end + 1:
        raise ValueError("it is cut off")


def _is_join(packets: list[Packet]) -> bool:
    """Whether a new segment begins after the first of these packets, with no frame lost."""
    for before, after in pairwise(packets):
        if before.dts is None or after.dts is None or not before.duration:
            continue
        # A segment goes on from the last one without a gap, or else has a time of its own.
        if 1.5 * before.duration < after.dts - before.dts < _LONGEST_LOSS_SECONDS / after.time_base:
            return False
    return any(packet.is_keyframe for packet in packets[1:])


def _transport_stream_frames(container: InputContainer, stream: VideoStream) -> Iterator[VideoFrame]:
    """Segments may be joined end to end. FFmpeg flags a join like a loss, but a key frame follows it."""
    # With several threads, the H.264 decoder does not check that a frame is whole.
    stream.codec_context.thread_count = 1
    around_break: list[Packet] = []
    for packet in container.demux(stream):
        if around_break or packet.is_corrupt:
            around_break.append(packet)
        # The last packet is empty.
        if len(around_break) > _PACKETS_TO_JOIN or (around_break and not packet.size):
            if not _is_join(around_break):
                raise ValueError("it is cut off or damaged")
            around_break = []
        for frame in packet.decode():
            if frame.is_corrupt:
                raise ValueError("it is cut off or damaged")
            yield frame
    assert container.size is not None  # it is a file
    if all(container.size % size for size in _TRANSPORT_PACKET_BYTES):
        raise ValueError("it is cut off")


def _frames(container: InputContainer, stream: VideoStream) -> Iterator[VideoFrame]:
    if container.format.name == "mpegts":
        yield from _transport_stream_frames(container, stream)
        return
    for packet in _whole_packets(container):
        if packet.stream is stream:
            yield from packet.decode()


@contextmanager
def _opened(path: Path) -> Iterator[tuple[InputContainer, VideoStream]]:
    """The container, and its main video stream, which is not its cover picture."""
    av = import_extra("av", "video")
    options = {"protocol_whitelist": "file", "max_pixels": str(MAX_FRAME_PIXELS)}
    # Before version 19, PyAV refuses a file whose title is not UTF-8.
    lenient = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    # Given an open file, FFmpeg cannot take its name for a URL or a pattern.
    with path.open("rb") as file, av.open(file, options=options, **lenient) as container:
        if (stream := container.streams.best("video")) is None:
            raise ValueError("it holds no video")
        if not 0 < stream.codec_context.width * stream.codec_context.height <= MAX_FRAME_PIXELS:
            raise ValueError(
                f"it is damaged, or its frames are larger than the limit of {MAX_FRAME_PIXELS:,} pixels"
            )
        if stream.frames > MAX_FRAMES:
            raise ValueError(f"it is longer than the limit of {MAX_FRAMES:,} frames")
        yield container, stream


def pixels_of(frame: VideoFrame) -> np.ndarray:
    """Grey of more than 8 bits keeps its values, as it does in a picture."""
    deep = frame.format.name.startswith("gray1")
    pixels = frame.to_ndarray().astype(np.uint16)[..., None] if deep else frame.to_ndarray(format="rgb24")
    return np.rot90(pixels, round(frame.rotation / 90))


def has_timestamps(stream: VideoStream) -> bool:
    """Whether its format has any. FFmpeg makes them up for the others."""
    container_format, flags = stream.container.format, import_extra("av", "video").format.Flags
    is_pictures = container_format.name == "mpjpeg" or container_format.name.endswith("_pipe")
    return not (is_pictures or container_format.flags & flags.no_timestamps.value)


def _stamp(frame: VideoFrame, number: int, stream: VideoStream) -> float | None:
    """Raw streams have at most a rate. An AVI file's stamps follow the order of decoding, not of showing."""
    if not has_timestamps(stream):
        says_its_rate = stream.codec_context.name != "mjpeg" and stream.codec_context.framerate
        return float(number / stream.codec_context.framerate) if says_its_rate else None
    if frame.pts is None or (stream.container.format.name == "avi" and stream.codec_context.has_b_frames):
        return float(number / stream.average_rate) if stream.average_rate else None
    return frame.time


def _decode(path: Path) -> Iterator[Stamped]:
    # FFmpeg would read it as a video of one frame, in which nothing ever moves.
    if path.suffix.lower() in image_suffixes() - {".gif"}:
        raise UnreadableImage(f"{path}: is a picture, not a video; pass the folder of its frames")
    av, count = import_extra("av", "video"), 0
    try:
        with _opened(path) as (container, stream):
            for frame in _frames(container, stream):
                yield _stamp(frame, count, stream), pixels_of(frame)
                count += 1
    except (av.FFmpegError, OSError, ValueError) as error:
        position = f" past frame {count}" if count else ""
        reason = getattr(error, "strerror", None) or error
        raise UnreadableImage(f"{path}: cannot be read{position} ({reason})") from error


def _stamped(item: object) -> Stamped:
    """A program may give each frame its time, as `(seconds, frame)`."""
    if isinstance(item, tuple) and len(item) == 2:
        return float(item[0]), read_image(item[1])
    return None, read_image(cast(ImageSource, item))


def read_stamped(source: VideoSource) -> Iterator[Stamped]:
    """Upright frames, as `read_image` gives them, one at a time. There is at least one."""
    name, count = name_of(source), 0
    if name is None:
        frames: Iterator[Stamped] = map(_stamped, source)  # type: ignore[arg-type]
    else:
        frames = map(_stamped, images_in(Path(name))) if Path(name).is_dir() else _decode(Path(name))
    for frame in frames:
        yield frame
        count += 1
    if not count:
        raise UnreadableImage(f"{name or 'a video in memory'}: has no frames")


def read_frames(source: VideoSource) -> Iterator[np.ndarray]:
    """Only the pixels of `read_stamped`."""
    return (pixels for _, pixels in read_stamped(source))
