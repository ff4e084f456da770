"""A whole run: train or resume, calibrate, save, evaluate and report."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from ml_collections import ConfigDict

from anomaly_jax.config import ConfigSource, load_config
from anomaly_jax.data.dataset import Dataset, Sample
from anomaly_jax.data.dataset_stats import DatasetStats, dataset_stats, short_digests
from anomaly_jax.data.layout.listing import images_in
from anomaly_jax.errors import UnreadableImage, UserError
from anomaly_jax.evaluation.images import Evaluation, evaluate
from anomaly_jax.evaluation.staging import staged
from anomaly_jax.models.base_model import BaseModel
from anomaly_jax.models.detector import Detector
from anomaly_jax.models.examples import EXAMPLES, Examples
from anomaly_jax.parallel import hosts
from anomaly_jax.report.figures import Figure
from anomaly_jax.report.gallery import Gallery
from anomaly_jax.system.files import write_json
from anomaly_jax.system.ownership import METRICS
from anomaly_jax.training.workdir import LEAST_NORMAL, MODEL, claim

log = logging.getLogger(__name__)

Model = TypeVar("Model", bound=BaseModel)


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


@dataclass(frozen=True)
class Method:
    """What a method gives the shared run."""

    detector: type[Detector]
    check: Callable[[ConfigDict], None]
    """Raises a UserError for a config that cannot be trained."""
    inputs: Callable[[ConfigDict], Iterable[Path]]
    """The files, other than images, whose content decides the model."""
    train: Callable[[TrainingJob], Detector]

    def configure(self, source: ConfigSource, changes: Mapping[str, object]) -> ConfigDict:
        config = load_config(source)
        if config.get("method") != self.detector.method:
            raise UserError(f"the config's method is {config.get('method')!r}, not {self.detector.method!r}")
        config = load_config(config, changes)
        self.check(config)
        return config


class Outcome(NamedTuple):
    model: BaseModel
    evaluation: Evaluation


def fingerprint(config: ConfigDict, data: str, files: Iterable[Path] = ()) -> str:
    """Identifies a run by its settings, a digest of its data, and the content of the files that it reads."""
    digest = hashlib.sha256(f"{portable(config).to_json(sort_keys=True)}{data}".encode())
    for path in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    if (masks := config.get("ignore_mask")) and Path(masks).is_dir():
        # A mask's name says which class it is for.
        digest.update(ascii([path.stem for path in images_in(Path(masks))]).encode())
    return digest.hexdigest()


def portable(config: ConfigDict) -> ConfigDict:
    """Without local paths. A model may be shared, and what those paths led to is in it."""
    return load_config(config, {key: "" for key in ("weights", "ignore_mask") if key in config})


@contextmanager
def model_of(
    kind: type[Model], train: Callable[[Path | None], Model], run: str, workdir: Path | None, overwrite: bool
) -> Iterator[Model]:
    """A run's model: trained and saved, or loaded if the run has finished. The workdir is held meanwhile.

    Args:
        train: takes the folder to keep its checkpoints in. Of several hosts, only the first has one.
    """
    with ExitStack() as stack:
        own = workdir if hosts.is_first() else None
        finished = hosts.broadcast_from_first(
            lambda: bool(own and stack.enter_context(claim(own, run, overwrite)))
        )
        if workdir and finished:
            model = kind.load(workdir / MODEL)
        else:
            model = train(own)
            examples = Examples(workdir.resolve() / EXAMPLES) if workdir else None
            model = replace(model, config=portable(model.config), examples=examples, cache=None)
            if own and examples:
                model.save(own / MODEL, overwrite=True)
                examples.keep_only(product.examples_key for product in model.classes.values())
        log.info("%s", "\n".join(model.describe()))
        yield model


def write_results(
    result: Evaluation,
    workdir: Path,
    model: BaseModel,
    note: str = "",
    more: dict[str, list[Figure]] | None = None,
) -> None:
    """Replaces the run's metrics and report."""
    with staged(workdir, "train", tables=[METRICS]) as staging:
        result.write(staging.folder, model.calibrations, note, more)
    result.errors += staging.errors


def run(
    method: Method,
    dataset: Dataset,
    config: ConfigDict,
    workdir: Path | None = None,
    overwrite: bool = False,
    cache: Path | None = None,
) -> Outcome:
    """Trains a model. With a workdir, it resumes, and writes the model, its metrics and its report there.

    Args:
        cache: a folder that several runs share, in place of the workdir, for what is slow to compute.
    """
    images = dataset_stats(dataset.train, curated=dataset.curated)
    cache = (cache or workdir) if hosts.is_first() else None
    identity = fingerprint(config, images.digest, method.inputs(config))

    def train(folder: Path | None) -> Detector:
        job = TrainingJob(config, images, identity, folder, Gallery(images.white), cache, dataset.curated)
        model = method.train(job)
        left_out = [sample for found in images.classes.values() for sample in found.blank] + job.outliers
        model.show_left_out(left_out, images.names(left_out), job.gallery)
        if folder:
            write_json(folder / LEAST_NORMAL, job.gallery.figures())
        trained_on = short_digests(images.learnt_digests(left_out))
        return replace(model, image_size=images.usual_size, trained_on=trained_on)

    with model_of(method.detector, train, identity, workdir, overwrite) as model:
        if workdir is None:
            return Outcome(model, Evaluation())
        result = evaluate(replace(model, cache=cache), dataset.test)
        kept = workdir / LEAST_NORMAL
        suspects = json.loads(kept.read_bytes()) if kept.exists() else {}
        write_results(result, workdir, model, dataset.note, suspects)
    return Outcome(model, result)


def complete(outcome: Outcome, workdir: Path | None) -> BaseModel:
    """The model, unless a test file could not be read."""
    if errors := outcome.evaluation.errors:
        raise UnreadableImage(
            f"the model is saved in {workdir}, but its results are not complete: {'; '.join(errors)}"
        )
    return outcome.model
