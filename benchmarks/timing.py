"""Timing that every contender shares."""

import statistics
import time
from collections.abc import Callable

EPOCH_IMAGES = 48
CMAN_BATCH = 64


def median_seconds(work: Callable[[], object], repeats: int, warm_up: int = 2) -> float:
    times = []
    for _ in range(warm_up + repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warm_up:])
