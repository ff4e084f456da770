"""The task of a run on images."""

import json
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import numpy as np
from ml_collections import ConfigDict

from anomaly_jax.data.dataset import Dataset, Sample
from anomaly_jax.data.dataset_stats import DatasetStats, dataset_stats, short_digests
from anomaly_jax.data.picture_quality import UsualQuality
from anomaly_jax.evaluation.images import evaluate
from anomaly_jax.evaluation.results import Evaluation
from anomaly_jax.models.base_model import ProductClass
from anomaly_jax.models.detector import Detector
from anomaly_jax.parallel import hosts
from anomaly_jax.report.gallery import LEFT_OUT, Gallery
from anomaly_jax.report.rows import PictureWriter
from anomaly_jax.system.files import write_json
from anomaly_jax.training.run import Task
from anomaly_jax.training.workdir import LEAST_NORMAL

log = logging.getLogger(__name__)

Model = TypeVar("Model", bound=Detector)


@dataclass(frozen=True)
class TrainingJob:
    """What a method is given to train on."""

    config: ConfigDict
    images: DatasetStats
    run: str
    workdir: Path | None
    gallery: Gallery
    """Takes the training images' own verdicts, which show up defects among them."""
    cache: Path | None = None
    curated: bool = False
    """Whether a benchmark's protocol decides the images, so that none may be left out."""
    outliers: list[Sample] = field(default_factory=list)
    """Takes the images that the method leaves out."""


def _with_qualities(
    model: Detector, images: DatasetStats, left_out: set[Sample]
) -> Iterator[tuple[str, ProductClass]]:
    """The classes of these images, each with the range of light and sharpness that it has now seen."""
    for name, found in (images.pooled(*model.classes) if len(model.classes) == 1 else images).classes.items():
        name = name if name in model.classes else next(iter(model.classes))
        product = model.classes[name]
        usual = UsualQuality.of([images.qualities[x] for x in found.samples if x not in left_out])
        if product.quality:
            yield name, replace(product, quality=product.quality.joined(usual))
        elif len(found.samples) >= len(product.calibration.scores):
            # Fewer are the false alarms that extend an older model, and no fair sample.
            yield name, replace(product, quality=usual)


def record_learnt(model: Model, images: DatasetStats, outliers: list[Sample], gallery: Gallery) -> Model:
    """Names and shows the outliers and the blank frames, and notes all the others in the model."""
    left_out = [sample for found in images.classes.values() for sample in found.blank] + outliers
    verdicts = model.stream([sample.image for sample in left_out]) if left_out else ()
    for sample, name, verdict in zip(left_out, images.names(left_out), verdicts, strict=True):
        log.warning("Leaving out %s: it is clearly unlike the other good images", name)
        gallery.add(LEFT_OUT, replace(verdict, path=name), sample.image)
    learnt = short_digests(images.learnt_digests(left_out))
    classes = dict(_with_qualities(model, images, set(left_out)))
    return replace(model.with_classes(classes), trained_on=np.union1d(model.trained_on, learnt))


def image_task(
    model_type: type[Model],
    train: Callable[[TrainingJob], Model],
    config: ConfigDict,
    dataset: Dataset,
    *,
    cache: Path | None,
) -> Task[Model]:
    """Checks the training images, and returns the task of training on them.

    Args:
        train: the method's own training.
        cache: a folder for what is slow to compute. Several runs may share it.
    """
    images = dataset_stats(dataset.train, curated=dataset.curated)
    cache = cache if hosts.is_first() else None

    def train_model(run: str, folder: Path | None) -> Model:
        job = TrainingJob(config, images, run, folder, Gallery(images.white), cache, dataset.curated)
        model = record_learnt(train(job), images, job.outliers, job.gallery)
        if folder:
            write_json(folder / LEAST_NORMAL, job.gallery.figures())
        return replace(model, image_size=images.usual_size)

    def test(model: Model, workdir: Path, out: Path) -> Evaluation:
        pictures = PictureWriter(out, "train", model.input_spec.white)
        result = evaluate(replace(model, cache=cache), dataset.test, pictures)
        result.notes.insert(0, dataset.note)
        if (workdir / LEAST_NORMAL).exists():
            result.more_figures = json.loads((workdir / LEAST_NORMAL).read_bytes())
        return result

    return Task(model_type, config, images.digest, train_model, test)
