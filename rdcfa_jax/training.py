"""From good images to a calibrated model."""

import hashlib
import logging
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from anomaly_jax.backbones import BACKBONES
from anomaly_jax.data.ignore_masks import read_ignore_masks
from anomaly_jax.data.images import name_of, read_image
from anomaly_jax.data.tiling import InputSpec, TileLayout, count_tiles
from anomaly_jax.models.base_model import ProductClass
from anomaly_jax.models.calibration import images_needed
from anomaly_jax.models.examples import EXAMPLES, Examples
from anomaly_jax.models.prediction import check_min_area
from anomaly_jax.models.screening import screen
from anomaly_jax.parallel import devices, hosts
from anomaly_jax.report.gallery import LEAST_NORMAL
from anomaly_jax.system.progress import progress
from anomaly_jax.training.checkpoints import Checkpoints
from anomaly_jax.training.holdout import held_out
from anomaly_jax.training.run import TrainingJob
from anomaly_jax.training.workdir import CHECKPOINTS
from rdcfa_jax.class_fit import MIN_IMAGES, ClassFit, image_scores
from rdcfa_jax.closed_form.fitting import fit_class
from rdcfa_jax.feature_cache import ImageToRead, cache_features, cached, feature_records
from rdcfa_jax.features import Extractor, branches
from rdcfa_jax.learned.fitting import Trainer
from rdcfa_jax.learned.head import LearnedHead
from rdcfa_jax.model import Model, Observation

log = logging.getLogger(__name__)


def _fit_by_gradient(
    job: TrainingJob, extractor: Extractor, layouts: dict[str, TileLayout]
) -> tuple[dict[str, Any], Iterator[ClassFit]]:
    """φ is shaped by every image that it trains on, so some are held out to calibrate it."""
    config, images = job.config, job.images.classes
    classes = {name: found.samples for name, found in images.items()}
    starts = np.cumsum([0, *map(len, classes.values())])[:-1]
    needed = images_needed(config.false_alarm_rate)
    held = [
        held_out(found.groups, shares=(0, 0.25), wanted=needed, seed=config.seed) for found in images.values()
    ]
    members = [start + np.flatnonzero(~unseen) for start, unseen in zip(starts, held, strict=True)]
    shots = [
        ImageToRead(partial(read_image, s.image), layouts[name]) for name in classes for s in classes[name]
    ]
    records = hosts.map_over_hosts(partial(feature_records, extractor), shots)
    with cache_features(records, len(shots), job.workdir) as store:
        shared, own = Trainer(config, store, members).run(job.workdir and job.workdir / CHECKPOINTS)
        head = LearnedHead(config, shared, dict(zip(classes, own, strict=True)), extractor.widths)
        fits = []

        def score(name: str, record: int) -> list[np.ndarray]:
            features = cached(store, record)
            return [np.asarray(head.scorer(name)(features.grids)), np.asarray(features.embedding)]

        for name, arrays, start, unseen in zip(classes, own, starts, held, strict=True):
            rows = hosts.map_over_hosts(
                partial(devices.map_over_devices, partial(score, name)), range(start, start + len(unseen))
            )
            scores, embeddings = map(
                np.stack, zip(*progress(rows, f"calibrating {name}", len(unseen)), strict=True)
            )
            calibrates, outlier = np.zeros((2, len(unseen)), bool)
            raw, _ = image_scores(scores[unseen], config, layouts[name].ignored)
            outlier[unseen], calibrates[unseen] = screen(raw, images[name].groups[unseen])
            fits.append(ClassFit(arrays, scores, embeddings, calibrates, outlier))
    return shared, iter(fits)


def _fit_in_closed_form(
    job: TrainingJob, extractor: Extractor, layouts: dict[str, TileLayout]
) -> Iterator[ClassFit]:
    """Class by class, with a checkpoint after each. Hosts take the classes in turn."""
    checkpoints = Checkpoints(job.workdir and job.workdir / CHECKPOINTS)
    names = list(job.images.classes)
    done = checkpoints.latest()
    for number, name in enumerate(names[:done], start=1):
        log.info("%s: resuming from its checkpoint", name)
        yield ClassFit(**checkpoints.restore(number))

    def fit(name: str) -> dict[str, Any]:
        log.info("%s: fitting", name)
        return fit_class(
            job.config, extractor, job.images.classes[name], layouts[name], folder=job.workdir
        )._asdict()

    for number, result in enumerate(hosts.map_over_hosts(partial(map, fit), names[done:], 1), start=done + 1):
        checkpoints.save(number, result)
        yield ClassFit(**result)


def _fit_input_spec(job: TrainingJob, layouts: dict[str, TileLayout]) -> InputSpec:
    sizes, options = job.images.sizes, job.config.view
    aspects = [
        sizes[name][1] / columns / (sizes[name][0] / rows) for name, ((rows, columns), _) in layouts.items()
    ]
    stride = BACKBONES[branches(job.config)[0].backbone.name].stride
    return InputSpec.fit(options.size, aspects if options.keep_aspect else [1], stride, job.images.white)


def _show_learnt(job: TrainingJob, model: Model, name: str, fit: ClassFit) -> None:
    """Keeps thumbnails of a class's images, and gives the report those that look least normal."""
    if not job.workdir:
        return
    found, learnt = job.images.classes[name], np.flatnonzero(~fit.outlier)
    images = [found.samples[index].image for index in learnt]
    key = model.classes[name].examples_key
    Examples(job.workdir / EXAMPLES).write(key, images, fit.embeddings[learnt], model.input_spec.white)
    for index, image in zip(learnt, images, strict=True):
        seen = Observation(name_of(image), found.size, name, fit.patch_scores[index], fit.embeddings[index])
        job.gallery.add(LEAST_NORMAL, model.judge(seen), image)


def train(job: TrainingJob) -> Model:
    config, images = job.config, job.images
    images.require(MIN_IMAGES)
    ignored = read_ignore_masks(config.ignore_mask, images.classes, sizes=images.sizes)
    for size in images.sizes.values():
        check_min_area(config.min_defect_area, size)
    layouts = {
        name: TileLayout(count_tiles(size, config.view.max_tile), ignored.get(name))
        for name, size in images.sizes.items()
    }
    view = _fit_input_spec(job, layouts)
    shared = {"backbones": {b.name: b.backbone.pretrained(config.weights) for b in branches(config)}}
    extractor = Extractor(config, view, shared["backbones"])
    if config.descriptor.fit == "gradient":
        shared["head"], fits = _fit_by_gradient(job, extractor, layouts)
    else:
        fits = _fit_in_closed_form(job, extractor, layouts)

    classes, fitted = {}, dict(zip(images.classes, fits, strict=True))
    for name, fit in fitted.items():
        found = images.classes[name]
        key = hashlib.sha256(ascii((job.run, name)).encode()).hexdigest()[:12]
        calibration = fit.calibrate(config, ignored.get(name), config.false_alarm_rate, found.one_part)
        classes[name] = ProductClass(calibration, layouts[name], key, fit.arrays, found.grey)
        job.outliers.extend(found.samples[index] for index in np.flatnonzero(fit.outlier))
    model = Model(config, view, classes, shared, job.run)
    for name, fit in fitted.items():
        _show_learnt(job, model, name, fit)
    return model
