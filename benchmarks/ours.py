"""What users wait for, through the command line, Python and HTTP, for each recipe."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import cycle
from pathlib import Path
from tempfile import mkdtemp

import numpy as np

from anomaly_jax.allocator import keep_freed_memory
from benchmarks import inputs
from benchmarks.inputs import FRAMES, SIZES
from benchmarks.timing import Work, python

# The published recipes train for two epochs, which says as much about speed as all of them would.
RECIPES = {
    "inspection": (),
    "fast": (),
    "mvtec": ("--config.num_epochs=2",),
    "cman_images": (),
    "cman_mnist": ("--config.num_epochs=2",),
    "cman_video": (),
    "cman_ped2": (
        *("--config.num_epochs=2", "--config.samples=256", "--config.batch_size=32"),
        *("--config.clips.stride=16", "--config.clips.patch_stride=32"),
    ),
}
VIDEO = "cman_video", "cman_ped2"
_CLIENTS = 16


def _package(recipe: str) -> str:
    return "cman_jax" if recipe.startswith("cman") else "rdcfa_jax"


def _main(recipe: str, *args: object) -> object:
    return python("-m", f"{_package(recipe)}.main", *args)


def _train(work: Path, recipe: str, size: str, folder: object) -> object:
    data = inputs.video(work, size) if recipe in VIDEO else inputs.jpegs(work, size) / "gear"
    return _main(recipe, "--config", recipe, "--data", data, "--workdir", folder, *RECIPES[recipe])


def _model(work: Path, recipe: str) -> Path:
    return inputs.once(work / recipe, partial(_train, work, recipe, "small")) / "model"


def _verb(work: Path, recipe: str, verb: str, *args: object, items: int, **options: int) -> Work:
    model = _model(work, recipe)

    def call() -> object:
        return _main(recipe, verb, "--model", model, "--out", mkdtemp(dir=work / "scratch"), *args)

    return Work(call, items, **{"repeats": 1, "warm_up": 0} | options)


def start(_work: Path) -> dict[str, Work]:
    works = {}
    for package in ("rdcfa_jax", "cman_jax"):
        works[f"{package}, --help"] = Work(partial(python, "-m", f"{package}.main", "--help"), 1, 5, 1)
        works[f"{package}, import"] = Work(partial(python, "-c", f"from {package} import load"), 1, 3, 1)
    return works


def cold(work: Path, recipe: str) -> dict[str, Work]:
    """A new process, on a machine that has predicted before."""
    image = inputs.jpegs(work, "small") / "labelled/test/bad/99.jpg"
    return {recipe: _verb(work, recipe, "predict", image, items=1, repeats=3, warm_up=1)}


def warm(work: Path, recipe: str) -> dict[str, Work]:
    """`predict` on decoded images of 512 pixels, which includes scaling them and the verdict."""
    from anomaly_jax.data.images import read_image

    model = import_module(_package(recipe)).load(_model(work, recipe))
    images = [read_image(path) for path in (inputs.jpegs(work, "small") / "labelled/test").rglob("*.jpg")]
    turns = cycle(images)
    return {
        f"{recipe}, one image": Work(lambda: model.predict([next(turns)]), 1, 40, 8),
        f"{recipe}, a list": Work(lambda: model.predict(images[::2]), len(images[::2]), 1, 1),
    }


def jpegs(work: Path, recipe: str, size: str) -> dict[str, Work]:
    """With its start, its overlays and masks, and its report."""
    folder = inputs.jpegs(work, size) / "labelled/test"
    return {f"{recipe}, {size}": _verb(work, recipe, "predict", folder, items=SIZES[size])}


def pngs(work: Path, recipe: str, size: str) -> dict[str, Work]:
    return {f"{recipe}, {size}": _verb(work, recipe, "predict", inputs.pngs(work, size), items=SIZES[size])}


def video(work: Path, recipe: str, size: str) -> dict[str, Work]:
    return {f"{recipe}, {size}": _verb(work, recipe, "predict", inputs.video(work, size), items=FRAMES[size])}


def training(work: Path, recipe: str, size: str) -> dict[str, Work]:
    """With the calibration. The first small run also compiles, and gives the model for the other races."""
    (inputs.video if recipe in VIDEO else inputs.jpegs)(work, size)
    usages: list[object] = []

    def call() -> object:
        first = size == "small" and not (work / recipe).exists()
        folder = work / recipe if first else Path(mkdtemp(dir=work / "scratch"), "run")
        inputs.once(folder, lambda scratch: usages.append(_train(work, recipe, size, scratch)))
        return usages[-1]

    return {f"{recipe}, {size}": Work(call, (FRAMES if recipe in VIDEO else SIZES)[size], 1, 0)}


def cman_step(name: str) -> dict[str, Work]:
    """The command line sets the allocator before its imports, which a library must leave to its program."""
    keep_freed_memory()
    return {"ours, in the command line": import_module("benchmarks.networks").cman_step(name)["ours"]}


def evaluation(work: Path, recipe: str, size: str) -> dict[str, Work]:
    data = inputs.jpegs(work, size) / "labelled"
    return {f"{recipe}, {size}": _verb(work, recipe, "evaluate", "--data", data, items=SIZES[size])}


def extension(work: Path, recipe: str, size: str) -> dict[str, Work]:
    """A few false alarms, or ten times as many."""
    count = SIZES[size] // 20
    good = sorted((inputs.jpegs(work, "small") / "labelled/test/good").iterdir())[:count]
    data = inputs.once(
        work / f"more-{size}/gear", lambda folder: [(folder / x.name).hardlink_to(x) for x in good]
    )
    return {f"{recipe}, {size}": _verb(work, recipe, "extend", "--data", data, items=count)}


@contextmanager
def server(work: Path, recipe: str) -> Iterator[dict[str, Work]]:
    """The last work gives the server's peak of memory, and the others the client's."""
    import httpx

    command = [
        sys.executable,
        "-m",
        f"{_package(recipe)}.main",
        "serve",
        "--port=0",
        "--model",
        _model(work, recipe),
    ]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    client = httpx.Client(
        base_url=re.search(r"http\S+", process.stdout.readline())[0], timeout=60, trust_env=False
    )
    files = [path.read_bytes() for path in sorted(inputs.jpegs(work, "small").glob("labelled/test/*/*"))[::2]]
    turns, pool = cycle(files), ThreadPoolExecutor(_CLIENTS)

    def post(data: bytes) -> None:
        client.post("/predict", files={"file": data}).raise_for_status()

    def stop() -> object:
        process.terminate()
        return os.wait4(process.pid, 0)[2]

    try:
        yield {
            f"{recipe}, one client": Work(lambda: post(next(turns)), 1, 15),
            f"{recipe}, {_CLIENTS} clients": Work(lambda: list(pool.map(post, files)), len(files), 1, 0),
            f"{recipe}, stopping": Work(stop, 1, 1, 0),
        }
    finally:
        process.terminate()
        process.wait()


def report(work: Path, size: str) -> dict[str, Work]:
    """From verdicts to the page, for ten times as many images as the other races have."""
    import rdcfa_jax
    from anomaly_jax.report.gallery import ANOMALOUS, NEAR, Gallery
    from anomaly_jax.report.page import Report
    from anomaly_jax.report.score_histogram import ScoreHistogram

    model, count = rdcfa_jax.load(_model(work, "fast")), 10 * SIZES[size]
    real = model.predict(sorted(inputs.jpegs(work, "small").glob("labelled/test/*/*"))[::5])
    gains = np.random.default_rng(0).lognormal(0, 0.1, count)
    verdicts = [replace(verdict, score=verdict.score * gain) for gain, verdict in zip(gains, cycle(real))]

    def call() -> None:
        gallery, histogram = Gallery(), ScoreHistogram()
        for verdict in verdicts:
            gallery.add(ANOMALOUS if verdict.anomalous else NEAR, verdict, verdict.path)
            histogram.add(verdict.class_name, verdict.score, verdict.anomalous)
        Report(model.calibrations, gallery.figures(), histogram).write(work / "scratch")

    return {f"the report, {size}": Work(call, count, 3, 1)}


def pixel_metrics(_work: Path) -> dict[str, Work]:
    from anomaly_jax.evaluation.metrics import PixelMetrics

    pairs = list(zip(*inputs.maps_and_masks(SIZES["small"]), strict=True))

    def call() -> dict[str, float]:
        metrics = PixelMetrics()
        for pair in pairs:
            metrics.add(*pair)
        return metrics.compute()

    print("ours:", *(f"{name} {value:.5f}" for name, value in call().items()))
    return {"ours": Work(call, len(pairs), 5, 0)}
