"""Measures a model on labelled images."""

from dataclasses import replace
from typing import Any

import numpy as np

from anomaly_jax.data.dataset import Sample, by_class
from anomaly_jax.data.dataset_stats import pixel_digest
from anomaly_jax.data.images import name_of, resize_map
from anomaly_jax.errors import UnreadableImage
from anomaly_jax.evaluation import metrics
from anomaly_jax.evaluation.batch_predict import batch_predict
from anomaly_jax.evaluation.results import Evaluation, Outcomes
from anomaly_jax.models.detector import Detector
from anomaly_jax.models.input_checks import InputWarnings
from anomaly_jax.models.prediction import Prediction
from anomaly_jax.report.gallery import Gallery, section_of
from anomaly_jax.report.rows import PictureWriter, row_of
from anomaly_jax.system.progress import progress


def _truth(sample: Sample, size: tuple[int, int]) -> np.ndarray | None:
    """The sample's mask at the size of the comparison, or None for a defect that has none."""
    shape = metrics.MAP_SIDE, metrics.MAP_SIDE
    if not sample.masks:
        return None if sample.anomalous else np.zeros(shape, bool)
    return resize_map(sample.read_mask(size), *shape) > 0.5


def _pixel_pair(sample: Sample, verdict: Prediction) -> list[np.ndarray] | str | None:
    """The map and the truth at the size of the comparison, or why the mask cannot be used."""
    try:
        truth = _truth(sample, verdict.size)
    except UnreadableImage as error:
        return str(error)
    if truth is None:
        return None
    return [resize_map(resize_map(verdict.coarse_map, *verdict.size), *truth.shape), truth]


def _note_learnt(name: str, learnt: list[Sample], result: Evaluation) -> None:
    for anomalous, text in (
        (False, "good images were trained on, so they are left out of the metrics"),
        (True, "defective images were trained on as good; train again without them"),
    ):
        if some := [sample for sample in learnt if sample.anomalous == anomalous]:
            example = f" (such as {path})" if (path := name_of(some[0].image)) else ""
            result.note(f"{name}: {len(some)} {text}{example}")


def _note_low_scores(name: str, is_low: list[bool], result: Evaluation) -> None:
    """A scaled or compressed copy of a training image has other pixels, but still scores too well."""
    if sum(is_low) >= 5 and sum(is_low) > len(is_low) / 2:
        result.note(
            f"{name}: {sum(is_low)} of {len(is_low)} good images score lower than any in calibration. If "
            "they are copies of training images, the false-alarm rate here is too low"
        )


def _measure(
    model: Detector, name: str, samples: list[Sample], result: Evaluation, pictures: PictureWriter | None
) -> None:
    """Adds one class to `result`."""
    number, masked = len(result.classes), any(sample.masks for sample in samples)

    def examine(index: int, pixels: np.ndarray, verdict: Prediction) -> list[Any]:
        pair = _pixel_pair(samples[index], verdict) if masked else None
        digest = pixel_digest(pixels)
        # The images of a benchmark such as MNIST have no names, so nobody looks for one.
        picture = pictures.add(f"{number}-{index}", pixels, verdict) if pictures and verdict.path else ""
        return [model.has_learnt(digest), model.was_taught(digest), pair, picture]

    pixels, warnings, rows, learnt, is_low = metrics.PixelMetrics(), InputWarnings(), [], [], []
    taught, found_by_type = 0, dict[str, list[bool]]()
    results = batch_predict(model, [sample.image for sample in samples], examine)
    for found, sample in zip(progress(results, f"testing {name}", len(samples)), samples, strict=True):
        if isinstance(found, str):
            result.errors.append(found)
            continue
        verdict, (was_learnt, was_taught, pair, picture) = found
        if was_taught:
            taught += 1
            continue
        if was_learnt:
            learnt.append(sample)
            if not sample.anomalous:
                continue
        if isinstance(pair, str):
            result.errors.append(pair)
        elif pair:
            pixels.add(*pair)
        if not sample.anomalous:
            is_low.append(verdict.score < min(model.classes[verdict.class_name].calibration.scores))
        warnings.add(verdict)
        label = (sample.defect_type or "defect") if sample.anomalous else ""
        result.rows.append(row_of(verdict, picture, label))
        if label:
            found_by_type.setdefault(label, []).append(verdict.anomalous)
        rows.append((verdict.score, verdict.anomalous, sample.anomalous, *verdict.terms.values()))
        truth = pair[1] if isinstance(pair, list) else None
        result.gallery.add(section_of(sample.anomalous, verdict.anomalous), verdict, sample.image, truth)
    _note_learnt(name, learnt, result)
    if taught:
        result.note(f"{name}: {taught} defects were taught, so they are left out of the metrics")
    _note_low_scores(name, is_low, result)
    for text in warnings.summary():
        result.note(text)
    scores, alarms, anomalous, *terms = np.array(rows).reshape(-1, 3 + len(model.terms)).T
    outcomes = Outcomes(scores, dict(zip(model.terms, terms, strict=True)), alarms > 0, anomalous > 0)
    if found_by_type:
        result.type_recalls[name] = {kind: float(np.mean(x)) for kind, x in sorted(found_by_type.items())}
    result.add(name, metrics.image_metrics(scores, outcomes.anomalous) | pixels.compute(), outcomes)


def _with_classes(model: Detector, samples: list[Sample]) -> list[Sample]:
    """If one folder holds several of the model's classes, each image joins the one it is recognised as."""
    names = {sample.class_name for sample in samples}
    if len(names) > 1 or len(model.classes) == 1 or names <= model.classes.keys():
        return samples
    found = model.recognise([sample.image for sample in samples], unreadable=next(iter(model.classes)))
    return [replace(sample, class_name=name) for sample, name in zip(samples, found, strict=True)]


def evaluate(model: Detector, samples: list[Sample], pictures: PictureWriter | None = None) -> Evaluation:
    """Computes all metrics that the labels allow. The model never sees a sample's class or label.

    Args:
        pictures: takes each image, for the report.
    """
    result = Evaluation(Gallery(model.input_spec.white))
    for name, members in by_class(_with_classes(model, samples)).items():
        _measure(model, name, members, result, pictures)
    result.log()
    return result
