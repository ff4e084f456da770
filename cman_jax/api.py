"""The Python interface."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import cast

import numpy as np
from ml_collections import ConfigDict

from anomaly_jax.cli.commands import Commands
from anomaly_jax.config import ConfigSource, require
from anomaly_jax.data.dataset import Dataset
from anomaly_jax.data.layout.listing import images_under
from anomaly_jax.data.public.one_class_benchmarks import OneClassBenchmark
from anomaly_jax.data.sources import Data, named_data, read_benchmark, read_dataset
from anomaly_jax.data.suffixes import VIDEO_SUFFIXES
from anomaly_jax.data.video.footage import Footage, Videos, read_footage
from anomaly_jax.data.video.frames import count_video_files
from anomaly_jax.errors import UserError
from anomaly_jax.evaluation.results import Evaluation
from anomaly_jax.models.events import events, live_events
from anomaly_jax.models.prediction import Prediction
from anomaly_jax.models.saved_model import read_manifest
from anomaly_jax.training.images import image_task
from anomaly_jax.training.run import Task, run
from anomaly_jax.training.tensorboard import recording
from anomaly_jax.training.videos import video_task
from cman_jax.benchmark import datasets_of, run_benchmark
from cman_jax.images import training as image_training
from cman_jax.images.model import ImageModel
from cman_jax.settings import SCHEMA, VIDEO
from cman_jax.vectors import VectorModel, vector_task
from cman_jax.video import training as video_training
from cman_jax.video.model import VideoModel

__all__ = [
    "COMMANDS",
    "ImageModel",
    "Prediction",
    "UserError",
    "VectorModel",
    "VideoModel",
    "events",
    "fit",
    "live_events",
    "load",
]

Model = ImageModel | VideoModel | VectorModel
CmanData = Data | Videos | Footage | np.ndarray


def _holds_video(folder: Path) -> bool:
    """Whether a folder holds video. One preview image for each video is allowed; more are ambiguous."""
    videos = count_video_files(folder)
    if videos and len(images_under(folder)) > videos:
        raise UserError(f"{folder}: holds both images and videos; choose --config cman_images or cman_video")
    return videos > 0


def _default_config(data: object) -> str:
    """Recognises video files and lists of clips. A folder of frames looks like any other images."""
    first = data[0] if isinstance(data, list | tuple) and data else data
    if isinstance(first, str | os.PathLike):
        path = Path(first).expanduser()
        is_video = _holds_video(path) if path.is_dir() else path.suffix.lower() in VIDEO_SUFFIXES
    else:
        is_video = getattr(first, "ndim", 0) > (4 if first is data else 3)
    return "cman_video" if is_video else "cman_images"


def _video_task(config: ConfigDict, data: CmanData | None) -> Task[VideoModel]:
    footage = read_footage(named_data(config.dataset) if data is None else data)
    return video_task(VideoModel, video_training.train, config, footage)


def _read_images(config: ConfigDict, data: Data | None) -> OneClassBenchmark | Dataset:
    require(
        config.input != "vectors",
        "input is 'vectors', which works only from Python; pass an array to cman_jax.fit",
    )
    data = named_data(config.dataset) if data is None else data
    return read_benchmark(data) or read_dataset(data)


def _is_benchmark(config: ConfigDict, images: OneClassBenchmark | Dataset) -> bool:
    return bool(isinstance(images, OneClassBenchmark) or config.per_class or config.normal_classes)


def _command(
    source: ConfigSource, changes: Mapping[str, object], data: str | None, workdir: Path, overwrite: bool
) -> Evaluation:
    config = SCHEMA.configure(source, changes)
    if config.input in VIDEO:
        return run(_video_task(config, data), workdir, overwrite=overwrite).evaluation
    images = _read_images(config, data)
    if _is_benchmark(config, images):
        return run_benchmark(datasets_of(config, images), config, workdir, overwrite)
    task = image_task(ImageModel, image_training.train, config, cast(Dataset, images), cache=workdir)
    return run(task, workdir, overwrite=overwrite).evaluation


def _task(config: ConfigDict, data: CmanData | None, workdir: Path | None) -> Task:
    """The task of training one model on whatever Python was given."""
    if config.input in VIDEO:
        return _video_task(config, data)
    listed_rows = isinstance(data, list) and data and np.ndim(data[0]) == 1
    if listed_rows or len(getattr(data, "shape", ())) == 2 or config.input == "vectors":
        return vector_task(config, cast(np.ndarray, data))
    images = _read_images(config, cast(Data, data))
    if _is_benchmark(config, images):
        datasets = datasets_of(config, images)
        require(
            len(datasets) == 1,
            f"normal_classes must name one of {', '.join(datasets)} (the command line can train them all)",
        )
        images = next(iter(datasets.values()))()
    return image_task(ImageModel, image_training.train, config, cast(Dataset, images), cache=workdir)


def fit(
    data: CmanData | None = None,
    *,
    config: ConfigSource | None = None,
    workdir: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    tensorboard: bool = False,
    **changes: object,
) -> Model:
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
    recipe = SCHEMA.configure(config or _default_config(data), changes)
    folder = None if workdir is None else Path(workdir)
    with recording(tensorboard):
        return run(_task(recipe, data, folder), folder, overwrite=overwrite).complete_model()


def load(folder: str | os.PathLike[str]) -> Model:
    """Opens a saved model. This needs no network, and runs no code from the folder.

    Args:
        folder: what `save` or training wrote, such as `RUN/model`.

    Returns:
        An `ImageModel`, a `VideoModel` or a `VectorModel`.
    """
    kind = read_manifest(Path(folder))["config"].get("input")
    if kind in VIDEO:
        return VideoModel.load(folder)
    return VectorModel.load(folder) if kind == "vectors" else ImageModel.load(folder)


COMMANDS = Commands(_default_config, _command, load)
