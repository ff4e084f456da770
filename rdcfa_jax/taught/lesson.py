"""Teaches one class: chooses the patches of each defect, checks the examples, and fits the term."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, cast

import jax
import numpy as np

from anomaly_jax.data.dataset import Sample
from anomaly_jax.data.dataset_stats import ClassImages, short_digests
from anomaly_jax.data.images import ImageSource, name_of, read_image
from anomaly_jax.errors import UserError
from anomaly_jax.models.base_model import ProductClass
from anomaly_jax.models.prediction import Prediction
from anomaly_jax.ops.precision import resolve_precision
from anomaly_jax.parallel import devices
from anomaly_jax.report.gallery import NOT_TAUGHT, TAUGHT_DEFECTS, Gallery
from anomaly_jax.system.progress import progress
from rdcfa_jax.closed_form.state import ClosedFormClass
from rdcfa_jax.taught import fitting, raising
from rdcfa_jax.taught.head import Examples, patch_vectors, raw_score
from rdcfa_jax.taught.look import Look

if TYPE_CHECKING:
    from rdcfa_jax.model import Model

log = logging.getLogger(__name__)

Product = ProductClass[ClosedFormClass]

MIN_GOOD_IMAGES = 8
_MOST_GOOD_IMAGES = 200
_LOOKS_GOOD, _LOOKS_GOOD_ALONE = 0.9, 0.75
"""An unmarked example is left out if it scores no higher than this share of the good images do."""
_MIRRORS = (1,), (0,), (0, 1)
"""The axes of each mirrored copy. A crack is a crack whichever way it runs."""
_SAME_SPOT = 0.8
"""The cosine above which two patches show the same spot."""


class Defect(NamedTuple):
    """An example, as it was given."""

    sample: Sample
    name: str
    digest: bytes
    mask: np.ndarray | None


class _View(NamedTuple):
    look: Look
    vectors: np.ndarray


@dataclass
class _Seen:
    defect: Defect
    verdict: Prediction
    look: Look
    vectors: np.ndarray
    patches: np.ndarray
    """The indices of the vectors that are taken for the defect."""
    mirrors: list[_View]
    """For each of `_MIRRORS`."""

    def mirrored_patches(self) -> np.ndarray:
        """The vectors of the defect in its mirrored copies."""
        mask = self.look.in_the_frame(self.patches) if self.defect.mask is None else self.defect.mask
        found = [
            vectors[look.marked(np.flip(mask, axes))[: len(self.patches)]]
            for axes, (look, vectors) in zip(_MIRRORS, self.mirrors, strict=True)
        ]
        return np.vstack(found)


class Taught(NamedTuple):
    product: Product
    defects: list[Defect]
    """Those that were not left out."""
    good: list[Sample]
    scores_before: list[float]
    """What the model made of those defects before."""


class Lesson:
    """Changes the taught term of one class of a model."""

    def __init__(self, model: "Model", name: str) -> None:
        self._model, self._name, self._product = model, name, cast(Product, model.classes[name])
        self._dtype = resolve_precision(model.config.precision)
        self._known, banks = self._product.state.taught, self._product.state.banks
        self._whitenings = self._known.whitenings if self._known else list(map(fitting.whitening_of, banks))
        self._on_device = jax.device_put(self._whitenings)

    def _look_at(self, images: Sequence[ImageSource]) -> Iterable[Look]:
        looks = devices.map_overlapped(partial(self._model.look, self._name), images)
        return progress(looks, f"looking at {self._name}", len(images))

    def _vectors(self, look: Look) -> np.ndarray:
        """Those of patches that do not count are 0, so they are like nothing."""
        vectors = np.asarray(patch_vectors(self._on_device, look.grids, self._dtype))
        return (vectors * (np.asarray(look.counts).reshape(-1, 1) > 0.5)).astype(np.float16)

    def _see(self, defect: Defect) -> _Seen:
        pixels = read_image(defect.sample.image)
        look, *mirrors = self._look_at([defect.sample.image, *(np.flip(pixels, axes) for axes in _MIRRORS)])
        patches = look.hottest() if defect.mask is None else look.marked(defect.mask)
        if defect.mask is not None and np.asarray(look.counts).flat[patches].max() <= 0.5:
            raise UserError(
                f"{defect.name}: its defect is marked where nothing counts: on the background, or under "
                "the ignore mask. Correct the mark, or train with --config.background.counts=true"
            )
        verdict = self._model.verdict(self._name, self._model.finished(self._name, look), None, look.size)
        views = [_View(x._replace(grids=()), self._vectors(x)) for x in (look, *mirrors)]
        return _Seen(defect, verdict, *views[0], patches, views[1:])

    def _examples(self, seen: Sequence[_Seen]) -> tuple[Examples, tuple[str, ...]]:
        """The new examples and then the earlier ones, and the names of their types.

        An image that is taught again replaces its earlier example.
        """
        patches = [np.vstack([x.vectors[x.patches], x.mirrored_patches()]) for x in seen]
        mirrored = [np.arange(len(own)) >= len(x.patches) for own, x in zip(patches, seen, strict=True)]
        types = [x.defect.sample.defect_type for x in seen]
        scores = [float(x.look.scored.score) for x in seen]
        digests = [short_digests([x.defect.digest])[0] for x in seen]
        if old := self._known and self._known.examples:
            for owner in np.flatnonzero(~np.isin(old.digests, digests)):
                patches.append(old.patches[old.owners == owner])
                mirrored.append(old.mirrored[old.owners == owner])
                types.append(self._product.defect_types[old.types[owner]])
                scores.append(old.untaught_scores[owner])
                digests.append(old.digests[owner])
        names = tuple(sorted(set(types)))
        examples = Examples(
            patches=np.vstack(patches),
            owners=np.repeat(np.arange(len(patches), dtype=np.int32), [len(x) for x in patches]),
            mirrored=np.concatenate(mirrored),
            types=np.array([names.index(name) for name in types], np.int32),
            untaught_scores=np.array(scores, np.float32),
            digests=np.array(digests, np.int64),
        )
        return examples, names

    def _checked(self, seen: list[_Seen], good: np.ndarray, groups: np.ndarray) -> list[_Seen]:
        """Without the unmarked examples that look good. A faint one may be located by the others."""
        calibration, (examples, _) = self._product.calibration, self._examples(seen)
        faint = [
            x for x in seen if x.defect.mask is None and float(x.look.scored.score) <= calibration.threshold
        ]
        if not faint:
            return seen
        usual_evidence = fitting.cross_fitted_evidence(examples, good, groups)
        noise = fitting.noise_of(usual_evidence)
        limit = np.quantile(raw_score(usual_evidence, noise), _LOOKS_GOOD)
        regression, kept = fitting.fit(examples, np.concatenate(good)), []
        for owner, example in enumerate(seen):
            others = fitting.Regression.solve(examples, regression.good, without=owner)
            is_alone = np.count_nonzero(examples.types == examples.types[owner]) == 1
            usual = np.quantile(calibration.scores, _LOOKS_GOOD_ALONE if is_alone else _LOOKS_GOOD)
            if not any(example is x for x in faint):
                kept.append(example)
            elif raw_score(others.of_image(example.vectors), noise) > limit:
                values = np.asarray(raw_score(others.evidence(example.vectors), noise))
                kept.append(replace(example, patches=example.look.hottest(values)))
            elif example.look.scored.score > usual:
                kept.append(example)
        return kept

    def _good_patches(self, images: ClassImages, examples: Examples) -> tuple[np.ndarray, list[int]]:
        """The candidates of some good images, and the indices of those images."""
        count = len(images.samples)
        some = np.unique(np.linspace(0, count - 1, min(count, _MOST_GOOD_IMAGES)).astype(int)).tolist()
        patches, used = [], []
        for index, look in zip(some, self._look_at([images.samples[i].image for i in some]), strict=True):
            if look.scored.score <= self._product.calibration.threshold:
                patches.append(fitting.candidates(self._vectors(look), examples))
                used.append(index)
            else:
                log.warning(
                    "Leaving out %s: it is given as good, but is anomalous. If it is good, use extend",
                    name_of(images.samples[index].image) or "an image",
                )
        return np.array(patches), used

    def teach(self, defects: Sequence[Defect], images: ClassImages, gallery: Gallery) -> Taught:
        """Adds defects to what the class knows.

        Args:
            images: good images of the class.
            gallery: takes each example, with what was taken for its defect.
        """
        given = list(map(self._see, defects))
        good, used = self._good_patches(images, self._examples(given)[0])
        groups = np.unique(images.groups[used], return_inverse=True)[1]
        if (parts := len(set(groups))) < MIN_GOOD_IMAGES:
            raise UserError(
                f"'{self._name}' needs at least {MIN_GOOD_IMAGES} different images in good/ that the model "
                f"passes, and has {parts}. They may be the ones that it was trained on"
            )
        seen = self._checked(given, good, groups)
        for example in given:
            kept = next((x for x in seen if x.defect is example.defect), None)
            _show(kept or example, gallery, is_taught=kept is not None)
        if not seen:
            return Taught(self._product, [], [], [])
        examples, types = self._examples(seen)
        raised, scored = self._known.raised if self._known else {}, [x.look.scored for x in seen]
        wanted = raising.factors_for(scored, self._model.config.terms, self._product.calibration.threshold)
        factors = {name: factor for name, factor in wanted.items() if name not in raised}
        examples.untaught_scores[: len(seen)] = [raising.raised_score(x, factors) for x in scored]
        evidence = fitting.cross_fitted_evidence(examples, good, groups)
        worst = np.array([evidence[groups == group].max(axis=0) for group in range(parts)])
        regression = fitting.fit(examples, np.concatenate(good), self._known and self._known.good)
        term, calibration = fitting.calibrated(
            self._whitenings,
            regression,
            worst,
            self._product.calibration,
            self._model.config.false_alarm_rate,
        )
        state = self._product.state._replace(taught=term._replace(raised=raised | factors))
        return Taught(
            replace(
                raising.with_raised_terms(self._product, factors),
                state=state,
                calibration=calibration,
                defect_types=types,
            ),
            [x.defect for x in seen],
            [images.samples[index] for index in used],
            [x.verdict.score for x in seen],
        )

    def extend(self, samples: Sequence[Sample], extended: Product) -> Product:
        """Keeps the term in a class that has learnt more good images, and makes it pass them."""
        if (term := self._known) is None:
            return extended
        images, now_normal = [], np.zeros(len(term.examples.types), bool)
        for look in self._look_at([sample.image for sample in samples]):
            vectors = self._vectors(look)
            images.append(fitting.candidates(vectors, term.examples))
            unusual = vectors[look.heat.ravel() > self._product.calibration.pixel_threshold]
            cosines = fitting.cosines(unusual, term.examples.patches)
            now_normal[term.examples.owners[(cosines > _SAME_SPOT).any(axis=0)]] = True
        term, calibration = fitting.with_more_good(term, extended.calibration, images, now_normal)
        return replace(extended, state=extended.state._replace(taught=term), calibration=calibration)


def _show(example: _Seen, gallery: Gallery, *, is_taught: bool) -> None:
    defect = example.defect
    verdict = replace(example.verdict, path=f"{defect.name} ({defect.sample.defect_type})")
    if is_taught:
        gallery.add(TAUGHT_DEFECTS, verdict, defect.sample.image, example.look.in_the_frame(example.patches))
        return
    gallery.add(NOT_TAUGHT, verdict, defect.sample.image)
    log.warning(
        "Leaving out %s: it looks like a good image. If it shows a defect, mark it with a mask or a box",
        defect.name,
    )
