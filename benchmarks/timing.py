"""Timing that every contender shares."""

import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

EPOCH_IMAGES = 48
CMAN_BATCH, GPU_BATCH = 64, 16


class Work(NamedTuple):
    """Something to time, which handles `items` images, samples or frames."""

    call: Callable[[], object]
    items: int = 1
    repeats: int = 9
    warm_up: int = 2


class Measure(NamedTuple):
    seconds: float
    """The median of the calls."""
    items: int
    gigabytes: float
    """The peak of the process that did the work."""


def measure(work: Work) -> Measure:
    times = []
    for _ in range(work.warm_up + work.repeats):
        start = time.perf_counter()
        result = work.call()
        times.append(time.perf_counter() - start)
    usage = result if isinstance(result, resource.struct_rusage) else resource.getrusage(resource.RUSAGE_SELF)
    kilobytes = usage.ru_maxrss / (1024 if sys.platform == "darwin" else 1)
    return Measure(statistics.median(times[work.warm_up :]), work.items, kilobytes * 1024 / 1e9)


def python(*args: object, **options: object) -> resource.struct_rusage:
    """Runs Python in a new process, and returns what that used."""
    process = subprocess.Popen([sys.executable, *map(str, args)], stdout=subprocess.DEVNULL, **options)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return usage


def print_table(title: str, measures: dict[str, Measure]) -> None:
    print(f"\n| {title} | items | seconds | ms an item | peak GB |\n|---|---|---|---|---|")
    for label, (seconds, items, peak) in measures.items():
        print(
            f"| {label} | {items} | {seconds:.4g} | {1000 * seconds / items:.4g} | {peak:.2f} |", flush=True
        )
