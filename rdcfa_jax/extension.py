"""Adds good images, or new classes, to a model without its old images."""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from anomaly_jax.data.dataset import Dataset, Sample
from anomaly_jax.data.dataset_stats import ClassImages, dataset_stats
from anomaly_jax.data.images import WHITE_16, name_of, read_image
from anomaly_jax.data.tiling import TileLayout
from anomaly_jax.errors import UserError
from anomaly_jax.models.base_model import ProductClass
from anomaly_jax.models.prediction import Prediction
from anomaly_jax.report.gallery import ADDED, Gallery
from anomaly_jax.system.progress import progress
from anomaly_jax.training.images import record_learnt
from rdcfa_jax.class_fit import MIN_IMAGES
from rdcfa_jax.closed_form.fitting import add_images, fit_class
from rdcfa_jax.closed_form.state import ClosedFormClass
from rdcfa_jax.framing import tiles_for
from rdcfa_jax.taught.lesson import Lesson
from rdcfa_jax.taught.raising import with_raised_terms

if TYPE_CHECKING:
    from rdcfa_jax.model import Model

log = logging.getLogger(__name__)


_FOREIGN_SHARE = 0.25
"""A false alarm is local. Another product has a map above 1 in more of the image than this."""
_FOREIGN_DISTANCE = 0.02
"""Other light can fill the map too, but leaves the embedding within this cosine distance of its class."""


class _Seen(NamedTuple):
    """What the model makes of an image before it learns it."""

    sample: Sample
    name: str
    class_name: str
    """The class that it is recognised as."""
    foreign: bool
    """Whether it shows a product that the model does not know."""
    score: float
    threshold: float


def _is_foreign(model: "Model", sample: Sample, verdict: Prediction) -> bool:
    if (verdict.coarse_map > 1).mean() <= _FOREIGN_SHARE:
        return False
    [features] = model.extractor.first_look(model.input_spec.cut(read_image(sample.image)))
    prototypes = cast(ClosedFormClass, model.classes[verdict.class_name].state).prototypes
    lengths = np.linalg.norm(prototypes, axis=1) * np.linalg.norm(features.embedding)
    return bool(1 - (prototypes @ features.embedding / lengths).max() > _FOREIGN_DISTANCE)


def _look_at(model: "Model", samples: list[Sample], gallery: Gallery, named: bool) -> list[_Seen]:
    seen = []
    verdicts = progress(model.stream([sample.image for sample in samples]), "inspecting", len(samples))
    for index, (sample, verdict) in enumerate(zip(samples, verdicts, strict=True)):
        name = name_of(sample.image) or f"the image at index {index}"
        foreign = _is_foreign(model, sample, verdict)
        seen.append(_Seen(sample, name, verdict.class_name, foreign, verdict.score, verdict.threshold))
        if not named or sample.class_name in model.classes:
            gallery.add(ADDED, replace(verdict, path=name), sample.image)
    return seen


def _check_named(model: "Model", seen: list[_Seen], says_good: bool) -> None:
    """A folder's name may be wrong, and a second class of a known product would let its defects pass."""
    for name in {image.sample.class_name for image in seen}:
        own = [image for image in seen if image.sample.class_name == name]
        known = [image for image in own if not image.foreign]
        if name in model.classes:
            for image in known:
                if image.class_name != name and image.score <= image.threshold:
                    raise UserError(f"{image.name}: is given as '{name}', but is a good '{image.class_name}'")
        elif not says_good and len(known) > len(own) / 2:
            raise UserError(
                f"'{name}' would be a new class, but looks like '{known[0].class_name}'. To add its images "
                f"to that class, give the folder that name. To make a new class, put them in {name}/good/"
            )


