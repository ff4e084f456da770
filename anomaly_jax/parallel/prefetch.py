"""Overlaps reading and decoding with computation."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")

_WORKERS = max(2, min(8, os.cpu_count() or 1))


def prefetch(function: Callable[[T], U], items: Iterable[T], workers: int = _WORKERS) -> Iterator[U]:
    """Like `map`, but threads compute the next results before they are needed.

    Args:
        function: is called once for each item.
        items: they are read in the caller's thread.
        workers: the number of threads. At most `workers + 1` results are held at a time.

    Yields:
        The results, in the order of the items.
    """
    pending: deque[Future[U]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Yields lists of `size` items. The last list may be shorter."""
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch
