"""The Python interface."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from anomaly_jax.cli.commands import Commands
from anomaly_jax.config import ConfigSource, require
from anomaly_jax.data.dataset import Dataset
from anomaly_jax.data.layout.listing import images_under
from anomaly_jax.data.public.one_class_benchmarks import OneClassBenchmark
from anomaly_jax.data.sources import Data, named_data, read_benchmark, read_dataset
from anomaly_jax.data.suffixes import VIDEO_SUFFIXES
from anomaly_jax.data.video.footage import Footage, read_footage
from anomaly_jax.data.video.frames import count_video_files
from anomaly_jax.errors import UserError
from anomaly_jax.evaluation.images import Evaluation
from anomaly_jax.models.base_model import BaseModel
from anomaly_jax.models.events import events
from anomaly_jax.models.prediction import Prediction
from anomaly_jax.models.saved_model import read_manifest
from anomaly_jax.training.run import Method, complete, run
from anomaly_jax.training.tensorboard import recording
from cman_jax import settings
from cman_jax.benchmark import run_benchmark, tasks_of
from cman_jax.core import CmanModel
from cman_jax.images.model import ImageModel
from cman_jax.images.training import train
from cman_jax.vectors import VectorModel, fit_vectors
from cman_jax.video.model import VideoModel
from cman_jax.video.run import run_video

__all__ = [
    "COMMANDS",
    "METHOD",
    "ImageModel",
    "Prediction",
    "UserError",
    "VectorModel",
    "VideoModel",
    "events",
    "fit",
    "load",
]

METHOD = Method(ImageModel, settings.check, settings.input_files, train)

_VIDEO = "clips", "motion"
_MODELS: dict[str, type[CmanModel]] = {"vectors": VectorModel, **dict.fromkeys(_VIDEO, VideoModel)}


def _holds_video(folder: Path) -> bool:
    """A preview beside each video is usual. More pictures than that could be what the user means."""
    videos = count_video_files(folder)
    if videos and len(images_under(folder)) > videos:
        raise UserError(f"{folder}: holds both images and videos; choose --config cman_images or cman_video")
    return videos > 0


def _default_config(data: Any) -> str:
    """Video files and lists of clips are known by sight. Frames look like any other images."""
    first = data[0] if isinstance(data, list | tuple) and data else data
    if isinstance(first, str | os.PathLike):
        path = Path(first).expanduser()
        is_video = _holds_video(path) if path.is_dir() else path.suffix.lower() in VIDEO_SUFFIXES
    else:
        is_video = getattr(first, "ndim", 0) > (4 if first is data else 3)
    return "cman_video" if is_video else "cman_images"


def _read_videos(config: ConfigDict, data: Any) -> Footage:
    return read_footage(named_data(config.dataset) if data is None else data)


def _read_images(config: ConfigDict, data: Data | None) -> OneClassBenchmark | Dataset:
    require(config.input != "vectors", "input is 'vectors', which only Python can give, as an array")
    data = named_data(config.dataset) if data is None else data
    return read_benchmark(data) or read_dataset(data)


def _command(
    config: ConfigSource, changes: Mapping[str, Any], data: str | None, workdir: Path, overwrite: bool
) -> Evaluation:
    config = METHOD.configure(config, changes)
    if config.input in _VIDEO:
        return run_video(config, _read_videos(config, data), workdir, overwrite).evaluation
    images = _read_images(config, data)
    if isinstance(images, OneClassBenchmark) or config.per_class or config.normal_classes:
        return run_benchmark(METHOD, tasks_of(config, images), config, workdir, overwrite)
    return run(METHOD, images, config, workdir, overwrite).evaluation


def _fit(config: ConfigDict, data: Any, folder: Path | None, overwrite: bool) -> BaseModel:
    if config.input in _VIDEO:
        return complete(run_video(config, _read_videos(config, data), folder, overwrite), folder)
    listed_rows = isinstance(data, list) and data and np.ndim(data[0]) == 1
    if listed_rows or len(getattr(data, "shape", ())) == 2 or config.input == "vectors":
        return fit_vectors(config, data, folder, overwrite)
    images = _read_images(config, data)
    if isinstance(images, OneClassBenchmark) or config.per_class or config.normal_classes:
        tasks = tasks_of(config, images)
        require(
            len(tasks) == 1,
            f"normal_classes must name one of {', '.join(tasks)} (the command line can train them all)",
        )
        images = next(iter(tasks.values()))()
    return complete(run(METHOD, images, config, folder, overwrite), folder)


def fit(
    data: Any = None,
    *,
    config: ConfigSource | None = None,
    workdir: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    tensorboard: bool = False,
    **changes: object,
) -> Any:
    """Learns what is normal, and calibrates the threshold.

    Args:
        data: a folder; good images as paths, PIL images or arrays; normal videos as paths or arrays of
            frames; or feature vectors as one array of the shape (n, features). Without it, the config's
            data set.
        config: the name of a shipped config, a config file, or a ConfigDict. By default, `cman_video` for
            video files and lists of clips, and `cman_images` for all else.
        workdir: where to checkpoint and resume, and to write the model, its metrics and its report.
        overwrite: whether to replace another run's model in `workdir`.
        tensorboard: whether to write the curves of the losses to `workdir/tensorboard`.
        **changes: settings of the config, such as `false_alarm_rate=0.01`, or `normal_classes="3"` to
            choose the class of a benchmark.

    Returns:
        An `ImageModel`, a `VideoModel` or a `VectorModel`.
    """
    recipe = METHOD.configure(config or _default_config(data), changes)
    with recording(tensorboard):
        return _fit(recipe, data, None if workdir is None else Path(workdir), overwrite)


def load(folder: str | os.PathLike[str]) -> Any:
    """Opens a saved model of any kind. This needs no network, and runs no code from the folder."""
    return _MODELS.get(read_manifest(Path(folder))["config"].get("input"), ImageModel).load(folder)


COMMANDS = Commands(_default_config, _command, load)
