"""A trained RD-CFA model."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Protocol, Self, TypeVar, cast

import numpy as np
from flax import traverse_util
from jax.tree_util import Partial
from jaxtyping import Float

from anomaly_jax.backbones import Weights
from anomaly_jax.data.ignore_masks import check_together, read_ignore_masks
from anomaly_jax.data.images import ImageSource
from anomaly_jax.data.sources import Data, read_dataset
from anomaly_jax.data.tiling import TileLayout
from anomaly_jax.errors import UserError
from anomaly_jax.export.exportable import ExportableDetector
from anomaly_jax.models import maps
from anomaly_jax.models.detector import EncodedImage, ScoringFn
from anomaly_jax.models.prediction import check_min_area, drop_small_regions
from anomaly_jax.models.state import ArrayTree
from anomaly_jax.models.terms import ImageScore, TermInput, TermState, Values, thumbnail_of
from anomaly_jax.parallel import devices
from anomaly_jax.report.gallery import Gallery
from anomaly_jax.report.page import Report
from anomaly_jax.report.score_histogram import ScoreHistogram
from rdcfa_jax.class_fit import counted_patches, part_of
from rdcfa_jax.closed_form.head import ClosedFormHead
from rdcfa_jax.closed_form.state import ClosedFormClass
from rdcfa_jax.extension import extend
from rdcfa_jax.features import Extractor, Features
from rdcfa_jax.learned.head import LearnedHead
from rdcfa_jax.learned.state import LearnedClass, LearnedShared
from rdcfa_jax.part import PartFinder, without_specks
from rdcfa_jax.settings import SCHEMA

T = TypeVar("T")

PATCH = "patch"
"""The name of RD-CFA's own term: how far the worst patches are from the memory bank."""


class State(NamedTuple):
    """What the classes share."""

    backbones: dict[str, Weights]
    """The parameters of each branch of `config.features`."""
    head: LearnedShared | None = None
    """None if each class has a descriptor of its own."""


class Head(Protocol):
    """The descriptor, discriminator and bank, however they were fitted, as pure functions of one image."""

    def recogniser(self) -> Partial:
        """From its features to the index of its class."""

    def scorer(self, name: str) -> Partial:
        """From its grids to how far each patch is from the normal ones of a class."""


