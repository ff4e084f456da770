"""Teaches a model: sorts the images of a lesson into its classes, and teaches each of those."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from anomaly_jax.data.dataset import Dataset, Sample, by_class
from anomaly_jax.data.dataset_stats import DatasetStats, dataset_stats, pixel_digest, short_digests
from anomaly_jax.data.images import name_of, read_image
from anomaly_jax.errors import UserError
from anomaly_jax.models.prediction import UNKNOWN
from anomaly_jax.report.gallery import Gallery
from rdcfa_jax.taught.lesson import MIN_GOOD_IMAGES, Defect, Lesson

if TYPE_CHECKING:
    from rdcfa_jax.model import Model

log = logging.getLogger(__name__)


def _with_classes(model: "Model", samples: list[Sample], named: bool) -> list[Sample]:
    """Images that come without a class join the ones that they are recognised as."""
    if named:
        model.check_classes(sample.class_name for sample in samples)
        return samples
    names = model.recognise([sample.image for sample in samples])
    return [replace(sample, class_name=name) for sample, name in zip(samples, names, strict=True)]


def _defects(samples: Sequence[Sample], good: DatasetStats) -> Iterator[Defect]:
    """Without those that are certainly good, and without copies."""
    good_digests, seen = set(good.digests.values()), dict[bytes, Defect]()
    for index, sample in enumerate(samples):
        pixels, name = read_image(sample.image), name_of(sample.image) or f"the defect at index {index}"
        mask = sample.read_mask(pixels.shape[:2]) if sample.masks else None
        defect = Defect(
            replace(sample, defect_type=sample.defect_type or "defect"), name, pixel_digest(pixels), mask
        )
        if sample.defect_type == UNKNOWN:
            raise UserError(f"{name}: '{UNKNOWN}' stands for a defect of no taught type; choose another name")
        if defect.digest in good_digests:
            log.warning("Leaving out %s: the same image is among the good ones", name)
        elif mask is not None and not mask.any():
            log.warning("Leaving out %s: its mask marks nothing, so it is a good image", name)
        elif (first := seen.setdefault(defect.digest, defect)) is defect:
            yield defect
        else:
            log.warning("Leaving out %s: it is a copy of %s", name, first.name)


def teach(model: "Model", lesson: Dataset, gallery: Gallery, *, allow_misses: bool) -> "Model":
    """The model with the defects of `lesson` added to what it was taught.

    Args:
        gallery: takes each example, with what was taken for its defect.
    """
    if not lesson.train:
        raise UserError(f"teach needs at least {MIN_GOOD_IMAGES} good images beside the defects, in good/")
    good = dataset_stats(_with_classes(model, lesson.train, lesson.named))
    classes, before, added = dict(model.classes), model.calibrations, []
    good_digests, taught_digests = list[bytes](), list[bytes]()
    for name, samples in by_class(_with_classes(model, lesson.test, lesson.named)).items():
        if name not in good.classes:
            raise UserError(
                f"{name_of(samples[0].image) or 'a defect'}: is of the class '{name}', which has no images "
                "in good/. Add some. If that class is wrong, put the folders into DIR/<class>/"
            )
        if not (defects := list(_defects(samples, good))):
            continue
        taught = Lesson(model, name).teach(defects, good.classes[name], gallery)
        if not taught.defects:
            continue
        classes[name] = taught.product  # type: ignore[assignment]
        good_digests += [good.digests[sample] for sample in taught.good]
        taught_digests += [defect.digest for defect in taught.defects]
        unseen = [
            s
            for s, x in zip(taught.scores_before, taught.defects, strict=True)
            if not model.was_taught(x.digest)
        ]
        before[name] = replace(before[name], held_out_scores=[*before[name].held_out_scores, *unseen])
        counts = Counter(defect.sample.defect_type for defect in taught.defects)
        added.append(f"{name}: " + ", ".join(f"{count} {kind}" for kind, count in sorted(counts.items())))
        log.info("%s; with %d good images", added[-1], len(taught.good))
        after = taught.product.calibration
        for defect, score in zip(taught.defects, after.example_scores, strict=False):
            if score <= after.threshold:
                log.warning("%s: would still pass. Mark its defect, or give more good images", defect.name)
    if not added:
        raise UserError("every example looks like a good image; mark the defects with masks or boxes")
    new = replace(
        model.with_classes(classes),
        trained_on=np.union1d(model.trained_on, short_digests(good_digests)),
        taught_on=np.union1d(model.taught_on, short_digests(taught_digests)),
    )
    return model.changed_to(new, "teach", "; ".join(added), allow_misses=allow_misses, before=before)
