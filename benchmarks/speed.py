"""Times our recipes beside their peers, one after the other in one run. Keep the machine otherwise idle.

pip install . -r benchmarks/requirements.txt
python -m benchmarks.speed [RACE ...]
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from multiprocessing import get_context

RACES = {
    "published": [("ours", "inference", "mvtec"), ("peers", "cfa_inference")],
    "epoch": [("ours", "epoch"), ("peers", "cfa_epoch")],
    "default": [("ours", "inference", "inspection"), ("peers", "dinomaly_inference", "base")],
    "cman_step": [("our_cman", "train_step", "cman_mnist"), ("plain_cman", "train_step", "cman_mnist")],
    "cman_scoring": [("our_cman", "scoring", "cman_mnist"), ("plain_cman", "scoring", "cman_mnist")],
    "cman_video_step": [("our_cman", "train_step", "cman_ped2"), ("plain_cman", "train_step", "cman_ped2")],
}


def _call(module: str, function: str, *args: str) -> dict[str, float]:
    return getattr(import_module(f"benchmarks.{module}"), function)(*args)


def main(names: list[str]) -> None:
    for name in names or RACES:
        times: dict[str, float] = {}
        for contender in RACES[name]:
            # In a process of its own, no contender's threads compete with another's.
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                times |= process.submit(_call, *contender).result()
        ours = next(iter(times.values()))
        print(f"\n| {name} | ms a sample | times ours |\n|---|---|---|")
        for label, seconds in times.items():
            print(f"| {label} | {1000 * seconds:.4g} | {seconds / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
