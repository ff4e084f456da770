"""The Python interface."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from ml_collections import ConfigDict

from anomaly_jax.cli.commands import Commands
from anomaly_jax.config import ConfigSource
from anomaly_jax.data.dataset import Dataset
from anomaly_jax.data.sources import Data, named_data, read_dataset
from anomaly_jax.errors import UserError
from anomaly_jax.evaluation.results import Evaluation
from anomaly_jax.models.prediction import Prediction
from anomaly_jax.training.images import TrainingJob, image_task
from anomaly_jax.training.run import Outcome, run
from anomaly_jax.training.tensorboard import recording
from rdcfa_jax.model import Model
from rdcfa_jax.settings import SCHEMA

__all__ = ["COMMANDS", "Model", "Prediction", "UserError", "fit", "load", "run_training"]


def _train(job: TrainingJob) -> Model:
    from rdcfa_jax.training import train  # Orbax and optax are slow to import, and prediction needs neither

    return train(job)


def run_training(
    config: ConfigDict, dataset: Dataset, workdir: Path | None, overwrite: bool
) -> Outcome[Model]:
    """A whole run, from a config that `SCHEMA` has checked."""
    return run(image_task(Model, _train, config, dataset, cache=workdir), workdir, overwrite=overwrite)


def fit(
    data: Data | None = None,
    labels: Iterable[object] | None = None,
    *,
    config: ConfigSource = "inspection",
    workdir: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    tensorboard: bool = False,
    **changes: object,
) -> Model:
    """Learns what good parts look like, and calibrates the thresholds.

    Args:
        data: a folder, or good images as paths, PIL images or arrays. Without it, the config's data set.
        labels: the class of each image in a list; without them, the images are of one class.
        config: the name of a shipped config, a config file, or a ConfigDict.
        workdir: where to checkpoint and resume, and to write the model, its metrics and its report.
        overwrite: whether to replace another run's model in `workdir`.
        tensorboard: whether to write the curves of the losses to `workdir/tensorboard`.
        **changes: settings of the config, such as `false_alarm_rate=0.01` or `view={"size": 384}`.

    Returns:
        The trained model.
    """
    config = SCHEMA.configure(config, changes)
    dataset = read_dataset(named_data(config.dataset) if data is None else data, labels)
    folder = None if workdir is None else Path(workdir)
    with recording(tensorboard):
        return run_training(config, dataset, folder, overwrite).complete_model()


def load(folder: str | os.PathLike[str]) -> Model:
    """Opens a saved model. This needs no network, and runs no code from the folder.

    Args:
        folder: what `save` or training wrote, such as `RUN/model`.

    Returns:
        The model.
    """
    return Model.load(folder)


def _command(
    source: ConfigSource, changes: Mapping[str, object], data: str | None, workdir: Path, overwrite: bool
) -> Evaluation:
    config = SCHEMA.configure(source, changes)
    dataset = read_dataset(data or named_data(config.dataset))
    return run_training(config, dataset, workdir, overwrite).evaluation


COMMANDS = Commands(lambda _data: "inspection", _command, load)
