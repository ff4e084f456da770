"""A trained RD-CFA model."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar, cast

import jax
import numpy as np
from flax import traverse_util
from jax.tree_util import Partial
from jaxtyping import Float

from anomaly_jax.backbones import Weights
from anomaly_jax.data.ignore_masks import check_together, read_ignore_masks
from anomaly_jax.data.images import ImageSource, read_image
from anomaly_jax.data.lessons import LessonData, read_lesson
from anomaly_jax.data.sources import Data, read_dataset
from anomaly_jax.data.tiling import WHOLE, TileLayout
from anomaly_jax.errors import UserError
from anomaly_jax.export.exportable import ExportableDetector
from anomaly_jax.models import maps
from anomaly_jax.models.detector import EncodedImage, ScoringFn
from anomaly_jax.models.maps import Ignored
from anomaly_jax.models.prediction import check_min_area, drop_small_regions
from anomaly_jax.models.state import ArrayTree
from anomaly_jax.models.terms import ImageScore, TermInput, TermState, Values, thumbnail_of
from anomaly_jax.ops.precision import resolve_precision
from anomaly_jax.parallel import devices
from anomaly_jax.report.gallery import Gallery
from anomaly_jax.report.page import About, Report
from anomaly_jax.report.score_histogram import ScoreHistogram
from rdcfa_jax.class_fit import counted_patches, part_of
from rdcfa_jax.closed_form.head import ClosedFormHead
from rdcfa_jax.closed_form.state import ClosedFormClass
from rdcfa_jax.extension import extend
from rdcfa_jax.features import Extractor, Features
from rdcfa_jax.focus import Focus
from rdcfa_jax.framing import follow_part, in_the_frame, visible_size
from rdcfa_jax.learned.head import LearnedHead
from rdcfa_jax.learned.state import LearnedClass, LearnedShared
from rdcfa_jax.part import PartFinder, without_specks
from rdcfa_jax.settings import SCHEMA
from rdcfa_jax.taught.head import TAUGHT, TaughtTerm, likeliest_types, with_taught_term
from rdcfa_jax.taught.look import Look
from rdcfa_jax.taught.teaching import teach

T = TypeVar("T")

PATCH = "patch"
"""The name of RD-CFA's own term: how far the worst patches are from the memory bank."""
_MASK_SHAPE = 256, 256


class State(NamedTuple):
    """What the classes share."""

    backbones: dict[str, Weights]
    """The parameters of each branch of `config.features`."""
    head: LearnedShared | None = None
    """None if each class has a descriptor of its own."""


class Framed(NamedTuple):
    """An image as its class cuts, masks and enlarges it."""

    features: Features
    view: Float[Values, "h w 3"]
    """Its first tile."""
    start: Float[Values, " 2"]
    """Of the window over its part."""


class Encoding(NamedTuple):
    first_look: Features | None = None
    """None if there is no class to recognise, and no part to follow."""
    framed: Framed | None = None
    """Only if `before_choice` has computed it."""


def _views(image: EncodedImage[Encoding], layout: TileLayout) -> Sequence[Values]:
    return [image.view] if layout.is_plain else image.cut(layout)


class Head(Protocol):
    """The descriptor, discriminator and bank, however they were fitted, as pure functions of one image."""

    def recogniser(self) -> Partial:
        """From its features to the index of its class."""

    def scorer(self, name: str) -> Partial:
        """From its grids to how far each patch is from the normal ones of a class."""


