"""Fits one class, or adds images to it, without touching any other."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from anomaly_jax.config import require
from anomaly_jax.data.dataset_stats import ClassImages
from anomaly_jax.data.feature_store import FeatureStore
from anomaly_jax.data.images import read_image
from anomaly_jax.data.tiling import InputSpec, TileLayout
from anomaly_jax.models.base_model import ProductClass
from anomaly_jax.models.screening import screen
from anomaly_jax.models.terms import Descriptions, ExtraTerms
from anomaly_jax.ops.coreset import farthest_points
from anomaly_jax.ops.precision import resolve_precision
from anomaly_jax.parallel import devices
from anomaly_jax.parallel.prefetch import prefetch
from anomaly_jax.system.progress import progress
from rdcfa_jax import part
from rdcfa_jax.class_fit import ClassFit, describe_image, image_scores, part_of
from rdcfa_jax.closed_form.bank import Bank
from rdcfa_jax.closed_form.descriptor import FOLDS
from rdcfa_jax.closed_form.head import ClosedFormHead
from rdcfa_jax.closed_form.state import BankState, ClosedFormClass
from rdcfa_jax.feature_cache import ImageToRead, cache_features, cached, feature_records
from rdcfa_jax.features import Extractor

_PROTOTYPES = 64
_FEWEST_COPIES = 32
_REFIT_SHARE = 0.08
"""Outliers that own more of a bank's rows than this have shaped it, so it is fitted again without them."""


