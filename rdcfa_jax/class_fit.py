"""What fitting a class yields, by either recipe: its arrays, its extra terms and its calibration."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float
from ml_collections import ConfigDict

from anomaly_jax.data.dataset_stats import ClassImages
from anomaly_jax.data.feature_store import FeatureStore
from anomaly_jax.data.images import read_image
from anomaly_jax.data.tiling import InputSpec, TileLayout
from anomaly_jax.models import maps
from anomaly_jax.models.calibration import Calibration
from anomaly_jax.models.terms import Descriptions, ExtraTerms, TermInput, TermState, thumbnail_of
from anomaly_jax.parallel.prefetch import prefetch
from rdcfa_jax.closed_form.state import ClosedFormClass
from rdcfa_jax.feature_cache import cached
from rdcfa_jax.learned.state import LearnedClass

MIN_IMAGES = 4


def image_scores(
    patch_scores: Float[np.ndarray, "n h w"], config: ConfigDict, ignored: np.ndarray | None
) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, " n"]]:
    """Each image's raw score, and the level of the pixels that make it."""
    scored = (maps.scored_map(x, config.map, 1.0, ignored) for x in patch_scores)
    scores, levels = np.array([(x.score, x.level) for x in scored], np.float64).reshape(-1, 2).T
    return scores, levels


def describe_images(
    terms: ExtraTerms,
    input_spec: InputSpec,
    images: ClassImages,
    layout: TileLayout,
    store: FeatureStore,
    records: Sequence[int],
    patch_scores: Float[np.ndarray, "n h w"],
) -> list[Descriptions]:
    """What the extra terms need to know of each image, whose features are these records of the store."""

    def describe(index: int) -> Descriptions:
        [view] = input_spec.cut(read_image(images.samples[index].image), TileLayout(ignored=layout.ignored))
        grids = cached(store, records[index]).grids
        return jax.device_get(terms.describe(TermInput(thumbnail_of(view), grids, patch_scores[index])))

    return list(prefetch(describe, range(len(records)))) if terms.names else []


class ClassFit(NamedTuple):
    """One class's arrays, and what they make of the class's training images."""

    state: ClosedFormClass | LearnedClass
    patch_scores: Float[np.ndarray, "n h w"]
    embeddings: Float[np.ndarray, "n e"]
    outlier: Bool[np.ndarray, " n"]
    """Whether each image was left out."""
    scores: Float[np.ndarray, " calibrating"]
    """The raw scores of the images that calibrate. None of them owes anything to its own image."""
    levels: Float[np.ndarray, " calibrating"]
    """The levels of the pixels that make those scores."""
    terms: dict[str, TermState] = {}  # noqa: RUF012 (a checkpoint leaves an empty dict out)

    def calibrate(self, rate: float, one_part: bool) -> Calibration:
        return Calibration.fit(self.scores, self.levels, rate, one_part=one_part, robust=True)
