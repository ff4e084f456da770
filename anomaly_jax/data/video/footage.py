"""Splits videos into a training set and a test set: UCSD, ShanghaiTech and users' own layouts."""

import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain, islice
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from anomaly_jax.data.images import is_picture, name_of
from anomaly_jax.data.layout.folders import folder_role
from anomaly_jax.data.video.frames import VideoSource, expand_videos
from anomaly_jax.data.video.labels import read_labels
from anomaly_jax.data.video.live import live_name
from anomaly_jax.data.video.timed import is_live_source
from anomaly_jax.errors import UserError

log = logging.getLogger(__name__)

Videos = VideoSource | Iterable[VideoSource]


@dataclass(frozen=True, eq=False)
class Video:
    source: VideoSource
    labels: np.ndarray | None = None
    """Whether each frame is anomalous."""
    normal: bool = False
    """Whether its folder says that all its frames are normal."""

    @property
    def name(self) -> str:
        return name_of(self.source) or "a video in memory"


@dataclass
class Footage:
    """Of a training video that has labels, only the normal frames are learnt."""

    train: list[Video] = field(default_factory=list)
    test: list[Video] = field(default_factory=list)
    name: str = "camera"


def _is_frame(item: Any) -> bool:
    """Pixels, or `(seconds, pixels)`."""
    is_pair = isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], Real)
    return is_picture(item[1] if is_pair else item)


def as_videos(videos: Any) -> list[VideoSource]:
    """Lists the videos in a path, a sequence of frames, or a list of those. Folders are searched."""
    items = iter([videos] if isinstance(videos, int | str | os.PathLike) or is_picture(videos) else videos)
    first = list(islice(items, 1))
    if first and _is_frame(first[0]):
        return [videos if hasattr(videos, "__len__") and not is_picture(videos) else chain(first, items)]
    found: list[VideoSource] = []
    for video in chain(first, items):
        if is_live_source(video):
            found.append(str(video))
        elif isinstance(video, str | os.PathLike):
            found += expand_videos([Path(video).expanduser()])
        else:
            found.append(video)
    return found


def _split_by_folder_names(root: Path, for_testing: bool) -> Footage:
    absolute = root.resolve()
    footage, skipped = Footage(name=absolute.stem or "camera"), []
    if not for_testing and folder_role(absolute, exact=True) in ("defect", "test", "masks"):
        raise UserError(f"{root}: its name says that it does not hold normal training footage")
    for path in expand_videos([root]):
        inner = [folder for folder in (path, *path.parents) if folder.is_relative_to(root) and folder != root]
        roles = {
            folder_role(absolute, exact=True),
            *(folder_role(folder) for folder in inner if folder.is_dir()),
        }
        if "masks" in roles:
            continue
        video = Video(path, read_labels(path), normal="good" in roles and "defect" not in roles)
        if not roles & {"test", "defect"} and (not for_testing or "train" in roles):
            footage.train.append(video)
        elif video.labels is not None or video.normal:
            footage.test.append(video)
        else:
            skipped.append(path)
    if skipped:
        log.warning(
            "Leaving out %d test videos whose frames have no labels, such as %s", len(skipped), skipped[0]
        )
    return footage


def read_footage(data: object, *, for_testing: bool = False) -> Footage:
    """Reads a folder, a file or a list of videos. Raises a UserError if none is of the kind needed."""
    if isinstance(data, Footage):
        return data
    for source in data if isinstance(data, list | tuple) else [data]:
        if is_live_source(source) and not str(source).isdecimal():
            raise UserError(f"{live_name(str(source))}: is a stream, but this needs a recording")
    if isinstance(data, str | os.PathLike):
        root = Path(data).expanduser()
        if not root.exists():
            raise UserError(f"{root}: no such file or folder")
        # UCSD's archive holds two scenes.
        footage = _split_by_folder_names(
            root / "UCSDped2" if (root / "UCSDped2").is_dir() else root, for_testing
        )
        prefix = f"{root}: "
    else:
        # Training reads a video more than once.
        sources = [x if name_of(x) or hasattr(x, "__len__") else list(x) for x in as_videos(data)]  # type: ignore[arg-type]
        sources = [Path(x) if isinstance(x, str) else x for x in sources]
        labels = [read_labels(x) if isinstance(x, Path) else None for x in sources]
        videos, prefix = list(map(Video, sources, labels)), ""
        footage = (
            Footage(test=[v for v in videos if v.labels is not None]) if for_testing else Footage(videos)
        )
    if not (footage.test if for_testing else footage.train):
        wanted = "videos with labels, such as <name>.npy" if for_testing else "normal videos to learn from"
        raise UserError(f"{prefix}found no {wanted}")
    log.info(
        "%s: %d videos to learn from, and %d to test on", footage.name, len(footage.train), len(footage.test)
    )
    return footage
