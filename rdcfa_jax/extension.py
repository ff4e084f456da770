"""Adds good images, or new classes, to a model without its old images."""

import logging
from dataclasses import replace

import numpy as np

from anomaly_jax.data.dataset import Dataset, Sample
from anomaly_jax.data.images import WHITE_16
from anomaly_jax.data.survey import survey
from anomaly_jax.detector import Detector
from anomaly_jax.errors import UserError
from anomaly_jax.trained import ProductClass
from anomaly_jax.views import Framing, count_tiles
from rdcfa_jax.class_fit import MIN_IMAGES
from rdcfa_jax.closed_form.fitting import fit_class
from rdcfa_jax.patches import Extractor

log = logging.getLogger(__name__)

_FOREIGN_SHARE = 0.25
"""A false alarm is local. Another product has a map above 1 in more of the image than this."""


def _with_classes(model: Detector, dataset: Dataset) -> list[Sample]:
    """Images that come without a class join the ones that they are recognised as, if they are alike."""
    samples = dataset.train
    if dataset.named or samples[0].class_name in model.classes:
        return samples
    seen = [(v.class_name, (v.coarse_map > 1).mean()) for v in model.stream([s.image for s in samples])]
    if len(samples) >= MIN_IMAGES and np.median([share for _, share in seen]) > _FOREIGN_SHARE:
        return samples
    return [replace(sample, class_name=name) for sample, (name, _) in zip(samples, seen, strict=True)]


def _add_images(
    model: Detector, extractor: Extractor, product: ProductClass, samples: list[Sample]
) -> ProductClass:
    calibration = product.calibration
    # More rows only lower a score, so the old threshold keeps its promise. A handful of false alarms is
    # no fair sample of good images, and would raise it.
    rate = calibration.rate if len(samples) > len(calibration.scores) else None
    fit = fit_class(
        model.config, extractor, samples, product.framing, known=product.arrays, cross_fit=bool(rate)
    )
    if rate:
        calibration = fit.calibrate(model.config, product.framing.ignored, rate)
    return replace(product, arrays=fit.arrays, calibration=calibration)


def _add_class(
    model: Detector, extractor: Extractor, samples: list[Sample], size: tuple[int, int]
) -> ProductClass:
    framing = Framing(count_tiles(size, model.config.view.max_tile))
    fit = fit_class(model.config, extractor, samples, framing)
    rates = (product.calibration.rate for product in model.classes.values())
    rate = next(filter(None, rates), model.config.false_alarm_rate)
    return ProductClass(fit.calibrate(model.config, None, rate), framing, "", fit.arrays)


def extended_classes(model: Detector, extractor: Extractor, dataset: Dataset) -> dict[str, ProductClass]:
    """The model's classes, with those of `dataset` added or enlarged."""
    images = survey(_with_classes(model, dataset))
    images.require(MIN_IMAGES, exempt=model.classes)
    white = model.view.white or WHITE_16
    if images.white and images.white < white // 4:
        raise UserError(
            f"these 16-bit images reach at most {images.white}, but white is {white} for this model; "
            "scale them to that, or train a model of their own"
        )
    classes = dict(model.classes)
    for name, samples in images.classes.items():
        log.info("%s: %s %d images", name, "adding" if name in classes else "a new class of", len(samples))
        if name in classes:
            classes[name] = _add_images(model, extractor, classes[name], samples)
        else:
            classes[name] = _add_class(model, extractor, samples, images.sizes[name])
    return classes
