"""Fits one class, or adds images to it, without touching any other."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from anomaly_jax.data.dataset_stats import ClassImages
from anomaly_jax.data.tiling import TileLayout
from anomaly_jax.models.base_model import ProductClass
from anomaly_jax.models.screening import screen
from anomaly_jax.models.terms import ExtraTerms
from anomaly_jax.ops.coreset import farthest_points
from rdcfa_jax.class_fit import ClassFit, image_scores
from rdcfa_jax.closed_form.cached_class import cached_class
from rdcfa_jax.closed_form.descriptor import FOLDS
from rdcfa_jax.closed_form.state import ClosedFormClass
from rdcfa_jax.features import Extractor

_PROTOTYPES = 64
_REFIT_SHARE = 0.08
"""Outliers that own more of a bank's rows than this have shaped it, so it is fitted again without them."""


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
    with cached_class(config, extractor, images, layout, folder=folder, known=known) as features:
        embeddings, banks = features.embeddings, features.fit_banks()
        patch_scores = features.cross_fitted_scores(banks)
        outlier, calibrates, close = screen(
            image_scores(patch_scores, config, layout.cleared)[0], groups, embeddings
        )
        outlier &= known is None
        left_out = groups[outlier].tolist()
        if max(np.isin(bank.rows.owners, left_out).mean() for bank in banks) > _REFIT_SHARE:
            banks = features.fit_banks(left_out=left_out)
            patch_scores = features.cross_fitted_scores(banks)
        descriptions = features.descriptions(terms, patch_scores)

    scores, levels = image_scores(patch_scores, config, layout.cleared)
    sources = features.sources[: max(len(descriptions), len(groups))]
    is_photo = np.arange(len(sources)) < len(groups)
    term_states, scores = terms.fit(
        descriptions,
        scores[sources],
        folds=groups[sources] % FOLDS,
        learnt=~outlier[sources],
        calibrates=calibrates[sources] & is_photo,
    )
    prototypes = _prototypes(features.class_embeddings[~outlier])
    prototypes = np.vstack([known.prototypes, prototypes]) if known else prototypes
    state = ClosedFormClass(
        [bank.state(left_out) for bank in banks], prototypes, features.finder, features.focus
    )
    return ClassFit(
        state=state,
        patch_scores=patch_scores,
        embeddings=embeddings,
        outlier=outlier,
        close=close & outlier,
        scores=scores,
        levels=levels[calibrates],
        terms=term_states,
        starts=features.starts,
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
    with cached_class(config, extractor, images, product.layout, known=product.state) as features:
        banks = [bank.state() for bank in features.fit_banks(cross_fit=False)]
        prototypes = np.vstack([product.state.prototypes, _prototypes(features.class_embeddings)])
        if terms.names:
            patch_scores = features.patch_scores(banks, photos)
            term_states = terms.extend(term_states, features.descriptions(terms, patch_scores))
    return replace(
        product, state=product.state._replace(banks=banks, prototypes=prototypes), terms=term_states
    )
