"""Every check on a GPU, with random weights, so nothing is downloaded. It needs torch and timm besides.

python -m benchmarks.gpu [parity] [speed]
"""

import json
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.timing import Measure, measure, print_table, python

_CLIPS = {"num_epochs": 2, "samples": 256, "batch_size": 32, "clips.stride": 16, "clips.patch_stride": 32}
ARCHITECTURES = {
    **{name: {} for name in ("inspection", "fast", "cman_images", "cman_video")},
    **{name: {"num_epochs": 2} for name in ("mvtec", "demo", "cman_mnist", "cman_cifar10")},
    "cman_mvtec": {"num_epochs": 2, "per_class": False},
    "cman_ped2": _CLIPS,
    "cman_shanghaitech": _CLIPS | {"samples": 4, "batch_size": 2},
}
RACES = {
    "RD-CFA as published, training": [("networks", "rdcfa_epoch"), ("plain_rdcfa", "epoch")],
    "RD-CFA as published, inference": [
        ("networks", "rdcfa_inference", "mvtec"),
        ("plain_rdcfa", "inference", "mvtec"),
    ],
    "RD-CFA's default, inference": [
        ("networks", "rdcfa_inference", "inspection"),
        ("plain_rdcfa", "inference", "inspection"),
    ],
    **{
        f"{name}, {what}": [("networks", f"cman_{what}", name), ("plain_cman", what, name)]
        for name in ("cman_mnist", "cman_ped2")
        for what in ("step", "scoring")
    },
}


def _package(name: str) -> Any:
    return import_module("cman_jax" if name.startswith("cman") else "rdcfa_jax")


def _data(name: str) -> tuple[Any, Any]:
    """What to train on, and what to score."""
    from anomaly_jax.data.dataset import Dataset
    from anomaly_jax.data.public.synthetic import synthetic_parts

    parts = synthetic_parts(train=24, test=2)
    if "samples" not in ARCHITECTURES[name] and name != "cman_video":
        return Dataset(parts.train), [sample.image for sample in parts.test]
    frames = np.stack([np.roll(parts.train[0].image, 2 * time, axis=1) for time in range(144)])
    return [frames[:128]], frames[128:]


def scores(name: str, folder: str, precision: str) -> list[float]:
    from anomaly_jax.config import load_config

    model = _package(name).load(folder)
    model = replace(model, config=load_config(model.config, {"precision": precision}))
    return [verdict.score for verdict in model.predict(_data(name)[1])]


def reference(name: str, folder: str) -> None:
    Path(folder, "scores.json").write_text(json.dumps(scores(name, folder, "float32")))


def _parity(name: str) -> str:
    """Trains on the GPU, and compares its scores with that model's in float32 on the CPU."""
    from benchmarks.networks import random_weights

    with tempfile.TemporaryDirectory() as folder, random_weights():
        _package(name).fit(_data(name)[0], config=name, **ARCHITECTURES[name]).save(folder)
        code = "import sys; from benchmarks.gpu import reference; reference(*sys.argv[1:])"
        python("-c", code, name, folder, env=os.environ | {"JAX_PLATFORMS": "cpu"})
        expected = json.loads(Path(folder, "scores.json").read_text())
        errors = (
            np.abs(np.divide(scores(name, folder, x), expected) - 1).max() for x in ("float32", "bfloat16")
        )
        return f"| {name} | {' | '.join(f'{100 * error:.3f}%' for error in errors)} |"


def parity() -> None:
    print("\n| Largest deviation from the CPU's float32 | float32 | bfloat16 |\n|---|---|---|")
    with ProcessPoolExecutor(min(len(ARCHITECTURES), os.cpu_count() or 1), get_context("spawn")) as pool:
        for name, job in [(name, pool.submit(_parity, name)) for name in ARCHITECTURES]:
            print(
                f"| {name} | failed: {job.exception()!r:.600} | |" if job.exception() else job.result(),
                flush=True,
            )


def _time(ready: Any, turn: Any, module: str, function: str, *args: str) -> dict[str, Measure]:
    """All contenders compile at once. When all are ready, they are timed one at a time."""
    try:
        works = getattr(import_module(f"benchmarks.{module}"), function)(*args)
        for work in works.values():
            work.call()
    finally:
        ready.wait()
    with turn:
        return {label: measure(work) for label, work in works.items()}


def speed() -> None:
    count, context = 2 * len(RACES), get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as pool:
        shared = manager.Barrier(count), manager.Lock()
        jobs = {name: [pool.submit(_time, *shared, *x) for x in pair] for name, pair in RACES.items()}
        for name, pair in jobs.items():
            print_table(name, {k: v for job in pair if not job.exception() for k, v in job.result().items()})
            print(*(f"failed: {job.exception()!r:.600}" for job in pair if job.exception()))


if __name__ == "__main__":
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    python("-c", "import jax; jax.devices('gpu')")
    for part in sys.argv[1:] or ("parity", "speed"):
        {"parity": parity, "speed": speed}[part]()
