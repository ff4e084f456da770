"""Trains and tests one model for each normal class of a benchmark, and gathers their results."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from anomaly_jax.config import load_config, require
from anomaly_jax.data.dataset import Dataset, Sample, by_class
from anomaly_jax.data.public.one_class_benchmarks import OneClassBenchmark
from anomaly_jax.evaluation.metrics import aurocs
from anomaly_jax.evaluation.results import Evaluation
from anomaly_jax.evaluation.staging import check_names_are_free, staged
from anomaly_jax.models.saved_model import check_vacant
from anomaly_jax.report.page import About
from anomaly_jax.system.ownership import METRICS
from anomaly_jax.training.images import image_task
from anomaly_jax.training.run import run
from anomaly_jax.training.workdir import MODEL
from cman_jax import baselines
from cman_jax.images.model import ImageModel
from cman_jax.images.training import read_samples, train

log = logging.getLogger(__name__)

Datasets = dict[str, Callable[[], Dataset]]


def datasets_of(config: ConfigDict, data: OneClassBenchmark | Dataset) -> Datasets:
    """The data set of each class that the config asks for."""
    datasets: Datasets
    if isinstance(data, OneClassBenchmark):
        datasets = {name: partial(data.one_class, name, config.protocol, config.seed) for name in data.train}
    else:
        tests = by_class(data.test)
        datasets = {
            name: partial(Dataset, good, tests.get(name, [])) for name, good in by_class(data.train).items()
        }
    names = (
        [name.strip() for name in config.normal_classes.split(",")]
        if config.normal_classes
        else list(datasets)
    )
    for name in names:
        require(name in datasets, f"normal_classes names '{name}', but the classes are {', '.join(datasets)}")
    return {name: datasets[name] for name in names}


def _baselines(model: ImageModel, dataset: Dataset) -> dict[str, float]:
    def vectors(samples: list[Sample]) -> np.ndarray:
        images = [sample.image for sample in samples]
        return np.stack(list(read_samples(model.inputs, model.input_spec, images)))

    good, queries = vectors(dataset.train), vectors(dataset.test)
    scores = {
        method.__name__: method(good, queries) for method in (baselines.nearest_neighbour, baselines.gaussian)
    }
    return aurocs(scores, np.array([sample.anomalous for sample in dataset.test]))


def run_benchmark(datasets: Datasets, config: ConfigDict, workdir: Path, overwrite: bool) -> Evaluation:
    """Trains each class in its own folder, where it can resume, and writes the whole table in `workdir`."""
    check_vacant(workdir / MODEL, overwrite)
    check_names_are_free(workdir, "train", [METRICS])
    total, calibrations, note = Evaluation(), {}, ""
    # Which other classes are run does not change a class's model.
    config = load_config(config, {"normal_classes": ""})
    for number, (name, read) in enumerate(datasets.items(), start=1):
        dataset = read()
        log.info("\nClass %d of %d. %s", number, len(datasets), *dataset.describe())
        task = image_task(ImageModel, train, config, dataset, cache=workdir)
        model, result = run(task, workdir / name, overwrite=overwrite)
        if config.input == "features" and "image_auroc" in result.mean and not result.errors:
            result.classes[name] |= _baselines(replace(model, cache=workdir), dataset)
        total.merge(result)
        calibrations[name], note = model.classes[name].calibration, dataset.note
    note = f"{note} One model for each class, after the last of {config.num_epochs} epochs.".strip()
    log.info("\n%s", note)
    total.notes = [note]
    total.log()
    with staged(workdir, "train", tables=[METRICS]) as staging:
        total.write(staging.folder, calibrations, About(), linked=True)
    total.errors += staging.errors
    return total