def _shifted(pixels: np.ndarray, reach: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Moved by up to `reach` of its height and width. What comes into view is unknown, so it varies."""
    y, x = np.rint(random.uniform(-reach, reach) * pixels.shape[:2]).astype(int)
    margins = (max(y, 0), max(-y, 0)), (max(x, 0), max(-x, 0)), (0, 0)
    padded = np.pad(pixels, margins, random.choice(["edge", "reflect"]))
    return padded[margins[0][1] :, margins[1][1] :][: pixels.shape[0], : pixels.shape[1]]


def _lit(pixels: np.ndarray, change: float, white: int | None, random: np.random.Generator) -> np.ndarray:
    """With up to this share more or less light, which the camera clips at its white."""
    top = (
        max(white or 0, int(pixels.max()))
        if white and pixels.dtype == np.uint16
        else np.iinfo(pixels.dtype).max
    )
    levels = np.arange(top + 1) * (1 + random.uniform(-change, change))
    return np.rint(levels).clip(0, top).astype(pixels.dtype)[pixels]


@dataclass(frozen=True)
class _CachedClass:
    """The features of a class's photos, followed by those of their shifted copies."""

    config: ConfigDict
    name: str
    store: FeatureStore
    groups: np.ndarray
    """Each record's group of near-copies. A group's fold is its number modulo `FOLDS`."""
    photos: int
    rows: int
    """Of each bank."""
    to_read: list[ImageToRead]
    sources: np.ndarray
    """The photo that each record is from."""
    finder: part.PartFinder | None

    def _grids(self, level: int, records: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        return ((self.groups[record], self.store[record][level]) for record in records)

    def embeddings(self) -> np.ndarray:
        return np.stack([cached(self.store, index).embedding for index in range(self.photos)])

    def fit_banks(
        self, *, left_out: Sequence[int] = (), known: ClosedFormClass | None = None, cross_fit: bool = True
    ) -> list[Bank]:
        """A bank for each grid of features, from all groups but those `left_out`."""
        records = np.flatnonzero(~np.isin(self.groups, left_out))
        photos, copies = records[records < self.photos], records[records >= self.photos]
        levels = range(len(self.store.shapes) - 1)
        return [
            Bank.fit(
                partial(self._grids, level, photos),
                partial(self._grids, level, copies) if len(copies) else None,
                len(photos),
                rows=self.rows,
                shrinkage=self.config.descriptor.shrinkage,
                seed=self.config.seed,
                dtype=resolve_precision(self.config.precision),
                known=known.banks[level] if known else None,
                cross_fit=cross_fit,
            )
            for level in progress(levels, f"memory banks of {self.name}", unit="bank")
        ]

    def patch_scores(self, banks: list[BankState], photos: Sequence[int]) -> list[np.ndarray]:
        head = ClosedFormHead(self.config, {self.name: ClosedFormClass(banks, np.zeros((0, 0)))})
        results = []
        for index in photos:
            grids = cached(self.store, index).grids
            scores, found = head.scorer(self.name)(grids), part_of(self.config, self.finder, grids)
            results.append(np.asarray(scores if found is None else part.without_specks(scores, found)))
        return results

    def descriptions(
        self, terms: ExtraTerms, input_spec: InputSpec, patch_scores: np.ndarray
    ) -> list[Descriptions]:
        """For the extra terms, of every record. A copy has the patch scores of its photo."""

        def describe(record: int) -> Descriptions:
            grids, scores = cached(self.store, record).grids, patch_scores[self.sources[record]]
            found = part_of(self.config, self.finder, grids)
            return describe_image(terms, input_spec, self.to_read[record], grids, scores, found)

        return list(prefetch(describe, range(len(self.to_read)))) if terms.names else []

    def cross_fitted_scores(self, banks: list[Bank]) -> np.ndarray:
        """The scores of each photo's patches, from banks without its fold."""
        scores = np.empty((self.photos, *self.store.shapes[0][:2]), np.float32)
        folds = self.groups[: self.photos] % FOLDS

        def score(fold: int) -> None:
            members = np.flatnonzero(folds == fold).tolist()
            scores[members] = self.patch_scores([bank.without(fold) for bank in banks], members)

        used = np.unique(folds).tolist()
        list(progress(devices.map_over_devices(score, used), f"calibrating {self.name}", len(used), "fold"))
        return scores


def _images_to_read(
    config: ConfigDict, images: ClassImages, layout: TileLayout, white: int | None
) -> tuple[list[ImageToRead], list[int]]:
    """The photos and then some shifted copies, and the index of the photo that each one is from."""
    count = len(images.samples)
    copies = max(count // 3, min(2 * count, _FEWEST_COPIES)) if config.view.jitter else 0
    sources = [*range(count), *(copy * count // copies for copy in range(copies))]

    def read(record: int) -> np.ndarray:
        pixels = read_image(images.samples[sources[record]].image)
        reach = config.view.jitter / np.array(layout.tiles)
        if record < count:
            return pixels
        random = np.random.default_rng((config.seed, record))
        return _lit(_shifted(pixels, reach, random), config.view.light, white, random)

    return [ImageToRead(partial(read, record), layout) for record in range(len(sources))], sources


def _fit_finder(config: ConfigDict, store: FeatureStore, photos: int) -> part.PartFinder | None:
    if config.background.counts:
        return None
    require(
        config.background.grid < len(store.shapes) - 1, "background.grid is not one of the grids of features"
    )
    some = np.unique(np.linspace(0, photos - 1, part.IMAGES).round().astype(int))
    return part.fit_part_finder(
        np.stack([store[index][config.background.grid] for index in some], dtype="f4")
    )


@contextmanager
def _cached_class(
    config: ConfigDict,
    extractor: Extractor,
    images: ClassImages,
    layout: TileLayout,
    folder: Path | None,
    known: ClosedFormClass | None,
) -> Iterator[_CachedClass]:
    to_read, sources = _images_to_read(config, images, layout, extractor.input_spec.white)
    # More tiles show more that is normal, but the search grows with both the rows and the patches.
    rows = round(config.bank.rows * math.sqrt(math.prod(layout.tiles)))
    with cache_features(feature_records(extractor, to_read), len(to_read), folder) as store:
        name, groups = images.samples[0].class_name, images.groups[sources]
        count = len(images.samples)
        finder = known.part if known else _fit_finder(config, store, count)
        yield _CachedClass(config, name, store, groups, count, rows, to_read, np.array(sources), finder)


def _prototypes(embeddings: np.ndarray) -> np.ndarray:
    return embeddings[farthest_points(embeddings, _PROTOTYPES)]


def fit_class(
    config: ConfigDict,
    extractor: Extractor,
    terms: ExtraTerms,
    images: ClassImages,
    layout: TileLayout,
    *,
    folder: Path | None = None,
    known: ClosedFormClass | None = None,
) -> ClassFit:
    """A bank for each grid of features, and every image's scores from banks fitted without its fold.

    Args:
        folder: where to keep the features meanwhile.
        known: the class's arrays so far, if these images are added to it. Such images are unusual by
            nature, so none is left out of the bank.
    """
    groups = images.groups
    with _cached_class(config, extractor, images, layout, folder, known) as features:
        embeddings, banks = features.embeddings(), features.fit_banks(known=known)
        patch_scores = features.cross_fitted_scores(banks)
        outlier, calibrates, close = screen(
            image_scores(patch_scores, config, layout.ignored)[0], groups, embeddings
        )
        outlier &= known is None
        left_out = groups[outlier].tolist()
        if max(np.isin(bank.rows.owners, left_out).mean() for bank in banks) > _REFIT_SHARE:
            banks = features.fit_banks(left_out=left_out)
            patch_scores = features.cross_fitted_scores(banks)
        descriptions = features.descriptions(terms, extractor.input_spec, patch_scores)

    scores, levels = image_scores(patch_scores, config, layout.ignored)
    sources, is_photo = features.sources, np.arange(len(features.sources)) < len(groups)
    term_states, scores = terms.fit(
        descriptions,
        scores[sources],
        folds=features.groups % FOLDS,
        learnt=~outlier[sources],
        calibrates=calibrates[sources] & is_photo,
    )
    prototypes = _prototypes(embeddings[~outlier])
    prototypes = np.vstack([known.prototypes, prototypes]) if known else prototypes
    state = ClosedFormClass([bank.state(left_out) for bank in banks], prototypes, features.finder)
    return ClassFit(
        state, patch_scores, embeddings, outlier, close & outlier, scores, levels[calibrates], term_states
    )


def add_images(
    config: ConfigDict,
    extractor: Extractor,
    terms: ExtraTerms,
    images: ClassImages,
    product: ProductClass[ClosedFormClass],
) -> ProductClass[ClosedFormClass]:
    """The class with more good images, and with the threshold that it had."""
    photos, term_states = range(len(images.samples)), product.terms
    with _cached_class(config, extractor, images, product.layout, None, product.state) as features:
        banks = [bank.state() for bank in features.fit_banks(known=product.state, cross_fit=False)]
        prototypes = np.vstack([product.state.prototypes, _prototypes(features.embeddings())])
        if terms.names:
            patch_scores = np.stack(features.patch_scores(banks, photos))
            term_states = terms.extend(
                term_states, features.descriptions(terms, extractor.input_spec, patch_scores)
            )
    return replace(
        product, state=product.state._replace(banks=banks, prototypes=prototypes), terms=term_states
    )
