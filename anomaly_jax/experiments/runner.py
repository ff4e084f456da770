"""Runs every variant of an experiment with every seed, and writes the table and the plot."""

import hashlib
import json
import logging
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout
from ml_collections import ConfigDict

from anomaly_jax.config import load_config
from anomaly_jax.errors import TrainingFailed
from anomaly_jax.experiments.plan import Experiment, Result, Trial
from anomaly_jax.experiments.plots import plot
from anomaly_jax.experiments.results import FAILED, table
from anomaly_jax.system.files import write_json, write_whole
from anomaly_jax.training.workdir import CHECKPOINTS

log = logging.getLogger(__name__)

_RESULT = "result.json"


def _data_fingerprint(data: str | None) -> list[object]:
    """A value that changes whenever a file of the data changes."""
    root = Path(data or "").expanduser()
    if not (data and root.exists()):
        return [data]
    files = sorted(path for path in (root, *root.rglob("*")) if path.is_file())
    return [(str(path.relative_to(root)), path.stat().st_size, path.stat().st_mtime_ns) for path in files]


def _result(trial: Trial, config: ConfigDict, data: str | None, folder: Path, wait: bool) -> Result:
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".trial.lock", timeout=-1 if wait else 0):
        if not (folder / _RESULT).exists():
            try:
                result = trial(config, data, folder)
            except TrainingFailed as error:
                result = {FAILED: str(error)}
            write_json(folder / _RESULT, {"config": config.to_dict(), **result})
            # Dozens of runs' checkpoints would fill a disk, and a finished run needs none.
            for checkpoints in [*folder.glob(CHECKPOINTS), *folder.glob(f"*/{CHECKPOINTS}")]:
                shutil.rmtree(checkpoints)
        return json.loads((folder / _RESULT).read_bytes())


def run_experiment(
    experiment: Experiment, name: str, data: str | None, workdir: Path, changes: Mapping[str, object]
) -> str:
    """Runs all variants with all seeds, and writes `<name>.md` and `<name>.png` in `workdir`.

    A run's folder is named by its config and its data, so experiments share the runs that they have in
    common. Several processes may run one experiment: each takes the runs that no other has started.

    Args:
        experiment: what to run.
        name: the name of the two files.
        data: the value of `--data`, or None for the recipe's data set.
        workdir: the folder for the runs and the two files.
        changes: settings that are applied before each variant's own. Seeds count up from `seed`.

    Returns:
        The text of the Markdown file.
    """
    recipe, fingerprint = load_config(experiment.recipe, changes), ascii(_data_fingerprint(data))
    seeds = range(recipe.seed, recipe.seed + experiment.seeds)
    grid = []
    for variant in experiment.variants:
        grid.append([load_config(recipe, {**variant.changes, "seed": seed}) for seed in seeds])

    def result(config: ConfigDict, wait: bool) -> Result:
        key = hashlib.sha256(f"{config.to_json(sort_keys=True)}{fingerprint}".encode()).hexdigest()[:12]
        return _result(experiment.trial, config, data, workdir / "runs" / key, wait)

    for configs in zip(*grid, strict=True):
        for variant, config in zip(experiment.variants, configs, strict=True):
            log.info("\n%s: %s, seed %d", name, variant.label, config.seed)
            with suppress(Timeout):
                result(config, wait=False)
    runs = []
    for variant, row in zip(experiment.variants, grid, strict=True):
        runs.append((variant, [result(config, wait=True) for config in row]))
    settings = "".join(f", {key}={value}" for key, value in changes.items())
    text = (
        f"# {experiment.title}\n\n`{experiment.recipe}`{settings}. Percentages, as the mean ± deviation over "
        f"the seeds ({experiment.seeds}), with the paper's figure in brackets.\n\n{table(experiment, runs)}"
    )
    write_whole(workdir / f"{name}.md", text.encode())
    write_whole(workdir / f"{name}.png", plot(experiment, runs))
    return text
