"""A first pass over the training images, which finds a bad file before any work is done."""

import hashlib
import logging
from collections.abc import Container, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int
from PIL import Image

from anomaly_jax.data.dataset import Sample, by_class
from anomaly_jax.data.images import name_of, read_image, white_level
from anomaly_jax.data.near_copies import NearCopies, find_near_copies
from anomaly_jax.data.picture_quality import Quality, measure_quality
from anomaly_jax.errors import UserError
from anomaly_jax.parallel import hosts
from anomaly_jax.parallel.prefetch import prefetch
from anomaly_jax.system.progress import progress

log = logging.getLogger(__name__)

_THUMBNAIL_SIDE = 64
_BLANK = 0.1
"""A frame with less than this share of its class's usual contrast shows nothing."""


def pixel_digest(pixels: np.ndarray) -> bytes:
    """The SHA-256 of decoded pixels, which a file keeps when it is renamed or saved without loss."""
    return hashlib.sha256(np.ascontiguousarray(pixels).data).digest()


def short_digests(digests: Iterable[bytes]) -> Int[np.ndarray, " n"]:
    """The first 8 bytes of each, as a model stores them."""
    return np.array(sorted(int.from_bytes(x[:8], "big", signed=True) for x in digests), np.int64)


def is_grey(pixels: np.ndarray) -> bool:
    """Whether an image has no colour, even if it is stored with three channels."""
    step = max(1, max(pixels.shape) // 64)
    return not np.ptp(pixels[::step, ::step], axis=-1).any()


@dataclass(frozen=True)
class ClassImages:
    """The distinct training images of one class."""

    samples: list[Sample]
    groups: Int[np.ndarray, " n"]
    """The number of each image's group of near-copies, from 0."""
    size: tuple[int, int]
    """The median height and width."""
    grey: bool | None
    """None if some are grey and some are not."""
    one_part: bool
    """Whether they all seem to show the same physical part."""
    blank: list[Sample]
    """Frames that show nothing, which are not among the samples."""


@dataclass(frozen=True)
class DatasetStats:
    """The training images of each class, and what they have in common."""

    classes: dict[str, ClassImages]
    white: int | None
    """The full scale of the 16-bit images, if there are any."""
    digest: str
    """Changes with any pixel or class, and not with the paths of the files."""
    digests: dict[Sample, bytes]
    """The `pixel_digest` of each image, in the order given."""
    qualities: dict[Sample, Quality]

    @property
    def sizes(self) -> dict[str, tuple[int, int]]:
        return {name: images.size for name, images in self.classes.items()}

    @property
    def usual_size(self) -> tuple[int, int]:
        """The image size of the class that has the most images."""
        return max(self.classes.values(), key=lambda images: len(images.samples)).size

    def names(self, samples: Iterable[Sample]) -> list[str]:
        """Each image's path or, if it is in memory, its index in the list."""
        indices = {sample: index for index, sample in enumerate(self.digests)}
        return [name_of(sample.image) or f"the image at index {indices[sample]}" for sample in samples]

    def learnt_digests(self, left_out: Iterable[Sample]) -> set[bytes]:
        """The digests of all images, except those in `left_out` and their copies."""
        return set(self.digests.values()) - {self.digests[sample] for sample in left_out}

    def pooled(self, name: str) -> "DatasetStats":
        """Merges several classes into one class of this name. A single class keeps its name."""
        if len(parts := list(self.classes.values())) == 1:
            return self
        starts = np.cumsum([0, *(part.groups.max() + 1 for part in parts[:-1])])
        together = ClassImages(
            samples=[sample for part in parts for sample in part.samples],
            groups=np.concatenate([start + part.groups for start, part in zip(starts, parts, strict=True)]),
            size=self.usual_size,
            grey=_agreed(part.grey for part in parts),
            one_part=all(part.one_part for part in parts),
            blank=[sample for part in parts for sample in part.blank],
        )
        return replace(self, classes={name: together})

    def require(self, count: int, exempt: Container[str] = ()) -> None:
        """Raises a UserError if a class that is not exempt has fewer than `count` different parts."""
        for name, images in self.classes.items():
            if (parts := images.groups.max() + 1) < count and name not in exempt:
                copies = "; the others are almost identical photos" if parts < len(images.samples) else ""
                raise UserError(
                    f"'{name}' needs at least {count} different good images, and has {parts}{copies}"
                )


class _Measure(NamedTuple):
    size: list[int]
    peak: int
    """The highest value of a 16-bit image, or -1."""
    digest: bytes
    grey: bool
    thumbnail: np.ndarray
    quality: list[float]


def _measure(sample: Sample) -> list[Any]:
    """A `_Measure`, as a list that hosts can send."""
    pixels = read_image(sample.image)
    peak = int(pixels.max()) if pixels.dtype == np.uint16 else -1
    # Of a colour image, green is nearest to its brightness.
    plane = Image.fromarray(pixels[..., pixels.shape[-1] // 2]).convert("F")
    small = plane.resize((_THUMBNAIL_SIDE,) * 2, Image.Resampling.LANCZOS, reducing_gap=4)
    thumbnail = (np.asarray(small) / (256 if peak >= 0 else 1)).astype(np.float16)
    return [
        list(pixels.shape[:2]),
        peak,
        pixel_digest(pixels),
        is_grey(pixels),
        thumbnail,
        list(measure_quality(pixels)),
    ]


def _agreed(values: Iterable[bool | None]) -> bool | None:
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None


def _class_images(name: str, measures: dict[Sample, _Measure], curated: bool) -> ClassImages:
    contrasts = np.array([measure.thumbnail.std(dtype=np.float32) for measure in measures.values()])
    is_blank = contrasts < (0 if curated else _BLANK * np.median(contrasts))
    blank = [sample for sample, flag in zip(measures, is_blank, strict=True) if flag]
    kept = {sample: measure for sample, measure in measures.items() if sample not in blank}
    if curated:
        copies = NearCopies(np.arange(len(kept)))
    else:
        copies = find_near_copies(np.stack([measure.thumbnail for measure in kept.values()]))
    if (parts := copies.groups.max() + 1) < len(kept):
        log.info(
            "%s: %d images show %d different parts; almost identical photos count as one",
            name,
            len(kept),
            parts,
        )
    height, width = np.median([measure.size for measure in kept.values()], axis=0)
    grey = _agreed(measure.grey for measure in kept.values())
    return ClassImages(list(kept), copies.groups, (int(height), int(width)), grey, copies.one_part, blank)


def dataset_stats(samples: list[Sample], *, curated: bool = False) -> DatasetStats:
    """Decodes every image, drops exact copies, sets blank frames aside, and groups near-copies.

    Args:
        curated: whether a benchmark's protocol decides the images, so that only exact copies are dropped.
    """
    measured = hosts.map_over_hosts(partial(prefetch, _measure), samples, block=256)
    rows = progress(measured, "checking", len(samples))
    measures = {sample: _Measure(*row) for sample, row in zip(samples, rows, strict=True)}
    classes, digest = {}, hashlib.sha256()
    for name, members in by_class(samples).items():
        distinct = {measures[sample].digest: sample for sample in members}
        if len(distinct) < len(members):
            log.warning("%s: leaving out %d exact copies of other images", name, len(members) - len(distinct))
        classes[name] = _class_images(
            name, {sample: measures[sample] for sample in distinct.values()}, curated
        )
        digest.update(ascii(name).encode() + b"".join(distinct))
    peak = max(measure.peak for measure in measures.values())
    qualities = {sample: Quality(*measure.quality) for sample, measure in measures.items()}
    digests = {sample: measure.digest for sample, measure in measures.items()}
    white = white_level(peak) if peak >= 0 else None
    return DatasetStats(classes, white, digest.hexdigest(), digests, qualities)
