"""A trained RD-CFA model."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Array, Float

from anomaly_jax import maps
from anomaly_jax.data.images import ImageSource
from anomaly_jax.data.sources import Data, read_dataset
from anomaly_jax.detector import Detector, Picture
from anomaly_jax.errors import UserError
from anomaly_jax.ignore import read_ignore_masks
from anomaly_jax.prediction import Prediction, check_finite, drop_small_regions
from anomaly_jax.prefetch import batched
from rdcfa_jax.closed_form.head import ClosedFormHead
from rdcfa_jax.extension import extended_classes
from rdcfa_jax.learned.head import LearnedHead
from rdcfa_jax.patches import Extractor, Features


class Observation(NamedTuple):
    """What the head makes of a picture, before calibration."""

    path: str | None
    size: tuple[int, int]
    class_name: str
    patch_scores: Float[Array, "h w"]
    embedding: np.ndarray


class Head(Protocol):
    """The descriptor, discriminator and bank, however they were fitted."""

    def recognise(self, features: Features) -> str:
        """The class of an image."""

    def score(self, name: str, features: Features) -> Float[Array, "h w"]:
        """How far each patch is from the normal ones of a class."""


class Model(Detector):
    """Recognises an image's class, then compares its patches with that class's memory bank."""

    method = "rdcfa"

    @cached_property
    def extractor(self) -> Extractor:
        return Extractor(self.config, self.view, self.arrays["backbones"])

    @cached_property
    def head(self) -> Head:
        own = {name: product.arrays for name, product in self.classes.items()}
        if self.config.descriptor.fit == "gradient":
            return LearnedHead(self.config, self.arrays["head"], own)
        return ClosedFormHead(self.config, own)

    def observe(self, pictures: Iterable[Picture]) -> Iterator[Observation]:
        """Recognises each picture's class and scores its patches, in order."""
        for batch in batched(pictures, self.extractor.batch_size):
            for picture, whole in zip(batch, self.extractor(p.whole for p in batch), strict=True):
                name = self.head.recognise(whole)
                scores = self.head.score(
                    name, self.extractor.framed(whole, picture.pixels, self.classes[name].framing)
                )
                yield Observation(
                    picture.path, picture.pixels.shape[:2], name, scores, np.asarray(whole.embedding)
                )

    def judge(self, seen: Observation, ignored: np.ndarray | None = None, min_area: float = 0) -> Prediction:
        """The verdict on an observation. `ignored` masks more than the class's own mask does."""
        product = self.classes[seen.class_name]
        calibration = product.calibration
        values = maps.anomaly_map(seen.patch_scores, self.config.map, product.framing.ignored, ignored)
        values = values / np.float32(calibration.scale)
        check_finite(values, seen.path)
        score, _ = maps.image_score(values, self.config.map.top_pixels)
        values = maps.sharpen(values, self.config.map.sharpen)
        if min_area:
            area = min_area * values.size / math.prod(seen.size)
            values = drop_small_regions(values, calibration.pixel_threshold, area)
            score = min(score, float(values.max()))
        nearest = self.examples.nearest(product.examples_key, seen.embedding) if self.examples else None
        thresholds = calibration.threshold, calibration.pixel_threshold
        return Prediction(score, *thresholds, seen.class_name, seen.size, values, seen.path, nearest)

    def verdicts(
        self,
        pictures: Iterable[Picture],
        ignore_mask: ImageSource | None = None,
        min_defect_area: float | None = None,
    ) -> Iterator[Prediction]:
        """A verdict for each picture, in order.

        Args:
            ignore_mask: more regions to ignore, besides the model's own.
            min_defect_area: replaces the model's smallest defect, in the image's own pixels.
        """
        ignored = read_ignore_masks(ignore_mask, self.classes)
        min_area = self.config.min_defect_area if min_defect_area is None else min_defect_area
        for seen in self.observe(pictures):
            yield self.judge(seen, ignored.get(seen.class_name), min_area)

    def extend(self, data: Data, labels: Iterable[object] | None = None) -> "Model":
        """A model that also knows these good images, in time that depends on them alone.

        Images of a known class are added to it, and any other name makes a new class. Images without
        a class join the ones that they are recognised as, unless they show another product.
        """
        if self.config.descriptor.fit != "closed_form":
            raise UserError(
                "this model cannot be extended, as one descriptor was trained for all its classes; "
                "train it again with the new images, or use the inspection config"
            )
        return replace(self, classes=extended_classes(self, self.extractor, read_dataset(data, labels)))
