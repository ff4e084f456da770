"""The station under load. It needs Linux, and Chromium for the page. Keep the machine otherwise idle.

python -m benchmarks.station [--parts N] [STUDY ...] --model MODEL [--images DIR]

MODEL is a small model, such as that of `cman_demo`. For `throughput`, it may be any, with its own images.
"""

import argparse
import csv
import io
import json
import random
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path

import httpx
import numpy as np
from PIL import Image

from anomaly_jax.data.images import read_image
from anomaly_jax.data.layout.listing import images_under
from anomaly_jax.data.public.digits import threes
from benchmarks.timing import python

_BACKLOG = 500


def _package(model: Path) -> str:
    return f"{json.loads((model / 'model.json').read_bytes())['method']}_jax"


def _files(folder: Path | None = None) -> Iterator[tuple[bytes, str]]:
    """The content and the suffix of images, without end."""
    if folder:
        return cycle([(path.read_bytes(), path.suffix) for path in images_under(folder)])
    contents = []
    for sample in threes().test:
        Image.fromarray(np.squeeze(read_image(sample.image))).save(file := io.BytesIO(), "PNG")
        contents.append((file.getvalue(), ".png"))
    return cycle(contents)


def _write(folder: Path, files: Iterator[tuple[bytes, str]], numbers: range) -> None:
    folder.mkdir(exist_ok=True)
    for number, (content, suffix) in zip(numbers, files, strict=False):
        (folder / f"{number:06}{suffix}").write_bytes(content)


@contextmanager
def _station(model: Path, work: Path) -> Iterator[tuple[subprocess.Popen, httpx.Client]]:
    """It watches `work/in`, and is killed at the end."""
    (work / "in").mkdir(exist_ok=True)
    options = f"--model={model}", "--port=0", f"--watch={work}/in", f"--store={work}/store"
    command = sys.executable, "-m", f"{_package(model)}.main", "serve", *options
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        url = next(found[1] for line in process.stdout if (found := re.match(r"Serving on (\S+)", line)))
        threading.Thread(target=process.stdout.read, daemon=True).start()
        try:
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
                yield process, client
        finally:
            process.kill()


def _metric(client: httpx.Client, name: str) -> float:
    return sum(
        map(float, re.findall(rf"^{name}(?:{{.*}})? (\S+)$", client.get("/metrics").text, re.MULTILINE))
    )


def _wait_until(client: httpx.Client, count: int) -> None:
    while _metric(client, "inspection_verdicts_total") < count:
        time.sleep(0.25)


def _each_has_one(client: httpx.Client, count: int) -> bool:
    rows = list(csv.DictReader(io.StringIO(client.get("/verdicts.csv").text)))
    found = Counter(row["part_id"] for row in rows if row["score"])
    return len(rows) == count and found == Counter(f"{number:06}" for number in range(count))


def _page_seconds(url: str, part_id: str) -> tuple[float, float]:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        start = time.perf_counter()
        page.goto(url)
        page.wait_for_function("document.querySelectorAll('#history tr').length > 50")
        loaded = time.perf_counter()
        page.fill("#search", part_id)
        page.wait_for_function("document.querySelectorAll('#history tr').length === 2")
        return loaded - start, time.perf_counter() - loaded


def endurance(model: Path, work: Path, parts: int) -> None:
    """The files stay in the folder."""
    files, start = _files(), time.perf_counter()
    with _station(model, work) as (_, client):
        for first in range(0, parts, _BACKLOG):
            _write(work / "in", files, range(first, done := min(first + _BACKLOG, parts)))
            _wait_until(client, done)
            if done in (1000, 10_000, 50_000, parts):
                megabytes = _metric(client, "process_resident_memory_bytes") / 1e6
                print(
                    f"{done} parts: {megabytes:.0f} MB, after {time.perf_counter() - start:.0f} s", flush=True
                )
        print(
            "the page: {:.2f} s; a search: {:.2f} s".format(
                *_page_seconds(str(client.base_url), "000007.png")
            )
        )
        print("each file has exactly one verdict:", _each_has_one(client, parts))


def throughput(model: Path, work: Path, parts: int, images: Path | None) -> None:
    """Both commands, from their start to the last verdict on a folder."""
    _write(work / "in", _files(images), range(parts))
    predict = "-m", f"{_package(model)}.main", "predict", f"--model={model}", f"--out={work}/out"
    python(*predict, *islice((work / "in").iterdir(), 2))
    start = time.perf_counter()
    python(*predict, work / "in")
    middle = time.perf_counter()
    with _station(model, work) as (_, client):
        _wait_until(client, parts)
    ours, theirs = time.perf_counter() - middle, middle - start
    print(f"{parts} files: predict {theirs:.1f} s, the station {ours:.1f} s: {theirs / ours:.0%} as fast")


def latency(model: Path, work: Path) -> None:
    """From closing a file to the moment when the model starts to read it."""
    from importlib import import_module
    from unittest import mock

    from anomaly_jax.station.access import Access
    from anomaly_jax.station.server import Options, station

    (work / "in").mkdir()
    loaded, starts, delays, read = import_module(_package(model)).load(model), [], [], Path.read_bytes
    noting = mock.patch.object(
        Path, "read_bytes", lambda path: starts.append(time.perf_counter()) or read(path)
    )
    with station(loaded, Options(watch=work / "in", store=work / "store"), Access()), noting:
        for number, (content, suffix) in enumerate(islice(_files(), 200)):
            (work / f"in/{number}{suffix}").write_bytes(content)
            closed = time.perf_counter()
            time.sleep(0.15)
            delays.append(1000 * (starts[-1] - closed))
    print(f"from a file to its inspection: median {np.median(delays):.1f} ms, most {max(delays):.1f} ms")


def kills(model: Path, work: Path, count: int = 20) -> int:
    """Kills a busy station again and again. Returns after how many kills no verdict was lost or doubled."""
    files, right, chance = _files(), 0, random.Random(0)
    for number in range(count + 1):
        with _station(model, work) as (_, client):
            if number:
                _wait_until(client, number * _BACKLOG)
                time.sleep(1.5)
                right += _each_has_one(client, number * _BACKLOG)
            _write(work / "in", files, range(number * _BACKLOG, (number + 1) * _BACKLOG))
            time.sleep(chance.uniform(0, 0.1))
    return right


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("studies", nargs="*", default=["latency", "throughput", "kills", "endurance"])
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--images", type=Path)
    parser.add_argument("--parts", type=int)
    args = parser.parse_args()
    studies = {
        "endurance": lambda work: endurance(args.model, work, args.parts or 100_000),
        "throughput": lambda work: throughput(args.model, work, args.parts or 3000, args.images),
        "latency": lambda work: latency(args.model, work),
        "kills": lambda work: print(f"{kills(args.model, work)} of 20 kills lost or doubled no verdict"),
    }
    for name in args.studies:
        with tempfile.TemporaryDirectory() as folder:
            studies[name](Path(folder))


if __name__ == "__main__":
    main()
