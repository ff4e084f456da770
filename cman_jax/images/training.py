"""From good images to a calibrated model."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from anomaly_jax.data.feature_store import FeatureStore, Rows
from anomaly_jax.data.images import ImageSource, read_image
from anomaly_jax.data.tiling import InputSpec
from anomaly_jax.models.base_model import ProductClass
from anomaly_jax.models.examples import EXAMPLES, Examples
from anomaly_jax.parallel import devices, hosts
from anomaly_jax.parallel.prefetch import batched, prefetch
from anomaly_jax.report.gallery import LEAST_NORMAL
from anomaly_jax.system.progress import progress
from anomaly_jax.training.run import TrainingJob
from anomaly_jax.training.workdir import CHECKPOINTS
from cman_jax.core import MIN_SAMPLES, fit_calibrated
from cman_jax.images.inputs import Inputs, fit_input_spec, frozen_arrays, inputs_of
from cman_jax.images.model import ImageModel
from cman_jax.screening import find_outliers

POOLED = "all"
"""The one class of a model that learnt from several."""
_MAPS, _SUSPECTS = 64, 5


def read_samples(inputs: Inputs, view: InputSpec, images: Sequence[ImageSource]) -> Iterable[np.ndarray]:
    def read(some: Sequence[ImageSource]) -> Iterator[np.ndarray]:
        views = prefetch(lambda image: view.cut(read_image(image))[0], some)
        for samples, _ in devices.map_overlapped(inputs, batched(views, inputs.batch_size)):
            yield from samples

    return progress(hosts.map_over_hosts(read, images, block=64), "reading", len(images))


def _with_map_scale(model: ImageModel, unseen: Iterable[ImageSource]) -> ImageModel:
    """Scales maps so that a typical good image's peaks at 1, as its score does, and sets their threshold."""
    [(name, product)] = model.classes.items()
    peaks = np.array([verdict.coarse_map.max() for verdict in model.stream(unseen)], np.float64)
    gain = 1 / (np.median(peaks) or 1)
    calibration = replace(product.calibration, pixel_scores=sorted((gain * peaks).tolist()))
    calibration = calibration.at_rate(model.config.false_alarm_rate)
    arrays = model.arrays | {"map_gain": np.float32(gain)}
    return replace(model, arrays=arrays, classes={name: replace(product, calibration=calibration)})


def _outliers(job: TrainingJob, store: FeatureStore) -> np.ndarray:
    """Whether each image is unlike the others of its own class, as classes differ in how much they vary."""
    flags: list[bool] = []
    for found in job.images.classes.values():
        own = Rows(store, len(flags) + np.arange(len(found.samples)))
        flags += find_outliers(own, found.groups, job.config.seed).tolist()
    return np.array(flags)


def train(job: TrainingJob) -> ImageModel:
    config, dataset_stats = job.config, job.images.pooled(POOLED)
    dataset_stats.require(MIN_SAMPLES)
    [(name, found)] = dataset_stats.classes.items()
    images = [sample.image for sample in found.samples]
    view = fit_input_spec(config, list(job.images.sizes.values()), dataset_stats.white)
    frozen = frozen_arrays(config)
    with FeatureStore(len(images), job.workdir) as store:
        for sample in read_samples(inputs_of(config, view, frozen, job.cache), view, images):
            store.append([sample])
        outlier = np.zeros(len(images), bool) if job.curated else _outliers(job, store)
        learnt = np.flatnonzero(~outlier)
        fit = fit_calibrated(
            config, Rows(store, learnt), found.groups[learnt], job.workdir and job.workdir / CHECKPOINTS
        )

    job.outliers.extend(found.samples[index] for index in np.flatnonzero(outlier))
    images = [images[index] for index in learnt]
    arrays, key = {**fit.arrays, **frozen, "map_gain": np.float32(1)}, job.run[:12]
    calibration = replace(fit.calibration, one_part=found.one_part)
    grey = found.grey if config.input == "features" or config.view.channels == 3 else None
    classes = {name: ProductClass(calibration, examples_key=key, grey=grey)}
    model = ImageModel(config, view, classes, arrays, job.run, cache=job.cache)
    model = _with_map_scale(model, [images[i] for i in fit.unseen[:_MAPS]])
    if job.workdir:
        Examples(job.workdir / EXAMPLES).write(key, images, fit.codes, view.white)
        suspects = [images[i] for i in np.argsort(fit.scores)[-_SUSPECTS:]]
        for image, verdict in zip(suspects, model.stream(suspects), strict=True):
            job.gallery.add(LEAST_NORMAL, verdict, image)
    return model