class Model(ExportableDetector[State, ClosedFormClass | LearnedClass, Features]):
    """Recognises an image's class, then compares its patches with that class's memory bank."""

    schema = SCHEMA
    state_type = State
    class_state_type = ClosedFormClass | LearnedClass

    @classmethod
    def migrate(cls, arrays: ArrayTree, format_version: int) -> ArrayTree:
        if format_version > 1:
            return arrays
        flat = traverse_util.flatten_dict(arrays, sep="/")
        renamed = {name.replace("/block/", "/bank/"): array for name, array in flat.items()}
        return traverse_util.unflatten_dict(renamed, sep="/")

    @property
    def base_terms(self) -> dict[str, float]:
        return {PATCH: 1.0}

    @cached_property
    def extractor(self) -> Extractor:
        return Extractor(self.config, self.input_spec, self.state.backbones)

    @cached_property
    def head(self) -> Head:
        states = {name: product.state for name, product in self.classes.items()}
        if self.state.head is None:
            return ClosedFormHead(self.config, cast(dict[str, ClosedFormClass], states))
        learned = cast(dict[str, LearnedClass], states)
        return LearnedHead(self.config, self.state.head, learned, self.extractor.widths)

    @property
    def batch_size(self) -> int:
        return self.extractor.batch_size

    def _map(self, function: Partial, items: list[T]) -> list[Values]:
        """In a batch of one fixed size, so that nothing is compiled twice."""
        padding = 0 if devices.is_traced(items) else self.batch_size - len(items)
        return devices.map_batched(function, items + items[:1] * padding)[: len(items)]

    def encode(self, views: Sequence[Values], *, alone: bool) -> list[Features]:
        return list(self.extractor(views))

    def classify(self, encodings: list[Features]) -> Sequence[int | Values]:
        if len(self.classes) == 1:
            return super().classify(encodings)
        return self._map(self.head.recogniser(), encodings)

    def patch_term(
        self, name: str, patch_scores: Float[Values, "h w"], embedding: Values, ignored: Sequence[np.ndarray]
    ) -> ImageScore:
        """From the distances of an image's patches to its base score."""
        scored = maps.scored_map(
            patch_scores, self.config.map, self.classes[name].calibration.scale, *ignored
        )
        return ImageScore(scored.score, {PATCH: scored.score}, scored.values, embedding)

    @cached_property
    def _on_device(self) -> Callable[[str], tuple[PartFinder | None, dict[str, TermState]]]:
        """A class's part finder and extra terms."""

        def arrays(name: str) -> tuple[PartFinder | None, dict[str, TermState]]:
            state, terms = self.classes[name].state, self.classes[name].terms
            return state.part if isinstance(state, ClosedFormClass) else None, terms

        return devices.per_device(arrays)

    def _features(self, image: EncodedImage[Features], layout: TileLayout) -> Features:
        """The features of the image as its class cuts and masks it."""
        if layout.is_plain:
            return image.encoding
        return self.extractor.joined(image.encoding, self.extractor(image.cut(layout)), layout)

    def _score(
        self, name: str, images: list[EncodedImage[Features]], mask: np.ndarray | None
    ) -> list[ImageScore]:
        """`mask` ignores more than the class's own mask does."""
        product, (finder, term_states), results = self.classes[name], self._on_device(name), []
        layout = product.layout
        masks = layout.masks if mask is None else [*layout.masks, mask]
        features = [self._features(image, layout) for image in images]
        distances = self._map(self.head.scorer(name), [grids for grids, _ in features])
        for image, (grids, embedding), patch_scores in zip(images, features, distances, strict=True):
            if (part := part_of(self.config, finder, grids)) is not None:
                patch_scores = without_specks(patch_scores, part)
            scored = self.patch_term(name, patch_scores, embedding, masks)._replace(part=part)
            if self.extra_terms.names:
                view = (
                    image.view if layout.ignored is None else image.cut(TileLayout(ignored=layout.ignored))[0]
                )
                counted = counted_patches(patch_scores.shape, masks)
                seen = TermInput(thumbnail_of(view), grids, patch_scores * counted, part)
                # What the class's own mask hides was painted over, so the terms have never seen it.
                counts = None if mask is None else counted_patches(patch_scores.shape, [mask])
                scale = product.calibration.scale
                scored = self.extra_terms.combine(scored, term_states, seen, scale=scale, counts=counts)
            results.append(scored)
        return results

    @cached_property
    def _region_levels(self) -> dict[str, float]:
        """Regions are measured at the pixel threshold of training, so that `calibrate` changes no score."""
        rate = self.config.false_alarm_rate
        return {name: own.at_rate(rate).pixel_threshold for name, own in self.calibrations.items()}

    def _without_small_regions(
        self, name: str, scored: ImageScore, min_area: float, size: tuple[int, int]
    ) -> ImageScore:
        if devices.is_traced(scored.score):
            raise UserError("this model has a min_defect_area, and ONNX has no operator that finds regions")
        check_min_area(min_area, size)
        whole = np.asarray(scored.anomaly_map)
        values = drop_small_regions(whole, self._region_levels[name], min_area * whole.size / math.prod(size))
        if values.max() == whole.max():
            # The worst place is no small region, and an extra term may rightly stand above the map.
            return scored._replace(anomaly_map=values)
        terms = {term: np.minimum(value, values.max()) for term, value in scored.terms.items()}
        return scored._replace(score=np.minimum(scored.score, values.max()), terms=terms, anomaly_map=values)

    def scoring_fn(
        self, *, ignore_mask: ImageSource | None = None, min_defect_area: float | None = None
    ) -> ScoringFn[Features]:
        """The function that scores encoded images, with the options of `predict`.

        Args:
            ignore_mask: more regions to ignore, besides the model's own.
            min_defect_area: replaces the model's smallest defect, in the image's own pixels.
        """
        given = read_ignore_masks(ignore_mask, self.classes)
        for name, mask in given.items():
            check_together(name, mask, self.classes[name].layout.ignored)
        min_area = self.config.min_defect_area if min_defect_area is None else min_defect_area

        def score(name: str, images: list[EncodedImage[Features]]) -> list[ImageScore]:
            results = self._score(name, images, given.get(name))
            if not min_area:
                return results
            pairs = zip(results, images, strict=True)
            return [
                self._without_small_regions(name, scored, min_area, image.size) for scored, image in pairs
            ]

        return score

    def extend(
        self,
        data: Data,
        labels: Iterable[object] | None = None,
        *,
        report: str | os.PathLike[str] | None = None,
    ) -> Self:
        """Adds good images or new classes. It does not read the old images.

        Each image's score is logged first, because a defect among them would pass from now on.

        Args:
            data: a folder, or good images. Images without a class join the ones that they are
                recognised as.
            labels: the class of each image in a list. A name that is not known makes a new class.
            report: an HTML file to write, which shows what is now taken for good.

        Returns:
            A new model. Its other classes are unchanged.
        """
        if self.config.descriptor.fit != "closed_form":
            raise UserError(
                "this model cannot be extended, because one descriptor was trained for all its classes; "
                "train it again with the new images, or use the inspection config"
            )
        gallery = Gallery(self.input_spec.white)
        model = extend(self, self.extractor, read_dataset(data, labels), gallery)
        if report:
            note = "If a picture below shows a defect, remove that image, and extend the earlier model again."
            Report(model.calibrations, gallery.figures(), ScoreHistogram(), note=note).write_to(Path(report))
        return model
