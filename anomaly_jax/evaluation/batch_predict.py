"""Runs a model over a list of images, on all hosts, and calls a function on each verdict."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import fields
from itertools import count
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from anomaly_jax.data.images import ImageSource, name_of
from anomaly_jax.errors import UnreadableImage
from anomaly_jax.models.detector import Detector, Inspected
from anomaly_jax.models.prediction import Prediction
from anomaly_jax.parallel import hosts
from anomaly_jax.parallel.prefetch import prefetch

Extra = TypeVar("Extra")


class Result(NamedTuple, Generic[Extra]):
    verdict: Prediction
    extra: Extra
    """What `postprocess` returned."""


def _packed(result: Result | str) -> list[object] | str:
    """Converts a result to plain values, which can be sent to other hosts."""
    if isinstance(result, str):
        return result.encode(errors="replace").decode()
    verdict = result.verdict
    plain = {field.name: getattr(verdict, field.name) for field in fields(verdict)}
    plain |= {"size": list(verdict.size), "map_source": verdict.coarse_map, "path": None}
    plain["type_names"] = list(verdict.type_names)
    return [plain | {"nearest_normal": verdict.nearest_normal and str(verdict.nearest_normal)}, result.extra]


def _unpacked(image: ImageSource, packed: Any) -> Result | str:
    if isinstance(packed, str):
        return packed
    plain, extra = packed
    nearest = plain["nearest_normal"] and Path(plain["nearest_normal"])
    plain |= {"size": tuple(plain["size"]), "path": name_of(image), "nearest_normal": nearest}
    return Result(Prediction(**plain), extra)


def batch_predict(
    model: Detector,
    images: Iterable[ImageSource],
    postprocess: Callable[[int, np.ndarray, Prediction], Extra],
    **options: object,
) -> Iterator[Result[Extra] | str]:
    """Inspects each image.

    Args:
        model: a model of images.
        images: the same on every host. With one host, they are read only when they are needed.
        postprocess: takes an image's index, its pixels and its verdict. It runs in a thread, on the host
            that read the image. It must return plain values, which can be sent to other hosts.
        **options: those of the model's `predict`.

    Returns:
        For each image in order, its result or a message that says why it cannot be read.
    """

    def finish(item: tuple[int, Inspected | UnreadableImage]) -> Result[Extra] | str:
        index, found = item
        return (
            Result(found.verdict, postprocess(index, *found)) if isinstance(found, Inspected) else str(found)
        )

    def results(indices: Iterable[int], some: Iterable[ImageSource]) -> Iterator[Result[Extra] | str]:
        return prefetch(finish, zip(indices, model.inspect(some, **options), strict=False))

    if not hosts.are_several():
        return results(count(), images)
    listed = list(images)

    def packed(own: Sequence[int]) -> Iterator[list[object] | str]:
        return map(_packed, results(own, (listed[index] for index in own)))

    return map(_unpacked, listed, hosts.map_over_hosts(packed, range(len(listed))))
