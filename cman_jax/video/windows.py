"""What a stream of frames is cut into, and how the scores of those windows become scores of frames."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

import numpy as np

from cman_jax.video.steps import Step


class Window(NamedTuple):
    """Samples for the network, from some consecutive frames."""

    span: range
    """The steps that its score counts for. It may reach beyond the video."""
    samples: np.ndarray
    cells: np.ndarray
    """The index of each sample's cell in the flattened grid."""
    interest: np.ndarray
    """Each sample's weight when the training samples are drawn."""


class Windower(Protocol):
    grid: tuple[int, int]
    """The number of rows and columns of cells."""
    delay: int
    """In steps."""
    samples_per_step: float

    def __call__(self, steps: Iterable[Step]) -> Iterator[Window]:
        """Yields windows in the order of their first steps."""


def mean_per_step(results: Iterable[tuple[range, np.ndarray]]) -> Iterator[np.ndarray]:
    """For steps 0, 1, 2 and on, the mean of the results whose span holds it, as soon as all have come.

    At the ends of a video the mean is over fewer results. Padding with zeros would favour its middle.
    A step that no span holds gets the next result.

    >>> [x.item() for x in mean_per_step([(range(-1, 2), np.array(2.0)), (range(0, 3), np.array(4.0))])]
    [3.0, 3.0, 4.0]
    """
    waiting: deque[list[np.ndarray]] = deque()
    first = 0
    for span, result in results:
        waiting.extend([] for _ in range(span.stop - first - len(waiting)))
        for frame in range(max(span.start, first), span.stop):
            waiting[frame - first].append(result)
        while first <= span.start:
            yield np.mean(waiting.popleft() or [result], axis=0)
            first += 1
    yield from (np.mean(some, axis=0) for some in waiting)