def _with_classes(model: "Model", dataset: Dataset, gallery: Gallery) -> list[Sample]:
    """Images that come without a class join the ones that they are recognised as."""
    seen = _look_at(model, dataset.train, gallery, dataset.named)
    new_product = dataset.says_good and all(image.foreign for image in seen)
    if dataset.named or (new_product and seen[0].sample.class_name not in model.classes):
        _check_named(model, seen, dataset.says_good)
        samples = dataset.train
    elif foreign := [image for image in seen if image.foreign]:
        raise UserError(
            f"{foreign[0].name}: does not look like any of the classes ({', '.join(model.classes)}). If it "
            "is good, say which class it is, old or new: put it in DIR/<class>/, or give `labels`"
        )
    else:
        samples = [replace(image.sample, class_name=image.class_name) for image in seen]
    added = [image for image, s in zip(seen, samples, strict=True) if s.class_name in model.classes]
    for image in sorted(added, key=lambda image: -image.score / image.threshold):
        alarmed = image.score > image.threshold
        log.log(
            logging.WARNING if alarmed else logging.INFO,
            "%s: scored %.2f against the threshold %.2f of %s%s",
            *(image.name, image.score, image.threshold, image.class_name),
            "; it was anomalous, and from now on what it shows counts as good" if alarmed else "",
        )
    return samples


def _add_images(model: "Model", product: ProductClass, images: ClassImages) -> ProductClass:
    config, terms, rate = model.config, model.extra_terms, product.calibration.rate
    product = replace(product, grey=product.grey if images.grey == product.grey else None)
    # More rows only lower a score, so the old threshold keeps its promise. A handful of false alarms is
    # no fair sample of good images, and would raise it.
    if not rate or images.one_part or images.groups.max() < len(product.calibration.scores):
        return add_images(config, model.extractor, terms, images, product)
    fit = fit_class(config, model.extractor, terms, images, product.layout, known=product.state)
    calibration = fit.calibrate(rate, one_part=False).with_lessons_of(product.calibration)
    refitted = replace(product, state=fit.state, terms=fit.terms, calibration=calibration)
    return with_raised_terms(refitted, product.state.taught.raised if product.state.taught else {})


def _add_class(model: "Model", images: ClassImages) -> tuple[ProductClass, list[Sample]]:
    """The new class, and the outliers among its images."""
    layout = TileLayout(tiles_for(model.config, images.size))
    fit = fit_class(model.config, model.extractor, model.extra_terms, images, layout)
    rates = (product.calibration.rate for product in model.classes.values())
    calibration = fit.calibrate(next(filter(None, rates), model.config.false_alarm_rate), images.one_part)
    outliers = [images.samples[index] for index in np.flatnonzero(fit.outlier)]
    return ProductClass(calibration, fit.state, fit.terms, layout, grey=images.grey), outliers


def extend(model: "Model", dataset: Dataset, gallery: Gallery, *, allow_misses: bool) -> "Model":
    """The model with the classes of `dataset` added or enlarged.

    Args:
        gallery: takes the images that are now taken for good, and those that were left out.
    """
    if dataset.test:
        log.warning(
            "Leaving out %d test images and defects: extend learns only good images", len(dataset.test)
        )
    found = dataset_stats(_with_classes(model, dataset, gallery))
    found.require(MIN_IMAGES, exempt=model.classes)
    white = model.input_spec.white or WHITE_16
    if found.white and found.white < white // 4:
        raise UserError(
            f"these 16-bit images reach at most {found.white}, but white is {white} for this model; "
            "scale them to that, or train a model of their own"
        )
    classes, outliers = dict(model.classes), list[Sample]()
    for name, images in found.classes.items():
        action = "adding" if name in classes else "a new class of"
        log.info("%s: %s %d images", name, action, len(images.samples))
        if name in classes:
            classes[name] = _add_images(model, classes[name], images)
            if classes[name].defect_types:
                classes[name] = Lesson(model, name).extend(images.samples, classes[name])  # type: ignore[assignment,arg-type]
        else:
            classes[name], left_out = _add_class(model, images)
            outliers += left_out
    new = record_learnt(model.with_classes(classes), found, outliers, gallery)
    counts = {name: len(images.samples) for name, images in found.classes.items()}
    added = "; ".join(f"{name}: {n} good {'image' if n == 1 else 'images'}" for name, n in counts.items())
    return model.changed_to(new, "extend", added, allow_misses=allow_misses)
