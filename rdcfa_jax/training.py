"""From good images to a calibrated model."""

import hashlib
import logging
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from anomaly_jax.backbones import BACKBONES
from anomaly_jax.calibration import images_needed
from anomaly_jax.checkpoints import Checkpoints
from anomaly_jax.data.images import name_of, read_image
from anomaly_jax.examples import EXAMPLES, Examples
from anomaly_jax.ignore import read_ignore_masks
from anomaly_jax.progress import progress
from anomaly_jax.report.gallery import LEAST_NORMAL
from anomaly_jax.run import Job
from anomaly_jax.trained import ProductClass
from anomaly_jax.views import Framing, View, count_tiles
from anomaly_jax.workdir import CHECKPOINTS
from rdcfa_jax.class_fit import MIN_IMAGES, ClassFit, Shot, cache_features, cached
from rdcfa_jax.closed_form.fitting import fit_class
from rdcfa_jax.learned.fitting import Trainer
from rdcfa_jax.learned.head import LearnedHead
from rdcfa_jax.model import Model, Observation
from rdcfa_jax.patches import Extractor, branches

log = logging.getLogger(__name__)


def _fit_by_gradient(
    job: Job, extractor: Extractor, framings: dict[str, Framing]
) -> tuple[dict[str, Any], Iterator[ClassFit]]:
    """φ is shaped by every image that it trains on, so some are held out to calibrate it."""
    config, classes = job.config, job.images.classes
    starts = np.cumsum([0, *map(len, classes.values())])[:-1]
    orders = [np.random.default_rng(config.seed).permutation(len(samples)) for samples in classes.values()]
    held = [max(2, min(images_needed(config.false_alarm_rate), len(order) // 4)) for order in orders]
    members = [start + np.sort(order[n:]) for start, order, n in zip(starts, orders, held, strict=True)]
    shots = [Shot(partial(read_image, s.image), framings[name]) for name in classes for s in classes[name]]
    with cache_features(extractor, shots, job.workdir) as store:
        shared, own = Trainer(config, store, members).run(job.workdir and job.workdir / CHECKPOINTS)
        head, fits = LearnedHead(config, shared, dict(zip(classes, own, strict=True))), []
        for name, arrays, start, order, n in zip(classes, own, starts, orders, held, strict=True):
            scores, embeddings = [], []
            for index in progress(range(len(order)), f"calibrating {name}"):
                features = cached(store, start + index)
                scores.append(np.asarray(head.score(name, features)))
                embeddings.append(features.embedding)
            fits.append(ClassFit(arrays, np.stack(scores), np.stack(embeddings), order[:n]))
    return shared, iter(fits)


def _fit_in_closed_form(job: Job, extractor: Extractor, framings: dict[str, Framing]) -> Iterator[ClassFit]:
    """Class by class, with a checkpoint after each."""
    checkpoints = Checkpoints(job.workdir and job.workdir / CHECKPOINTS)
    for number, (name, samples) in enumerate(job.images.classes.items(), start=1):
        if number <= checkpoints.latest():
            log.info("%s: resuming from its checkpoint", name)
            yield ClassFit(**checkpoints.restore(number))
        else:
            log.info("%s: fitting", name)
            fit = fit_class(job.config, extractor, samples, framings[name], job.workdir)
            checkpoints.save(number, fit._asdict())
            yield fit


def _fit_view(job: Job, framings: dict[str, Framing]) -> View:
    sizes, options = job.images.sizes, job.config.view
    aspects = [
        sizes[name][1] / columns / (sizes[name][0] / rows) for name, ((rows, columns), _) in framings.items()
    ]
    stride = BACKBONES[branches(job.config)[0].backbone.name].stride
    return View.fit(options.size, aspects if options.keep_aspect else [1], stride, job.images.white)


def train(job: Job) -> Model:
    config, images = job.config, job.images
    images.require(MIN_IMAGES)
    ignored = read_ignore_masks(config.ignore_mask, images.classes)
    framings = {
        name: Framing(count_tiles(size, config.view.max_tile), ignored.get(name))
        for name, size in images.sizes.items()
    }
    view = _fit_view(job, framings)
    shared = {"backbones": {b.name: b.backbone.pretrained(config.weights) for b in branches(config)}}
    extractor = Extractor(config, view, shared["backbones"])
    if config.descriptor.fit == "gradient":
        shared["head"], fits = _fit_by_gradient(job, extractor, framings)
    else:
        fits = _fit_in_closed_form(job, extractor, framings)

    classes: dict[str, ProductClass] = {}
    model = Model(config, view, classes, shared, job.run)
    for (name, samples), fit in zip(images.classes.items(), fits, strict=True):
        key = hashlib.sha256(ascii((job.run, name)).encode()).hexdigest()[:12]
        calibration = fit.calibrate(config, ignored.get(name), config.false_alarm_rate)
        classes[name] = ProductClass(calibration, framings[name], key, fit.arrays)
        if job.workdir:
            Examples(job.workdir / EXAMPLES).write(
                key, [s.image for s in samples], fit.embeddings, view.white
            )
            for sample, scores, embedding in zip(samples, fit.patch_scores, fit.embeddings, strict=True):
                seen = Observation(name_of(sample.image), images.sizes[name], name, scores, embedding)
                job.gallery.add(LEAST_NORMAL, model.judge(seen), sample.image)
    return model
