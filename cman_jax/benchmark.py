"""Trains and tests one model for each normal class of a benchmark, and gathers their results."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np
from ml_collections import ConfigDict

from anomaly_jax.config import load_config, require
from anomaly_jax.data.dataset import Dataset, by_class
from anomaly_jax.data.public.one_class_benchmarks import OneClassBenchmark
from anomaly_jax.evaluation.images import Evaluation
from anomaly_jax.evaluation.metrics import aurocs
from anomaly_jax.evaluation.staging import check_names_are_free, staged
from anomaly_jax.models.saved_model import check_vacant
from anomaly_jax.system.ownership import METRICS
from anomaly_jax.training.run import Method, run
from anomaly_jax.training.workdir import MODEL
from cman_jax import baselines
from cman_jax.images.model import ImageModel
from cman_jax.images.training import read_samples

log = logging.getLogger(__name__)

Tasks = dict[str, Callable[[], Dataset]]


def tasks_of(config: ConfigDict, data: OneClassBenchmark | Dataset) -> Tasks:
    """The data set of each class that the config asks for."""
    tasks: Tasks
    if isinstance(data, OneClassBenchmark):
        tasks = {name: partial(data.one_class, name, config.protocol, config.seed) for name in data.train}
    else:
        tests = by_class(data.test)
        tasks = {
            name: partial(Dataset, train, tests.get(name, [])) for name, train in by_class(data.train).items()
        }
    names = (
        [name.strip() for name in config.normal_classes.split(",")] if config.normal_classes else list(tasks)
    )
    for name in names:
        require(name in tasks, f"normal_classes names '{name}', but the classes are {', '.join(tasks)}")
    return {name: tasks[name] for name in names}


def _baselines(model: ImageModel, dataset: Dataset) -> dict[str, float]:
    good, queries = (
        np.stack(list(read_samples(model.inputs, model.input_spec, [sample.image for sample in samples])))
        for samples in (dataset.train, dataset.test)
    )
    scores = {
        method.__name__: method(good, queries) for method in (baselines.nearest_neighbour, baselines.gaussian)
    }
    return aurocs(scores, np.array([sample.anomalous for sample in dataset.test]))


def run_benchmark(
    method: Method, tasks: Tasks, config: ConfigDict, workdir: Path, overwrite: bool
) -> Evaluation:
    """Each class is a run in a folder of its own, so it resumes. The table of all goes in `workdir`."""
    check_vacant(workdir / MODEL, overwrite)
    check_names_are_free(workdir, "train", [METRICS])
    total, calibrations, note = Evaluation(), {}, ""
    # Which other classes are run does not change a class's model.
    config = load_config(config, {"normal_classes": ""})
    for number, (name, task) in enumerate(tasks.items(), start=1):
        dataset = task()
        log.info("\nClass %d of %d. %s", number, len(tasks), *dataset.describe())
        model, result = run(method, dataset, config, workdir / name, overwrite, cache=workdir)
        if config.input == "features" and "image_auroc" in result.mean and not result.errors:
            result.classes[name] |= _baselines(cast(ImageModel, replace(model, cache=workdir)), dataset)
        total.merge(result)
        calibrations[name], note = model.classes[name].calibration, dataset.note
    note = f"{note} One model for each class, after the last of {config.num_epochs} epochs.".strip()
    log.info("\n%s", note)
    total.log()
    with staged(workdir, "train", tables=[METRICS]) as staging:
        total.write(staging.folder, calibrations, note, linked=True)
    total.errors += staging.errors
    return total
