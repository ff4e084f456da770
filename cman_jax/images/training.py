"""From good images to a calibrated model."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from ml_collections import ConfigDict

from anomaly_jax.data.feature_store import FeatureStore, Rows
from anomaly_jax.data.images import ImageSource, read_image
from anomaly_jax.data.tiling import InputSpec
from anomaly_jax.models.base_model import ProductClass
from anomaly_jax.models.calibration import Calibration
from anomaly_jax.models.examples import EXAMPLES, Examples
from anomaly_jax.models.terms import Descriptions, ExtraTerms, TermInput, TermState, thumbnail_of
from anomaly_jax.parallel import devices, hosts
from anomaly_jax.parallel.prefetch import batched, prefetch
from anomaly_jax.report.gallery import LEAST_NORMAL
from anomaly_jax.system.progress import progress
from anomaly_jax.training.images import TrainingJob
from anomaly_jax.training.workdir import CHECKPOINTS
from cman_jax.core import MIN_SAMPLES, Fit, fit_and_score
from cman_jax.images.inputs import Inputs, fit_input_spec, frozen_backbone, inputs_of
from cman_jax.images.model import ImageModel
from cman_jax.screening import find_outliers
from cman_jax.settings import SCHEMA

POOLED = "all"
"""The one class of a model that learnt from several."""
_MAPS, _SUSPECTS = 64, 5


def read_samples(
    inputs: Inputs, input_spec: InputSpec, images: Sequence[ImageSource]
) -> Iterable[np.ndarray]:
    def read(some: Sequence[ImageSource]) -> Iterator[np.ndarray]:
        resized = prefetch(lambda image: input_spec.cut(read_image(image))[0], some)
        for samples, _ in devices.map_overlapped(inputs, batched(resized, inputs.batch_size)):
            yield from samples

    return progress(hosts.map_over_hosts(read, images, block=64), "reading", len(images))


def _with_map_scale(model: ImageModel, unseen: Iterable[ImageSource]) -> ImageModel:
    """Scales maps so that a typical good image's peaks at 1, as its score does, and sets their threshold."""
    [(name, product)] = model.classes.items()
    peaks = np.array([verdict.coarse_map.max() for verdict in model.stream(unseen)], np.float64)
    gain = 1 / (np.median(peaks) or 1)
    calibration = replace(product.calibration, pixel_scores=sorted((gain * peaks).tolist()))
    product = replace(product, calibration=calibration.at_rate(model.config.false_alarm_rate))
    state = model.state._replace(map_gain=np.array(gain, np.float32))
    return replace(model, state=state, classes={name: product})  # type: ignore[arg-type, dict-item]


def _calibrate(
    config: ConfigDict, input_spec: InputSpec, images: list[ImageSource], fit: Fit, one_part: bool
) -> tuple[Calibration, dict[str, TermState]]:
    """Fits the extra terms, and then the threshold of the whole score."""
    terms = ExtraTerms(SCHEMA.terms_package, config)

    def describe(image: ImageSource) -> Descriptions:
        return terms.describe(TermInput(thumbnail_of(input_spec.cut(read_image(image))[0])))

    descriptions = list(prefetch(describe, images)) if terms.names else []
    everything = np.ones(len(images), bool)
    states, scores = terms.fit(
        descriptions, fit.scores, folds=fit.held.astype(int), learnt=everything, calibrates=fit.calibrates
    )
    return Calibration.fit(scores, scores, config.false_alarm_rate, one_part=one_part), states


def _outliers(job: TrainingJob, store: FeatureStore) -> np.ndarray:
    """Whether each image is unlike the others of its own class, as classes differ in how much they vary."""
    flags: list[bool] = []
    for found in job.images.classes.values():
        own = Rows(store, len(flags) + np.arange(len(found.samples)))
        flags += find_outliers(own, found.groups, job.config.seed).tolist()
    return np.array(flags)


def train(job: TrainingJob) -> ImageModel:
    """Trains one model on the images of all classes, and calibrates its threshold."""
    config, stats = job.config, job.images.pooled(POOLED)
    stats.require(MIN_SAMPLES)
    [(name, found)] = stats.classes.items()
    images = [sample.image for sample in found.samples]
    input_spec = fit_input_spec(config, list(job.images.sizes.values()), stats.white)
    backbone = frozen_backbone(config)
    with FeatureStore(len(images), job.workdir) as store:
        for sample in read_samples(inputs_of(config, input_spec, backbone, job.cache), input_spec, images):
            store.append([sample])
        outlier = np.zeros(len(images), bool) if job.curated else _outliers(job, store)
        learnt, checkpoints = np.flatnonzero(~outlier), job.workdir and job.workdir / CHECKPOINTS
        fit = fit_and_score(config, Rows(store, learnt), found.groups[learnt], checkpoints)
    job.outliers.extend(found.samples[index] for index in np.flatnonzero(outlier))
    images = [images[index] for index in learnt]

    calibration, terms = _calibrate(config, input_spec, images, fit, found.one_part)
    sees_colour = config.input == "features" or config.view.channels == 3
    product = ProductClass(
        calibration, None, terms, examples_key=job.run[:12], grey=found.grey if sees_colour else None
    )
    state = fit.state._replace(backbone=backbone, map_gain=np.array(1, np.float32))
    model = ImageModel(config, input_spec, {name: product}, state, job.run, cache=job.cache)
    model = _with_map_scale(model, [images[index] for index in np.flatnonzero(fit.calibrates)[:_MAPS]])
    if job.workdir:
        Examples(job.workdir / EXAMPLES).write(product.examples_key, images, fit.codes, input_spec.white)
        suspects = [images[index] for index in np.argsort(fit.scores)[-_SUSPECTS:]]
        for image, verdict in zip(suspects, model.stream(suspects), strict=True):
            job.gallery.add(LEAST_NORMAL, verdict, image)
    return model
