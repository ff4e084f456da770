"""A whole run on any kind of data: train or resume, save, evaluate and report."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from ml_collections import ConfigDict

from anomaly_jax.config import load_config
from anomaly_jax.data.layout.listing import images_in
from anomaly_jax.errors import UnreadableImage, UserError
from anomaly_jax.evaluation.results import Evaluation
from anomaly_jax.evaluation.staging import staged
from anomaly_jax.models import saved_model
from anomaly_jax.models.base_model import BaseModel
from anomaly_jax.models.examples import EXAMPLES, Examples
from anomaly_jax.parallel import hosts
from anomaly_jax.report.page import About
from anomaly_jax.system.ownership import METRICS
from anomaly_jax.training.workdir import MODEL, claim

log = logging.getLogger(__name__)

Model = TypeVar("Model", bound=BaseModel)


@dataclass(frozen=True)
class Task(Generic[Model]):
    """What a run does, for one kind of data."""

    model_type: type[Model]
    config: ConfigDict
    data_digest: str
    train: Callable[[str, Path | None], Model]
    """Takes the run's fingerprint and the workdir. Of several hosts, only the first has a workdir."""
    test: Callable[[Model, Path, Path], Evaluation] | None = None
    """Takes the model, the workdir, and the folder in which the results are written."""


class Outcome(NamedTuple, Generic[Model]):
    model: Model
    evaluation: Evaluation

    def complete_model(self) -> Model:
        """The model, unless a test file could not be read or a result could not be written."""
        if errors := self.evaluation.errors:
            raise UnreadableImage(
                f"the model is saved, but its results are not complete: {'; '.join(errors)}"
            )
        return self.model


def _without_paths(config: ConfigDict) -> ConfigDict:
    """A model may be shared, and what those paths led to is in it."""
    return load_config(config, {key: "" for key in ("weights", "ignore_mask") if key in config}).lock()


def _fingerprint(settings: ConfigDict, task: Task, files: Sequence[Path]) -> str:
    """Identifies a run by its settings, its data, and the content of the other files that it reads."""
    digest = hashlib.sha256(f"{settings.to_json(sort_keys=True)}{task.data_digest}".encode())
    for path in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    if (masks := task.config.get("ignore_mask")) and Path(masks).is_dir():
        # A mask's name says which class it is for.
        digest.update(ascii([path.stem for path in images_in(Path(masks))]).encode())
    return digest.hexdigest()


def _settings(task: Task, workdir: Path | None) -> ConfigDict:
    """The config as the workdir's model has saved it, if that is the same once it has been migrated."""
    settings = _without_paths(task.config)
    with suppress(UserError):
        if workdir:
            saved = ConfigDict(saved_model.read_manifest(workdir / MODEL)["config"])
            migrated = task.model_type.schema.complete(saved)
            if migrated.to_json(sort_keys=True) == settings.to_json(sort_keys=True):
                return saved
    return settings


def run(task: Task[Model], workdir: Path | None, *, overwrite: bool = False) -> Outcome[Model]:
    """Trains a model, or loads it if this run has finished before.

    Args:
        workdir: where to resume, and to write the model, its metrics and its report.
        overwrite: whether to replace another run's work there.
    """
    files = list(task.model_type.schema.input_files(task.config))
    identity = _fingerprint(_settings(task, None if overwrite else workdir), task, files)
    own = workdir if hosts.is_first() else None
    with ExitStack() as stack:
        finished = hosts.broadcast_from_first(
            lambda: bool(own and stack.enter_context(claim(own, identity, overwrite)))
        )
        if workdir and finished:
            model = task.model_type.load(workdir / MODEL)
        else:
            model = task.train(identity, own)
            examples = Examples(workdir.resolve() / EXAMPLES) if workdir else None
            model = replace(model, config=_without_paths(model.config), examples=examples, cache=None)
            if own and examples:
                model.save(own / MODEL, overwrite=True)
                examples.keep_only(product.examples_key for product in model.classes.values())
        log.info("%s", "\n".join(model.describe()))
        if not (workdir and task.test):
            return Outcome(model, Evaluation())
        with staged(workdir, "train", tables=[METRICS]) as staging:
            result = task.test(model, workdir, staging.folder)
            result.write(staging.folder, model.calibrations, About.of(replace(model, folder=workdir / MODEL)))
        result.errors += staging.errors
    return Outcome(model, result)
