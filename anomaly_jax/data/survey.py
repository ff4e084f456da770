"""A first pass over the training images, which finds a bad file before any work is done."""

import hashlib
import logging
from collections.abc import Container
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from anomaly_jax import hosts
from anomaly_jax.data.dataset import Sample, by_class
from anomaly_jax.data.images import read_image, white_level
from anomaly_jax.errors import UserError
from anomaly_jax.prefetch import prefetch
from anomaly_jax.progress import progress

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Survey:
    """The distinct training images of each class, and what they have in common."""

    classes: dict[str, list[Sample]]
    sizes: dict[str, tuple[int, int]]
    """Each class's median height and width."""
    white: int | None
    """The full scale of the 16-bit images, if there are any."""
    digest: str
    """Changes with any pixel or class, and not with where the files lie."""

    @property
    def usual_size(self) -> tuple[int, int]:
        """That of the class with the most images."""
        return self.sizes[max(self.classes, key=lambda name: len(self.classes[name]))]

    def pooled(self, name: str) -> "Survey":
        """With the images of several classes as one class of this name."""
        if len(self.classes) == 1:
            return self
        return replace(
            self, classes={name: [sample for samples in self.classes.values() for sample in samples]}
        )

    def require(self, count: int, exempt: Container[str] = ()) -> None:
        for name, samples in self.classes.items():
            if len(samples) < count and name not in exempt:
                raise UserError(
                    f"'{name}' needs at least {count} different good images, and has {len(samples)}"
                )


def _measure(sample: Sample) -> list[Any]:
    """The image's size, its peak if it has 16 bits, and its digest."""
    pixels = np.ascontiguousarray(read_image(sample.image))
    peak = int(pixels.max()) if pixels.dtype == np.uint16 else -1
    return [list(pixels.shape[:2]), peak, hashlib.sha256(pixels.data).digest()]


def survey(samples: list[Sample]) -> Survey:
    """Decodes every image. Copies are dropped: each would vouch for the other in calibration."""
    measured = hosts.in_shares(partial(prefetch, _measure), samples, block=256)
    measures = dict(zip(samples, progress(measured, "checking", len(samples)), strict=True))
    classes, sizes, digest = {}, {}, hashlib.sha256()
    for name, members in by_class(samples).items():
        distinct = {measures[sample][2]: sample for sample in members}
        if len(distinct) < len(members):
            log.warning("%s: leaving out %d exact copies of other images", name, len(members) - len(distinct))
        classes[name] = list(distinct.values())
        height, width = np.median([measures[sample][0] for sample in classes[name]], axis=0)
        sizes[name] = int(height), int(width)
        digest.update(ascii(name).encode() + b"".join(distinct))
    peak = max(peak for _, peak, _ in measures.values())
    return Survey(classes, sizes, white_level(peak) if peak >= 0 else None, digest.hexdigest())
