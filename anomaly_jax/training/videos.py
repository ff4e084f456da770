"""The task of a run on video."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from ml_collections import ConfigDict

from anomaly_jax.data.dataset_stats import short_digests
from anomaly_jax.data.video.footage import Footage
from anomaly_jax.data.video.footage_stats import FootageStats, footage_stats
from anomaly_jax.evaluation.videos import evaluate
from anomaly_jax.models.video_detector import VideoDetector
from anomaly_jax.training.run import Task

Model = TypeVar("Model", bound=VideoDetector)


class VideoJob(NamedTuple):
    """What a method is given to train on."""

    config: ConfigDict
    footage: FootageStats
    camera: str
    run: str
    workdir: Path | None


def video_task(
    model_type: type[Model], train: Callable[[VideoJob], Model], config: ConfigDict, footage: Footage
) -> Task[Model]:
    """Checks the training videos, and returns the task of training on them with the method's `train`."""
    found = footage_stats(footage.train)

    def train_model(run: str, folder: Path | None) -> Model:
        model = train(VideoJob(config, found, footage.name, run, folder))
        return replace(model, trained_on=short_digests(found.digests))

    return Task(
        model_type, config, found.digest, train_model, lambda model, *_: evaluate(model, footage.test)
    )
