"""Small inputs and settings that many tests share."""

import csv
import gzip
import json
import os
import struct
import subprocess
import sys
import zlib
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

from cman_jax.video.steps import Step

ROOT = Path(__file__).parents[1]
SMALL_PUBLISHED = {"view.size": 128, "num_epochs": 3, "descriptor.gamma_d": 2}
SMALL_DEFAULT = {"view.size": 192, "bank.rows": 512, "view.glance": 84, "view.turned_views": 0}
PIXELS = {"num_epochs": 40}
FEATURES = {"features.backbone": "dinov2_small_registers", "view.size": 112}
TOKEN = "the-token-of-the-tests"


class Recipe(NamedTuple):
    """A config for images, made small."""

    package: str
    config: str
    changes: dict

    def fit(self, data, **options):
        return import_module(self.package).fit(data, config=self.config, **self.changes | options)

    def load(self, folder):
        return import_module(self.package).load(folder)

    def main(self, argv):
        return import_module(f"{self.package}.main").main(list(map(str, argv)))

    def training(self, data, workdir):
        """The arguments that train it."""
        return ["--config", self.config, "--data", data, "--workdir", workdir, *flags(self.changes)]


RECIPES = {
    "published_run": Recipe("rdcfa_jax", "demo", SMALL_PUBLISHED),
    "default_run": Recipe("rdcfa_jax", "inspection", SMALL_DEFAULT),
    "pixel_run": Recipe("cman_jax", "cman_demo", PIXELS),
    "feature_run": Recipe("cman_jax", "cman_images", FEATURES),
}
"""By the name of the fixture that holds a finished run of each."""


VIDEO = Recipe("cman_jax", "cman_video", {"view.size": 111, "samples": 8000})
RUNNER = range(20, 50)
"""The frames of a test video in which somebody runs."""


def quick_only(quick, names=RECIPES):
    """Parameters for a test that trains each recipe anew. All but one of them are marked as slow."""
    return [pytest.param(name, marks=[] if name == quick else pytest.mark.slow) for name in names]


def flags(changes):
    return [f"--config.{key}={value}" for key, value in changes.items()]


def save(path, pixels=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.zeros((4, 4), np.uint8) if pixels is None else pixels).save(path, **options)
    return path


def png_header(width, height):
    """A PNG file that declares this size, and holds no pixels."""
    chunks = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT", b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(x) - 4) + x + struct.pack(">I", zlib.crc32(x)) for x in chunks
    )


def write_dataset(dataset, root):
    """Lays a data set out like MVTec AD."""
    for i, sample in enumerate(dataset.train):
        save(root / sample.class_name / f"train/good/{i}.png", sample.image)
    for i, sample in enumerate(dataset.test):
        kind = "flaw" if sample.anomalous else "good"
        save(root / sample.class_name / f"test/{kind}/{i}.png", sample.image)
        if sample.anomalous:
            save(root / sample.class_name / f"ground_truth/{kind}/{i}_mask.png", sample.read_mask())
    return root


def images_of(samples, name=None, anomalous=False):
    return [s.image for s in samples if name in (None, s.class_name) and s.anomalous == anomalous]


def spotted(image, top, left, side, value=250):
    image = image.copy()
    image[top : top + side, left : left + side] = value
    return image


def scores(model, images, **options):
    return [verdict.score for verdict in model.predict(images, **options)]


def python(*args, **env):
    """Runs Python in a new process, and returns what it printed."""
    command = [sys.executable, *map(str, args)]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def command_runner(main, capsys):
    """A function that runs a command, and returns its status and its error lines."""

    def run(*args):
        status = main([str(arg) for arg in args])
        return status, [line for line in capsys.readouterr().err.splitlines() if line.startswith("error")]

    return run


@contextmanager
def served(model, **options):
    """A client of a station in this process. It sends the token."""
    from fastapi.testclient import TestClient

    from anomaly_jax.station.access import Access
    from anomaly_jax.station.server import Options, station

    with station(model, Options(**options), Access(TOKEN)) as app:
        yield TestClient(app, headers={"Authorization": f"Bearer {TOKEN}"})


def rows_in(folder, name="predictions.csv"):
    with (folder / name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def metrics_in(folder):
    return json.loads((folder / "metrics.json").read_text())


def write_idx(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    data = np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes() + array.astype(np.uint8).tobytes()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)


def write_video(path, frames, codec="ffv1", pixels="gray", rate=10, **options):
    """Lossless, by default."""
    import av

    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(
            codec, rate, width=frames.shape[2], height=frames.shape[1], pix_fmt=pixels, options=options
        )
        for frame in frames:
            container.mux(
                stream.encode(av.VideoFrame.from_ndarray(frame, "gray" if frame.itemsize == 1 else pixels))
            )
        container.mux(stream.encode())
    return path


def street(seed, length=60, runner=range(0)):
    """Three figures walk across a grey scene. In the frames of `runner`, a fourth goes at triple speed."""
    random, scene = np.random.default_rng(seed), np.random.default_rng(0)
    frames = scene.integers(100, 130, (24, 32)).repeat(4, 0).repeat(4, 1) + random.normal(
        0, 1, (length, 96, 128)
    )
    figure = scene.integers(0, 256, (6, 4)).repeat(4, 0).repeat(4, 1)
    for top, speed, shown in [
        (4, 1, range(length)),
        (36, -1, range(length)),
        (68, 1, range(length)),
        (52, 3, runner),
    ]:
        start = random.integers(128) if shown is not runner else 8 - 3 * runner.start
        for t in shown:
            frames[t, top : top + 24][:, (start + speed * t + np.arange(16)) % 128] = figure
    return frames.clip(0, 255).astype(np.uint8)


def steps_of(frames):
    return map(Step, range(len(frames)), frames)


def stone(seed):
    """A texture, of which each seed is another piece."""
    grain = np.random.default_rng(seed).integers(60, 200, (32, 32), np.uint8)
    return np.asarray(Image.fromarray(grain).resize((128, 128), Image.Resampling.BICUBIC))


def shots(image, count, shift=0):
    """Photos of one part, with the camera's noise. The part moves by up to `shift` pixels."""
    random = np.random.default_rng(int(image.sum()))
    moved = (np.roll(image, random.integers(-shift, shift + 1, 2), (0, 1)) for _ in range(count))
    return [(x + random.normal(0, 2, x.shape)).clip(0, 255).astype(np.uint8) for x in moved]
