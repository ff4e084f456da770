"""The verdict on one image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from anomaly_jax.data.images import resize_map
from anomaly_jax.errors import UserError

UNKNOWN = "unknown"
"""The type of a defect that is like none that was taught."""
CERTAIN = 2
"""What a fixed check rejects, such as a bad picture, scores at least this many times the threshold."""
_FRINGE = 0.2
_FAINT = 0.3
"""How far down from its peak to the median a defect is outlined, if no pixel passes the threshold."""
_MOST_AREA = 0.2
"""The share of an image that is never a speck, whether it is one region or many."""


class Region(NamedTuple):
    """A connected defect, in the image's own pixels."""

    box: tuple[int, int, int, int]
    """Left, top, right and bottom; the last two are exclusive."""
    area: int
    score: float
    """The highest value of the map in it."""
    defect_type: str = UNKNOWN

    def as_dict(self) -> dict[str, object]:
        return self._replace(score=round(self.score, 4))._asdict()


def check_finite(values: np.ndarray | float, path: str | None) -> None:
    """A score of NaN exceeds no threshold, so it would pass as good."""
    if not np.isfinite(values).all():
        raise UserError(f"{path or 'an input in memory'}: the model gave it a score that is not finite")


def label_regions(mask: np.ndarray) -> tuple[np.ndarray, int]:
    """Numbers the regions of a mask from 1. Pixels that touch at a corner are connected."""
    from scipy import ndimage  # slow to import

    return ndimage.label(mask, np.ones((3, 3)))


def segment(anomaly_map: np.ndarray, level: float) -> np.ndarray:
    """The pixels above `level`, without the fringe of each region.

    A glaring defect lifts the scores far around it, so a pixel must also rise a share of the way from
    `level` to its region's peak.
    """
    above = anomaly_map > level
    labels, count = label_regions(above)
    peaks = np.zeros(count + 1, np.float32)
    values = anomaly_map[above]
    owners = labels[above]
    np.maximum.at(peaks, owners, values)
    above[above] = values >= level + _FRINGE * (peaks[owners] - level)
    return above


def check_min_area(min_area: float, size: tuple[int, int]) -> None:
    """Refuses a smallest defect that would let nearly any defect pass in an image of this size."""
    if not 0 <= min_area <= _MOST_AREA * size[0] * size[1]:
        raise UserError(
            f"min_defect_area is {min_area:g}, but must lie from 0 to {_MOST_AREA:.0%} of the image, "
            f"which is {int(_MOST_AREA * size[0] * size[1])} pixels at {size[1]}×{size[0]}"
        )


def drop_small_regions(anomaly_map: np.ndarray, level: float, min_area: float) -> np.ndarray:
    """Lowers each region of `segment` with fewer than `min_area` pixels, and its fringe, to below `level`.

    Nothing is lowered if the regions together cover much of the image, as those of a black frame do.
    """
    cores, _ = label_regions(segment(anomaly_map, level))
    large = (np.bincount(cores.ravel()) >= min_area)[cores] & (cores > 0)
    labels, _ = label_regions(anomaly_map > level)
    small = (labels > 0) & ~np.isin(labels, labels[large])
    if small.mean() > _MOST_AREA:
        return anomaly_map
    return np.where(small, np.float32(0.999 * level), anomaly_map)


@dataclass(frozen=True, eq=False)
class Prediction:
    """Scores are on a scale where 1 is a typical good image of the class.

    The arrays in the image's own pixels are made on first use, since they can be large.
    """

    score: float
    threshold: float
    pixel_threshold: float
    class_name: str
    size: tuple[int, int]
    """The height and width of the upright image."""
    map_source: np.ndarray | Callable[[], ArrayLike] = field(repr=False)
    """The coarse map, or a function that makes it."""
    path: str | None = None
    nearest_normal: Path | None = None
    """A thumbnail of the most similar good image, if the model has its run's examples."""
    terms: dict[str, float] = field(default_factory=dict)
    """The value of each term of the score."""
    reconstruction: np.ndarray | None = field(default=None, repr=False)
    """What an autoencoder made of its input: pixels at the model's resolution, or a vector of features."""
    part: np.ndarray | None = field(default=None, repr=False)
    """A coarse map that is 1 on the part and 0 on its background. None if the whole image counts."""
    warning: str = ""
    """How the image's format differs from that of the training images, which may be why it scores so."""
    type_map: np.ndarray | None = field(default=None, repr=False)
    """For each pixel of the coarse map, an index into `type_names`, or -1. None if nothing was taught."""
    type_names: Sequence[str] = field(default=(), repr=False)
    model_id: str = ""

    @property
    def anomalous(self) -> bool:
        return self.score > self.threshold

    @property
    def defect_type(self) -> str:
        """The taught type of the worst defect, or "unknown". It is empty for a good image."""
        if not self.anomalous:
            return ""
        return UNKNOWN if self.type_map is None else self._type_of(self.coarse_map.argmax())

    def _type_of(self, coarse_pixel: np.integer) -> str:
        index = -1 if self.type_map is None else self.type_map.flat[coarse_pixel]
        return self.type_names[index] if index >= 0 else UNKNOWN

    def _type_at(self, row: int, column: int) -> str:
        """At a pixel of the image."""
        shape = self.coarse_map.shape
        place = ((np.array([row, column]) + 0.5) * shape / self.size).astype(int)
        return self._type_of(np.ravel_multi_index(tuple(place), shape))

    @cached_property
    def coarse_map(self) -> np.ndarray:
        """The anomaly map at the model's own resolution."""
        return np.asarray(self.map_source() if callable(self.map_source) else self.map_source)

    @cached_property
    def anomaly_map(self) -> np.ndarray:
        """How unusual each pixel is."""
        return resize_map(self.coarse_map, *self.size)

    @cached_property
    def mask(self) -> np.ndarray:
        """The defective pixels: some if the image is anomalous, and none if it is good."""
        if not self.anomalous:
            return np.zeros(self.size, bool)
        peak = self.anomaly_map.max()
        if peak > self.pixel_threshold:
            return segment(self.anomaly_map, self.pixel_threshold)
        # A wide, faint defect can alarm although no single pixel does.
        return self.anomaly_map >= peak - _FAINT * (peak - np.median(self.anomaly_map))

    @cached_property
    def regions(self) -> list[Region]:
        """The connected parts of the mask, the worst first."""
        if not self.anomalous:
            return []
        from scipy import ndimage  # slow to import

        labels, regions = label_regions(self.mask)[0], []
        for number, (rows, columns) in enumerate(ndimage.find_objects(labels), start=1):
            inside = labels[rows, columns] == number
            values = np.where(inside, self.anomaly_map[rows, columns], -np.inf)
            row, column = divmod(int(values.argmax()), values.shape[1])
            box = columns.start, rows.start, columns.stop, rows.stop
            defect_type = self._type_at(rows.start + row, columns.start + column)
            regions.append(Region(box, int(inside.sum()), float(values.max()), defect_type))
        return sorted(regions, key=lambda region: -region.score)
