"""Times what users wait for, and then the peers, in one run. Keep the machine otherwise idle.

pip install '.[dev]' -r benchmarks/requirements.txt
python -m benchmarks.speed [BENCHMARK ...] [--skip WORDS ...] [--workdir DIR]
"""

import argparse
import shutil
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from importlib import import_module
from itertools import product
from multiprocessing import get_context
from pathlib import Path

from benchmarks.inputs import SIZES
from benchmarks.ours import RECIPES, VIDEO
from benchmarks.timing import Measure, measure, print_table

Contender = tuple[object, ...]
"""A module of this package, its function that gives the works to time, and that function's arguments."""

_IMAGES = [recipe for recipe in RECIPES if recipe not in VIDEO]
_PEERS = "CFA", "PatchCore", "Dinomaly-S", "Dinomaly-B"


def races(work: Path) -> dict[str, list[Contender]]:
    def each(module: str, function: str, *options: object) -> list[Contender]:
        return [(module, function, work, *choice) for choice in product(*options)]

    def cman(function: str, name: str) -> list[Contender]:
        ours = ("ours", "networks") if function == "step" else ("networks",)
        return [*((module, f"cman_{function}", name) for module in ours), ("plain_cman", function, name)]

    return {
        "training": each("ours", "training", RECIPES, SIZES),
        "start": each("ours", "start") + each("peers", "start"),
        "cold": each("ours", "cold", _IMAGES) + each("peers", "cold", _PEERS),
        "warm": each("ours", "warm", _IMAGES) + each("peers", "warm", _PEERS),
        "jpegs": each("ours", "jpegs", _IMAGES, SIZES),
        "pngs": each("ours", "pngs", _IMAGES, SIZES) + each("peers", "pngs", _PEERS),
        "evaluation": each("ours", "evaluation", _IMAGES, SIZES),
        "metrics": each("ours", "pixel_metrics") + each("peers", "pixel_metrics"),
        "extend": each("ours", "extension", ("inspection", "fast"), SIZES),
        "report": each("ours", "report", SIZES),
        "server": each("ours", "server", _IMAGES),
        "video": each("ours", "video", VIDEO, SIZES),
        "epoch": [("networks", "rdcfa_epoch"), ("peers", "cfa_epoch")],
        "cman_step": cman("step", "cman_mnist"),
        "cman_scoring": cman("scoring", "cman_mnist"),
        "cman_video_step": cman("step", "cman_ped2"),
    }


def _time(module: str, function: str, *args: object) -> dict[str, Measure]:
    with ExitStack() as stack:
        works = getattr(import_module(f"benchmarks.{module}"), function)(*args)
        works = stack.enter_context(works) if isinstance(works, AbstractContextManager) else works
        return {label: measure(work) for label, work in works.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "races", metavar="BENCHMARK", nargs="*", help=f"of {', '.join(races(Path()))}; by default all"
    )
    parser.add_argument(
        "--skip", metavar="WORDS", nargs="+", default=[], help="such as large, or mvtec,large"
    )
    parser.add_argument(
        "--workdir", type=Path, default=Path("runs/benchmarks"), help="keeps inputs and models"
    )
    args = parser.parse_args()
    work = args.workdir.resolve()
    for name in args.races or races(work):
        measures: dict[str, Measure] = {}
        for contender in races(work)[name]:
            if any(set(words.split(",")) <= {name, *contender} for words in args.skip):
                continue
            (work / "scratch").mkdir(parents=True, exist_ok=True)
            # In a process of its own, no contender's threads compete with another's.
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                measures |= process.submit(_time, *contender).result()
            shutil.rmtree(work / "scratch")
        print_table(name, measures)


if __name__ == "__main__":
    main()
