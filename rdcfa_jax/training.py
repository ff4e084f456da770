"""From good images to a calibrated model."""

import hashlib
import logging
from collections.abc import Iterator
from functools import partial

import numpy as np

from anomaly_jax.backbones import BACKBONES
from anomaly_jax.data.feature_store import FeatureStore
from anomaly_jax.data.ignore_masks import read_ignore_masks
from anomaly_jax.data.images import name_of, read_image
from anomaly_jax.data.tiling import InputSpec, TileLayout
from anomaly_jax.models.base_model import ProductClass
from anomaly_jax.models.calibration import images_needed
from anomaly_jax.models.examples import EXAMPLES, Examples
from anomaly_jax.models.prediction import check_min_area
from anomaly_jax.models.screening import screen
from anomaly_jax.models.state import ArrayTree, from_tree, to_tree
from anomaly_jax.models.terms import ExtraTerms
from anomaly_jax.parallel import devices, hosts
from anomaly_jax.report.gallery import LEAST_NORMAL
from anomaly_jax.system.progress import progress
from anomaly_jax.training.checkpoints import Checkpoints
from anomaly_jax.training.holdout import held_out
from anomaly_jax.training.images import TrainingJob
from anomaly_jax.training.workdir import CHECKPOINTS
from rdcfa_jax.class_fit import MIN_IMAGES, ClassFit, describe_image, image_scores
from rdcfa_jax.closed_form.fitting import fit_class
from rdcfa_jax.closed_form.state import ClosedFormClass
from rdcfa_jax.feature_cache import ImageToRead, cache_features, cached, feature_records
from rdcfa_jax.features import Extractor, branches
from rdcfa_jax.framing import in_the_frame, tiles_for, with_fill
from rdcfa_jax.learned.fitting import Trainer
from rdcfa_jax.learned.head import LearnedHead
from rdcfa_jax.learned.state import LearnedShared
from rdcfa_jax.model import Model, State
from rdcfa_jax.settings import SCHEMA

log = logging.getLogger(__name__)

Layouts = dict[str, TileLayout]


def _score_records(
    head: LearnedHead, store: FeatureStore, name: str, records: range
) -> tuple[np.ndarray, np.ndarray]:
    """The patch scores and the embedding of each record, which are of the class of this name."""

    def score(record: int) -> list[np.ndarray]:
        features = cached(store, record)
        return [np.asarray(head.scorer(name)(features.grids)), np.asarray(features.embedding)]

    rows = hosts.map_over_hosts(partial(devices.map_over_devices, score), records)
    scores, embeddings = zip(*progress(rows, f"calibrating {name}", len(records)), strict=True)
    return np.stack(scores), np.stack(embeddings)


def _fit_by_gradient(
    job: TrainingJob, extractor: Extractor, terms: ExtraTerms, layouts: Layouts
) -> tuple[LearnedShared, list[ClassFit]]:
    """φ is shaped by every image that it trains on, so some are held out to calibrate it."""
    config, classes = job.config, job.images.classes
    to_read, records, held = list[ImageToRead](), {}, {}
    for name, images in classes.items():
        records[name] = range(len(to_read), len(to_read) + len(images.samples))
        to_read += [
            ImageToRead(partial(read_image, sample.image), layouts[name]) for sample in images.samples
        ]
        wanted = images_needed(config.false_alarm_rate)
        held[name] = held_out(images.groups, shares=(0, 0.25), wanted=wanted, seed=config.seed)
    features = hosts.map_over_hosts(partial(feature_records, extractor), to_read)
    with cache_features(features, len(to_read), job.workdir) as store:
        members = [np.array(records[name])[~held[name]] for name in classes]
        shared, states = Trainer(config, store, members).run(job.workdir and job.workdir / CHECKPOINTS)
        head = LearnedHead(config, shared, dict(zip(classes, states, strict=True)), extractor.widths)
        fits = []
        for (name, images), state in zip(classes.items(), states, strict=True):
            patch_scores, embeddings = _score_records(head, store, name, records[name])
            unseen, layout = held[name], layouts[name]
            scores, levels = image_scores(patch_scores, config, layout.cleared)
            calibrates, outlier, close = np.zeros((3, len(unseen)), bool)
            outlier[unseen], calibrates[unseen], close[unseen] = screen(scores[unseen], images.groups[unseen])
            descriptions = [
                describe_image(terms, extractor.input_spec, to_read[record], cached(store, record).grids, own)
                for record, own in zip(records[name], patch_scores, strict=True)
                if terms.names
            ]
            term_states, scores = terms.fit(
                descriptions,
                scores,
                folds=unseen.astype(int),
                learnt=~outlier,
                calibrates=calibrates,
            )
            levels = levels[calibrates]
            fits.append(
                ClassFit(state, patch_scores, embeddings, outlier, close, scores, levels, term_states)
            )
    return shared, fits


