"""What fitting a class yields, by either recipe: its arrays, its extra terms and its calibration."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from ml_collections import ConfigDict

from anomaly_jax.data.images import resize_map
from anomaly_jax.data.tiling import InputSpec
from anomaly_jax.data.zoom import Window
from anomaly_jax.models import maps
from anomaly_jax.models.calibration import Calibration
from anomaly_jax.models.terms import Descriptions, ExtraTerms, TermInput, TermState, Values, thumbnail_of
from rdcfa_jax.closed_form.state import ClosedFormClass
from rdcfa_jax.feature_cache import ImageToRead
from rdcfa_jax.learned.state import LearnedClass
from rdcfa_jax.part import Part, PartFinder, find_part

MIN_IMAGES = 4


def image_scores(
    patch_scores: Float[np.ndarray, "n h w"], config: ConfigDict, ignored: np.ndarray | None
) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, " n"]]:
    """Each image's raw score, and the level of the pixels that make it."""
    scored = (maps.scored_map(x, config.map, 1.0, ignored) for x in patch_scores)
    scores, levels = np.array([(x.score, x.level) for x in scored], np.float64).reshape(-1, 2).T
    return scores, levels


def counted_patches(shape: tuple[int, ...], masks: Sequence[np.ndarray]) -> Float[np.ndarray, "h w"]:
    """1 for the patches that none of the ignore masks touches, and 0 for the others."""
    return np.all([np.ones(shape, bool), *(resize_map(mask, *shape) == 0 for mask in masks)], axis=0).astype(
        "f4"
    )


def part_of(
    config: ConfigDict, finder: PartFinder | None, grids: Sequence[Values], window: Window | None
) -> Part | None:
    """Where the part is, on the finest grid. None if the whole image counts."""
    if finder is None:
        return None
    grid = grids[config.background.grid]
    areas = window.areas((grid.shape[0], grid.shape[1])) if window else 1.0
    return find_part(finder, grid, shape=grids[0].shape[:2], margin=config.background.margin, areas=areas)


def describe_image(
    terms: ExtraTerms,
    input_spec: InputSpec,
    image: ImageToRead,
    grids: Sequence[Values],
    patch_scores: Float[np.ndarray, "h w"],
    part: Part | None = None,
) -> Descriptions:
    """What the extra terms need to know of a training image, at 16 bits."""
    [view] = input_spec.cut(image.read(), image.layout.untiled)
    counted = patch_scores * counted_patches(patch_scores.shape, image.layout.masks)
    described = terms.describe(TermInput(thumbnail_of(view), grids, counted, *part or ()))
    return {name: np.asarray(value, np.float16) for name, value in described.items()}


class ClassFit(NamedTuple):
    """One class's arrays, and what they make of the class's training images."""

    state: ClosedFormClass | LearnedClass
    patch_scores: Float[np.ndarray, "n h w"]
    embeddings: Float[np.ndarray, "n e"]
    outlier: Bool[np.ndarray, " n"]
    """Whether each image was left out."""
    close: Bool[np.ndarray, " n"]
    """Whether it was left out although it may be a good part."""
    scores: Float[np.ndarray, " calibrating"]
    """The raw scores of the images that calibrate. None of them owes anything to its own image."""
    levels: Float[np.ndarray, " calibrating"]
    """The levels of the pixels that make those scores."""
    terms: dict[str, TermState] = {}  # noqa: RUF012 (a checkpoint leaves an empty dict out)
    starts: Float[np.ndarray, "n 2"] | None = None
    """Where the window over each image's part starts, if the part is enlarged."""

    def calibrate(self, rate: float, one_part: bool) -> Calibration:
        return Calibration.fit(
            self.scores,
            self.levels,
            rate,
            one_part=one_part,
            robust=True,
            close_outliers=int(self.close.sum()),
        )
