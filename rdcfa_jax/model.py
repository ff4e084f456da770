"""A trained RD-CFA model."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float

from anomaly_jax.data.ignore_masks import check_together, read_ignore_masks
from anomaly_jax.data.images import ImageSource
from anomaly_jax.data.sources import Data, read_dataset
from anomaly_jax.data.tiling import TileLayout
from anomaly_jax.errors import UserError
from anomaly_jax.models import maps
from anomaly_jax.models.detector import DecodedImage, Detector, Finish, in_batches
from anomaly_jax.models.prediction import Prediction, check_finite, check_min_area, drop_small_regions
from anomaly_jax.parallel import devices
from anomaly_jax.report.gallery import Gallery
from anomaly_jax.report.page import Report
from anomaly_jax.report.score_histogram import ScoreHistogram
from rdcfa_jax.closed_form.head import ClosedFormHead
from rdcfa_jax.extension import extend
from rdcfa_jax.features import Extractor
from rdcfa_jax.learned.head import LearnedHead


class Observation(NamedTuple):
    """What the head makes of a picture, before calibration."""

    path: str | None
    size: tuple[int, int]
    class_name: str
    patch_scores: Float[np.ndarray, "h w"]
    embedding: np.ndarray
    warning: str = ""


class Head(Protocol):
    """The descriptor, discriminator and bank, however they were fitted, as pure functions of one image."""

    def recogniser(self) -> Partial:
        """From its features to the number of its class."""

    def scorer(self, name: str) -> Partial:
        """From its grids to how far each patch is from the normal ones of a class."""


class Model(Detector):
    """Recognises an image's class, then compares its patches with that class's memory bank."""

    method = "rdcfa"

    @cached_property
    def extractor(self) -> Extractor:
        return Extractor(self.config, self.input_spec, self.arrays["backbones"])

    @cached_property
    def head(self) -> Head:
        own = {name: product.arrays for name, product in self.classes.items()}
        if self.config.descriptor.fit == "gradient":
            return LearnedHead(self.config, self.arrays["head"], own, self.extractor.widths)
        return ClosedFormHead(self.config, own)

    @cached_property
    def _region_levels(self) -> dict[str, float]:
        """Regions are measured at the pixel threshold of training, so that `calibrate` changes no score."""
        rate = self.config.false_alarm_rate
        return {name: c.at_rate(rate).pixel_threshold for name, c in self.calibrations.items()}

    def _on_each(self, function: Partial, items: list[Any]) -> list[np.ndarray]:
        return devices.map_batched(function, items + items[:1] * (self.extractor.batch_size - len(items)))

    def observe(self, batch: list[DecodedImage]) -> list[Observation]:
        """Recognises each picture's class and scores its patches."""
        wholes = list(self.extractor(picture.whole for picture in batch))
        names = list(self.classes)
        numbers = self._on_each(self.head.recogniser(), wholes) if len(names) > 1 else [0] * len(batch)
        found = [names[number] for number in numbers[: len(batch)]]
        scores = dict[int, np.ndarray]()
        for name in set(found):
            members = [i for i, other in enumerate(found) if other == name]
            layout = self.classes[name].layout
            grids = [self.extractor.framed(wholes[i], batch[i].pixels, layout).grids for i in members]
            scores |= dict(zip(members, self._on_each(self.head.scorer(name), grids), strict=False))
        return [
            Observation(
                p.path,
                p.pixels.shape[:2],
                found[i],
                scores[i],
                np.asarray(wholes[i].embedding),
                self.input_warning(p, found[i]),
            )
            for i, p in enumerate(batch)
        ]

    def _scored(self, name: str, patch_scores: Any, ignored: np.ndarray | None = None) -> maps.ScoredMap:
        product = self.classes[name]
        scale = product.calibration.scale
        return maps.scored_map(patch_scores, self.config.map, scale, product.layout.ignored, ignored)

    def judge(self, seen: Observation, ignored: np.ndarray | None = None, min_area: float = 0) -> Prediction:
        """The verdict on an observation. `ignored` masks more than the class's own mask does."""
        product = self.classes[seen.class_name]
        scored = self._scored(seen.class_name, seen.patch_scores, ignored)
        calibration = product.calibration
        score = float(scored.score)
        values = np.asarray(scored.values)
        check_finite(values, seen.path)
        if min_area:
            check_min_area(min_area, seen.size)
            area = min_area * values.size / math.prod(seen.size)
            values = drop_small_regions(values, self._region_levels[seen.class_name], area)
            score = min(score, float(values.max()))
        nearest = self.examples.nearest(product.examples_key, seen.embedding) if self.examples else None
        thresholds = calibration.threshold, calibration.pixel_threshold
        return Prediction(
            score, *thresholds, seen.class_name, seen.size, values, seen.path, nearest, warning=seen.warning
        )

    def verdicts(
        self,
        pictures: Iterable[DecodedImage],
        ignore_mask: ImageSource | None = None,
        min_defect_area: float | None = None,
    ) -> Iterator[Prediction]:
        """A verdict for each picture, in order.

        Args:
            ignore_mask: more regions to ignore, besides the model's own.
            min_defect_area: replaces the model's smallest defect, in the image's own pixels.
        """
        ignored = read_ignore_masks(ignore_mask, self.classes)
        for name, mask in ignored.items():
            check_together(name, mask, self.classes[name].layout.ignored)
        min_area = self.config.min_defect_area if min_defect_area is None else min_defect_area

        def inspect(batch: list[DecodedImage]) -> list[Prediction]:
            return [self.judge(seen, ignored.get(seen.class_name), min_area) for seen in self.observe(batch)]

        return chain.from_iterable(
            devices.map_overlapped(inspect, in_batches(pictures, self.extractor.batch_size))
        )

    def formula(self, cut: Callable[[TileLayout], Array], finish: Finish) -> Any:
        if self.config.min_defect_area:
            raise UserError("this model has a min_defect_area, and ONNX has no operator that finds regions")
        [whole] = self.extractor.of_array(cut(TileLayout()))

        def as_class(number: int, name: str) -> Any:
            features, layout = whole, self.classes[name].layout
            if not layout.is_plain:
                features = self.extractor.joined(whole, self.extractor.of_array(cut(layout)), layout)
            scored = self._scored(name, self.head.scorer(name)(features.grids))
            return finish(number, scored.score, scored.values)

        cases = [partial(as_class, *entry) for entry in enumerate(self.classes)]
        return jax.lax.switch(self.head.recogniser()(whole), cases)

    def extend(
        self,
        data: Data,
        labels: Iterable[object] | None = None,
        *,
        report: str | os.PathLike[str] | None = None,
    ) -> "Model":
        """A model that also knows these good images, in time that depends on them alone.

        Each image's score is logged first, as a defect among them would pass from now on.

        Args:
            data: a folder, or good images. Images without a class join the ones that they are
                recognised as.
            labels: the class of each image in a list. A name that is not known makes a new class.
            report: an HTML file to write, which shows what is now taken for good.
        """
        if self.config.descriptor.fit != "closed_form":
            raise UserError(
                "this model cannot be extended, as one descriptor was trained for all its classes; "
                "train it again with the new images, or use the inspection config"
            )
        gallery = Gallery(self.input_spec.white)
        model = cast(Model, extend(self, self.extractor, read_dataset(data, labels), gallery))
        if report:
            note = "If a picture below shows a defect, remove that image, and extend the earlier model again."
            Report(model.calibrations, gallery.figures(), ScoreHistogram(), note=note).write_to(Path(report))
        return model