def _fit_in_closed_form(
    job: TrainingJob, extractor: Extractor, terms: ExtraTerms, layouts: Layouts
) -> Iterator[ClassFit]:
    """Class by class, with a checkpoint after each. Hosts take the classes in turn."""
    checkpoints = Checkpoints(job.workdir and job.workdir / CHECKPOINTS)
    names = list(job.images.classes)
    done = checkpoints.latest()
    for number, name in enumerate(names[:done], start=1):
        log.info("%s: resuming from its checkpoint", name)
        yield from_tree(ClassFit, checkpoints.restore(number))

    def fit(name: str) -> ArrayTree:
        log.info("%s: fitting", name)
        images = job.images.classes[name]
        return to_tree(fit_class(job.config, extractor, terms, images, layouts[name], folder=job.workdir))

    for number, tree in enumerate(
        hosts.map_over_hosts(partial(map, fit), names[done:], block=1), start=done + 1
    ):
        checkpoints.save(number, tree)
        yield from_tree(ClassFit, tree)


def _fit_input_spec(job: TrainingJob, layouts: Layouts) -> InputSpec:
    """In the usual shape of the classes' tiles."""
    options, aspects = job.config.view, []
    for name, (height, width) in job.images.sizes.items():
        rows, columns = layouts[name].tiles
        aspects.append(width / columns / (height / rows))
    stride = BACKBONES[branches(job.config)[0].backbone.name].stride
    return InputSpec.fit(options.size, aspects if options.keep_aspect else [1], stride, job.images.white)


def _show_learnt(job: TrainingJob, model: Model, name: str, fit: ClassFit) -> None:
    """Keeps thumbnails of a class's images, and gives the report those that look least normal."""
    if not job.workdir:
        return
    found, product, learnt = job.images.classes[name], model.classes[name], np.flatnonzero(~fit.outlier)
    images = [found.samples[index].image for index in learnt]
    examples = Examples(job.workdir / EXAMPLES)
    examples.write(product.examples_key, images, fit.embeddings[learnt], model.input_spec.white)
    focus = fit.state.focus if isinstance(fit.state, ClosedFormClass) else None
    for index, image in zip(learnt, images, strict=True):
        scored = model.patch_term(name, fit.patch_scores[index], fit.embeddings[index], product.layout.masks)
        window = None if focus is None or fit.starts is None else focus.window(fit.starts[index])
        scored = in_the_frame(scored, product.layout._replace(window=window))
        job.gallery.add(LEAST_NORMAL, model.verdict(name, scored, name_of(image), found.size), image)


def _what_it_sees(model: Model, name: str, size: tuple[int, int]) -> str:
    text = f"can find defects from about {model.visible_size(name, size)} pixels wide"
    if model.config.smallest_defect:
        return text
    return f"{text}; for smaller ones, give --config.smallest_defect=PIXELS"


def train(job: TrainingJob) -> Model:
    """Fits every class by the config's recipe, and calibrates its threshold."""
    config, images = job.config, job.images
    images.require(MIN_IMAGES)
    ignored, layouts = read_ignore_masks(config.ignore_mask, images.classes, sizes=images.sizes), {}
    for name, size in images.sizes.items():
        check_min_area(config.min_defect_area, size)
        layouts[name] = TileLayout(tiles_for(config, size), ignored.get(name))
    input_spec = _fit_input_spec(job, layouts)
    backbones = {branch.name: branch.backbone.pretrained(config.weights) for branch in branches(config)}
    extractor, terms = Extractor(config, input_spec, backbones), ExtraTerms(SCHEMA.terms_package, config)
    if extractor.glances:
        layouts = {name: with_fill(input_spec, images.classes[name], own) for name, own in layouts.items()}
    if config.descriptor.fit == "gradient":
        head, fits = _fit_by_gradient(job, extractor, terms, layouts)
    else:
        head, fits = None, list(_fit_in_closed_form(job, extractor, terms, layouts))

    classes = {}
    for (name, found), fit in zip(images.classes.items(), fits, strict=True):
        classes[name] = ProductClass(
            calibration=fit.calibrate(config.false_alarm_rate, found.one_part),
            state=fit.state,
            terms=fit.terms,
            layout=layouts[name],
            examples_key=hashlib.sha256(ascii((job.run, name)).encode()).hexdigest()[:12],
            grey=found.grey,
        )
        job.outliers.extend(found.samples[index] for index in np.flatnonzero(fit.outlier))
    model = Model(config, input_spec, classes, State(backbones, head), job.run)
    for name, fit in zip(classes, fits, strict=True):
        _show_learnt(job, model, name, fit)
        if config.descriptor.fit == "closed_form":
            log.info("%s: %s", name, _what_it_sees(model, name, images.sizes[name]))
    return model
