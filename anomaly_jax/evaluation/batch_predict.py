"""Takes a model through a list of images, which hosts share out, with further work on each verdict."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from anomaly_jax.data.images import ImageSource, name_of
from anomaly_jax.models.detector import DecodedImage, Detector
from anomaly_jax.models.prediction import Prediction
from anomaly_jax.parallel import hosts
from anomaly_jax.parallel.prefetch import prefetch

Then = Callable[[int, np.ndarray, Prediction], Any]
"""From an image's place in the list, its pixels and its verdict, to anything that hosts can send."""


class Finding(NamedTuple):
    verdict: Prediction | None
    """None if the image could not be read."""
    detail: Any
    """What the further work gave, or else why the image could not be read."""


def _findings(
    model: Detector, images: Sequence[ImageSource], places: Sequence[int], then: Then | None, **options: Any
) -> Iterator[Finding]:
    waiting: deque[np.ndarray | str] = deque()

    def pictures() -> Iterator[DecodedImage]:
        for picture in model.pictures((images[i] for i in places), lambda _, e: waiting.append(str(e))):
            waiting.append(picture.pixels)
            yield picture

    def paired() -> Iterator[Finding]:
        for verdict in model.verdicts(pictures(), **options):
            while isinstance(pixels := waiting.popleft(), str):
                yield Finding(None, pixels)
            yield Finding(verdict, pixels if then else None)
        yield from (Finding(None, error) for error in waiting)

    def finish(placed: tuple[int, Finding]) -> Finding:
        place, (verdict, detail) = placed
        return Finding(verdict, then(place, detail, verdict) if verdict and then else detail)

    return prefetch(finish, zip(places, paired(), strict=True)) if then else paired()


def _packed(finding: Finding) -> list[Any]:
    if not (verdict := finding.verdict):
        return [None, finding.detail.encode(errors="replace").decode()]
    plain = {field.name: getattr(verdict, field.name) for field in fields(verdict)}
    plain |= {"size": list(verdict.size), "map_source": verdict.coarse_map, "path": None}
    return [
        plain | {"nearest_normal": verdict.nearest_normal and str(verdict.nearest_normal)},
        finding.detail,
    ]


def _unpacked(image: ImageSource, packed: list[Any]) -> Finding:
    if not (plain := packed[0]):
        return Finding(*packed)
    nearest = plain["nearest_normal"] and Path(plain["nearest_normal"])
    plain |= {"size": tuple(plain["size"]), "path": name_of(image), "nearest_normal": nearest}
    return Finding(Prediction(**plain), packed[1])


def batch_predict(
    model: Detector, images: Sequence[ImageSource], then: Then | None, **options: Any
) -> Iterator[Finding]:
    """A finding for each image, in order. `then` runs in the background, on the host that read the image."""
    places = range(len(images))
    if not hosts.are_several():
        return _findings(model, images, places, then, **options)
    packed = hosts.map_over_hosts(
        lambda own: map(_packed, _findings(model, images, own, then, **options)), places
    )
    return map(_unpacked, images, packed)
