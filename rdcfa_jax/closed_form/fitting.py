"""Fits one class, or adds images to it, without touching any other."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from anomaly_jax.data.dataset_stats import ClassImages
from anomaly_jax.data.feature_store import FeatureStore
from anomaly_jax.data.images import read_image
from anomaly_jax.data.tiling import TileLayout
from anomaly_jax.models.base_model import ProductClass
from anomaly_jax.models.screening import screen
from anomaly_jax.models.terms import ExtraTerms
from anomaly_jax.ops.coreset import farthest_points
from anomaly_jax.ops.precision import resolve_precision
from anomaly_jax.parallel import devices
from anomaly_jax.system.progress import progress
from rdcfa_jax.class_fit import ClassFit, describe_images, image_scores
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


def _shifted(pixels: np.ndarray, reach: np.ndarray, seed: Sequence[int]) -> np.ndarray:
    """Moved by up to `reach` of its height and width. What comes into view is unknown, so it varies."""
    random = np.random.default_rng(seed)
    y, x = np.rint(random.uniform(-reach, reach) * pixels.shape[:2]).astype(int)
    margins = (max(y, 0), max(-y, 0)), (max(x, 0), max(-x, 0)), (0, 0)
    padded = np.pad(pixels, margins, random.choice(["edge", "reflect"]))
    return padded[margins[0][1] :, margins[1][1] :][: pixels.shape[0], : pixels.shape[1]]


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
        return [np.asarray(head.scorer(self.name)(cached(self.store, index).grids)) for index in photos]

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
    config: ConfigDict, images: ClassImages, layout: TileLayout
) -> tuple[list[ImageToRead], list[int]]:
    """The photos and then some shifted copies, and the index of the photo that each one is from."""
    count = len(images.samples)
    copies = max(count // 3, min(2 * count, _FEWEST_COPIES)) if config.view.jitter else 0
    sources = [*range(count), *(copy * count // copies for copy in range(copies))]

    def read(record: int) -> np.ndarray:
        pixels = read_image(images.samples[sources[record]].image)
        reach = config.view.jitter / np.array(layout.tiles)
        return pixels if record < count else _shifted(pixels, reach, (config.seed, record))

    return [ImageToRead(partial(read, record), layout) for record in range(len(sources))], sources


@contextmanager
def _cached_class(
    config: ConfigDict, extractor: Extractor, images: ClassImages, layout: TileLayout, folder: Path | None
) -> Iterator[_CachedClass]:
    to_read, sources = _images_to_read(config, images, layout)
    # More tiles show more that is normal, but the search grows with both the rows and the patches.
    rows = round(config.bank.rows * math.sqrt(math.prod(layout.tiles)))
    with cache_features(feature_records(extractor, to_read), len(to_read), folder) as store:
        name, groups = images.samples[0].class_name, images.groups[sources]
        yield _CachedClass(config, name, store, groups, len(images.samples), rows)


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
    groups, photos = images.groups, range(len(images.samples))
    with _cached_class(config, extractor, images, layout, folder) as features:
        embeddings, banks = features.embeddings(), features.fit_banks(known=known)
        patch_scores = features.cross_fitted_scores(banks)
        outlier, calibrates = screen(
            image_scores(patch_scores, config, layout.ignored)[0], groups, embeddings
        )
        outlier &= known is None
        left_out = groups[outlier].tolist()
        if max(np.isin(bank.rows.owners, left_out).mean() for bank in banks) > _REFIT_SHARE:
            banks = features.fit_banks(left_out=left_out)
            patch_scores = features.cross_fitted_scores(banks)
        spec, store = extractor.input_spec, features.store
        descriptions = describe_images(terms, spec, images, layout, store, photos, patch_scores)

    scores, levels = image_scores(patch_scores, config, layout.ignored)
    term_states, scores = terms.fit(
        descriptions,
        scores,
        folds=groups % FOLDS,
        learnt=~outlier,
        calibrates=calibrates,
        ignored=layout.masks,
    )
    prototypes = _prototypes(embeddings[~outlier])
    state = ClosedFormClass(
        [bank.state(left_out) for bank in banks],
        np.vstack([known.prototypes, prototypes]) if known else prototypes,
    )
    return ClassFit(state, patch_scores, embeddings, outlier, scores, levels[calibrates], term_states)


def add_images(
    config: ConfigDict,
    extractor: Extractor,
    terms: ExtraTerms,
    images: ClassImages,
    product: ProductClass[ClosedFormClass],
) -> ProductClass[ClosedFormClass]:
    """The class with more good images, and with the threshold that it had."""
    photos, term_states = range(len(images.samples)), product.terms
    with _cached_class(config, extractor, images, product.layout, None) as features:
        banks = [bank.state() for bank in features.fit_banks(known=product.state, cross_fit=False)]
        prototypes = np.vstack([product.state.prototypes, _prototypes(features.embeddings())])
        if terms.names:
            patch_scores, spec = np.stack(features.patch_scores(banks, photos)), extractor.input_spec
            descriptions = describe_images(
                terms, spec, images, product.layout, features.store, photos, patch_scores
            )
            term_states = terms.extend(term_states, descriptions)
    return replace(product, state=ClosedFormClass(banks, prototypes), terms=term_states)