class Model(ExportableDetector[State, ClosedFormClass | LearnedClass, Encoding]):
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

    @property
    def terms(self) -> tuple[str, ...]:
        return (*super().terms, TAUGHT) if self.defect_types else super().terms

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

    def _focus(self, name: str) -> Focus | None:
        state = self.classes[name].state
        return state.focus if isinstance(state, ClosedFormClass) else None

    def encode(self, views: Sequence[Values], *, alone: bool) -> list[Encoding]:
        if self.extractor.glances and len(self.classes) == 1 and self._focus(*self.classes) is None:
            return [Encoding()] * len(views)
        return [Encoding(features) for features in self.extractor.first_look(views)]

    def classify(self, encodings: list[Encoding]) -> Sequence[int | Values]:
        if len(self.classes) == 1:
            return super().classify(encodings)
        return self._map(self.head.recogniser(), [encoding.first_look for encoding in encodings])

    def patch_term(
        self,
        name: str,
        patch_scores: Float[Values, "h w"],
        embedding: Values,
        ignored: Sequence[np.ndarray],
        view: Float[Values, "h w 3"] | None = None,
    ) -> ImageScore:
        """From the distances of an image's patches to its base score. Its map follows the edges in `view`."""
        scale = self.classes[name].calibration.scale
        scored = maps.scored_map(patch_scores, self.config.map, scale, *ignored, view=view)
        return ImageScore(scored.score, {PATCH: scored.score}, scored.values, embedding)

    @cached_property
    def _on_device(self) -> Callable[[str], tuple[PartFinder | None, dict[str, TermState]]]:
        """A class's part finder and extra terms."""

        def arrays(name: str) -> tuple[PartFinder | None, dict[str, TermState]]:
            state, terms = self.classes[name].state, self.classes[name].terms
            return state.part if isinstance(state, ClosedFormClass) else None, terms

        return devices.per_device(arrays)

    def _cut(self, name: str, image: EncodedImage[Encoding]) -> tuple[Sequence[Values], Values]:
        """The views of the image as its class frames it, and where the window over its part starts."""
        layout, focus, first_look = self.classes[name].layout, self._focus(name), image.encoding.first_look
        if focus and first_look:
            layout = follow_part(self.extractor, focus, layout, image.cut, first_look)
        return _views(image, layout), layout.window.start if layout.window else np.zeros(2, np.float32)

    def _framed(self, name: str, images: list[EncodedImage[Encoding]]) -> list[Framed]:
        layout, first_looks = self.classes[name].layout, [image.encoding.first_look for image in images]
        views, starts = zip(*(self._cut(name, image) for image in images), strict=True)
        if self.extractor.glances:
            features = self.extractor.of_tiles(views, layout.tiles)
        else:
            features = cast(list[Features], first_looks)
            if not layout.is_plain:
                pairs = zip(self.extractor.of_tiles(views, layout.tiles), features, strict=True)
                features = [Features(tiled.grids, whole.embedding) for tiled, whole in pairs]
        return [Framed(*each) for each in zip(features, (own[0] for own in views), starts, strict=True)]

    def before_choice(self, index: Values, image: EncodedImage[Encoding]) -> EncodedImage[Encoding]:
        if not self.extractor.glances or any(own.layout.tiles != WHOLE for own in self.classes.values()):
            return image
        [view], start = jax.lax.switch(index, [partial(self._cut, name, image) for name in self.classes])
        [features] = self.extractor([view])
        return image._replace(encoding=image.encoding._replace(framed=Framed(features, view, start)))

    def _look(
        self, name: str, image: EncodedImage[Encoding], framed: Framed, patch_scores: Values, mask: Ignored
    ) -> Look:
        """`mask` ignores more than the class's own mask does."""
        product, focus, (finder, term_states) = self.classes[name], self._focus(name), self._on_device(name)
        layout = product.layout._replace(window=focus.window(framed.start) if focus else None)
        grids, embedding = framed.features
        if mask is not None and layout.window:
            mask = np.asarray(layout.window.zoomed(mask[..., None].astype("f4"), _MASK_SHAPE))[..., 0] > 0.1
        masks = layout.masks if mask is None else [*layout.masks, mask]
        if (part := part_of(self.config, finder, grids, layout.window)) is not None:
            patch_scores = without_specks(patch_scores, part.counts)
        view = framed.view if layout.tiles == WHOLE else _views(image, layout.untiled)[0]
        scored = self.patch_term(name, patch_scores, embedding, masks, view)._replace(
            part=part.counts if part else None
        )
        counted, scale = counted_patches(patch_scores.shape, masks), product.calibration.scale
        if self.extra_terms.names:
            seen = TermInput(thumbnail_of(view), grids, patch_scores * counted, *part or ())
            # What the class's own mask hides was painted over, so the terms have never seen it.
            counts = None if mask is None else counted_patches(patch_scores.shape, [mask])
            scored = self.extra_terms.combine(scored, term_states, seen, scale=scale, counts=counts)
        counted = counted * part.counts if part else counted
        return Look(scored, grids, patch_scores / scale, counted, layout, image.size)

    @cached_property
    def _taught_terms(self) -> Callable[[str], TaughtTerm | None]:
        return devices.per_device(lambda name: getattr(self.classes[name].state, "taught", None))

    def finished(self, name: str, look: Look) -> ImageScore:
        """With the taught term, and lined up with the image's own pixels."""
        scored, layout = look.scored, look.layout
        if (term := self._taught_terms(name)) is None:
            absent = {TAUGHT: np.zeros(())} if self.defect_types else {}
            return in_the_frame(scored._replace(terms=scored.terms | absent), layout)
        dtype = resolve_precision(self.config.precision)
        scored, strengths = with_taught_term(scored, term, look.grids, look.counts, dtype)
        scored = in_the_frame(scored, layout)
        if layout.window:
            strengths = [layout.window.restored(strength) for strength in strengths]
        indices = tuple(map(self.defect_types.index, self.classes[name].defect_types))
        return scored._replace(type_map=likeliest_types(strengths, indices, scored.drawn_map().shape))

    def _looks(self, name: str, images: list[EncodedImage[Encoding]], mask: Ignored) -> list[Look]:
        framed = [image.encoding.framed for image in images if image.encoding.framed]
        framed = framed or self._framed(name, images)
        distances = self._map(self.head.scorer(name), [own.features.grids for own in framed])
        return [self._look(name, *each, mask) for each in zip(images, framed, distances, strict=True)]

    def look(self, name: str, source: ImageSource) -> Look:
        """What the untaught terms of the class of this name make of one image."""
        pixels = read_image(source)
        [view] = self.input_spec.cut(pixels)
        [encoding] = self.encode([view], alone=True)
        image = EncodedImage(encoding, view, partial(self.input_spec.cut, pixels), pixels.shape[:2])
        return self._looks(name, [image], None)[0]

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
    ) -> ScoringFn[Encoding]:
        """The function that scores encoded images, with the options of `predict`.

        Args:
            ignore_mask: more regions to ignore, besides the model's own.
            min_defect_area: replaces the model's smallest defect, in the image's own pixels.
        """
        given = read_ignore_masks(ignore_mask, self.classes)
        for name, mask in given.items():
            check_together(name, mask, self.classes[name].layout.ignored)
        min_area = self.config.min_defect_area if min_defect_area is None else min_defect_area

        def score(name: str, images: list[EncodedImage[Encoding]]) -> list[ImageScore]:
            results = [self.finished(name, look) for look in self._looks(name, images, given.get(name))]
            if not min_area:
                return results
            pairs = zip(results, images, strict=True)
            return [
                self._without_small_regions(name, scored, min_area, image.size) for scored, image in pairs
            ]

        return score

    def visible_size(self, name: str, image_size: tuple[int, int]) -> int:
        """The width in pixels of the smallest defect that it can be expected to find in such images."""
        return visible_size(self.input_spec, image_size, self.classes[name].layout.tiles, self._focus(name))

    @property
    def can_learn(self) -> bool:
        """Whether `extend` and `teach` work."""
        return self.config.descriptor.fit == "closed_form"

    def _require_closed_form(self, verb: str) -> None:
        if not self.can_learn:
            raise UserError(
                f"this model cannot be {verb}, because one descriptor was trained for all its classes; "
                "train it again, with the inspection config"
            )

    def _write_page(self, file: str | os.PathLike[str] | None, gallery: Gallery, note: str) -> None:
        if file:
            Report(
                self.calibrations, gallery.figures(), ScoreHistogram(), note=note, about=About.of(self)
            ).write_to(Path(file))

    def extend(
        self,
        data: Data,
        labels: Iterable[object] | None = None,
        *,
        report: str | os.PathLike[str] | None = None,
        allow_misses: bool = False,
    ) -> "Model":
        """Adds good images or new classes. It does not read the old images.

        Each image's score is logged first, because a defect among them would pass from now on.

        Args:
            data: a folder, or good images. Images without a class join the ones that they are
                recognised as.
            labels: the class of each image in a list. A name that is not known makes a new class.
            report: an HTML file to write, which shows what is now taken for good.
            allow_misses: whether a taught defect may pass from now on.

        Returns:
            A new model. Its other classes are unchanged.
        """
        self._require_closed_form("extended")
        gallery = Gallery(self.input_spec.white)
        model = extend(self, read_dataset(data, labels), gallery, allow_misses=allow_misses)
        note = "If a picture below shows a defect, remove that image, and extend the earlier model again."
        model._write_page(report, gallery, note)
        return model

    def teach(
        self, data: LessonData, *, report: str | os.PathLike[str] | None = None, allow_misses: bool = False
    ) -> "Model":
        """Learns to find defects from a few examples, and to name their type. It keeps what it was taught.

        Args:
            data: a folder with `[<class>/]good/`, and a folder for each type of defect beside it. Or the
                images by the name of their type, such as `{"crack": [...], "good": [...]}`.
            report: an HTML file to write, which shows what was taken for each defect.
            allow_misses: whether a taught defect may pass.

        Returns:
            A new model. Its other classes are unchanged.
        """
        self._require_closed_form("taught")
        gallery = Gallery(self.input_spec.white)
        note = (
            "If an outline below is not on the defect, give that image a mask or a box, and teach it again."
        )
        try:
            model = teach(self, read_lesson(data), gallery, allow_misses=allow_misses)
        except UserError:
            self._write_page(report if gallery.figures() else None, gallery, f"Nothing was taught. {note}")
            raise
        model._write_page(report, gallery, note)
        return model
