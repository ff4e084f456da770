"""The terms of a score.

A method's own terms add up to its base score. Extra terms stand beside that, each calibrated to the same
scale, and the score is the highest of them. An extra term is one file in the method's `terms` folder, which
defines a subclass of `Term`, and one entry in `config.terms`.
"""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import ClassVar, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from ml_collections import ConfigDict

from anomaly_jax.errors import UserError
from anomaly_jax.models.calibration import fit_upper_half
from anomaly_jax.ops.resample import linear_matrix, resample

THUMBNAIL_SIDE = 64
_CLEARLY_MORE = 1.1
_ENOUGH_IMAGES = 24
"""Fewer say little about how much a term varies, so its weight shrinks in proportion."""

Values: TypeAlias = Array | np.ndarray
Arrays: TypeAlias = dict[str, np.ndarray]
Descriptions: TypeAlias = dict[str, Values]
"""By the name of the term."""


def pooled(grid: Float[Values, "h w d"], cells: int) -> Float[Array, "cells cells d"]:
    """Smooth means over `cells` by `cells` parts of a grid."""
    return resample(jnp.asarray(grid, jnp.float32), *(linear_matrix(side, cells) for side in grid.shape[:2]))


class TermInput(NamedTuple):
    """What an extra term may look at, of one image or frame."""

    thumbnail: Float[Values, "64 64 3"]
    """The whole image, in which white is 1."""
    grids: Sequence[Float[Values, "h w d"]] = ()
    """Its grids of frozen features, if the method has any."""
    patch_scores: Float[Values, "h w"] | None = None
    """The raw score of each patch, if the method has any."""
    part: Float[Values, "h w"] | None = None
    """1 where the image counts, and 0 on the background. None if all of it counts."""
    part_share: Float[Values, ""] | float = 1.0
    """How much of the frame the part covers."""
    stillness: Float[Values, "64 64"] | None = None
    """Of video: 1 where the thumbnail has not changed lately, and 0 where something moves."""

    def part_in(self, cells: int) -> Float[Array, "cells cells 1"]:
        """How much each cell counts. One that lies half on the part counts in full."""
        if self.part is None:
            return jnp.ones((cells, cells, 1))
        return jnp.minimum(2 * pooled(self.part[..., None], cells), 1)


class Term(ABC):
    """A small model of good images. `describe` and `anomaly_map` must be pure, so that they can be exported.

    Args:
        settings: its entry in `config.terms`.
    """

    defaults: ClassVar[Mapping[str, object]] = {}
    """Its settings, besides the `weight` and the `handicap` that every term has."""
    has_own_map: ClassVar[bool] = True
    """If not, it judges the base map, and so points at the same places."""
    least_limit: ClassVar[float] = 0
    """Of video: the raw score below which it never alarms, however little the footage varies."""
    margin: ClassVar[float] = 1
    """Of video: how much more the raw score varies from day to day than it does within the footage."""
    power: ClassVar[float] = 1
    """Of video: the power of the raw score. A high one keeps a term out of the score until it is sure."""

    def __init__(self, settings: ConfigDict) -> None:
        self.settings = settings

    @abstractmethod
    def describe(self, image: TermInput) -> Float[Array, "..."]:
        """What it needs to know of an image. Training keeps this for every image, so it should be small."""

    @abstractmethod
    def fit(self, descriptions: Float[np.ndarray, "n ..."]) -> Arrays:
        """What it learns from good images."""

    def suits(self, descriptions: Float[np.ndarray, "n ..."]) -> bool:
        """Whether it can judge a product with these good images. If not, its value is 0."""
        return True

    @abstractmethod
    def extend(self, arrays: Arrays, descriptions: Float[np.ndarray, "n ..."]) -> Arrays:
        """The same after more good images, without the earlier ones."""

    @abstractmethod
    def anomaly_map(self, arrays: Arrays, description: Float[Array, "..."]) -> Float[Array, "h w"]:
        """How unusual each part of the image is, from 0 up. The highest value is the term's raw score."""


class TermState(NamedTuple):
    """A fitted and calibrated term. On the scale of the base score, its value is `gain * raw**power`."""

    gain: Float[np.ndarray, ""]
    power: Float[np.ndarray, ""]
    arrays: Arrays = {}  # noqa: RUF012 (a saved model leaves an empty dict out)


class ImageScore(NamedTuple):
    """What a model makes of one image, where 1 is a typical good image."""

    score: Float[Values, ""]
    terms: dict[str, Float[Values, ""]]
    anomaly_map: Float[Values, "h w"] | Callable[[], Values]
    """At the model's own resolution. If it is costly, a function that makes it."""
    embedding: Values | None = None
    """The vector by which the most similar good image is found."""
    reconstruction: Values | None = None
    part: Float[Values, "h w"] | None = None
    """What the model takes for the part, if it tells that from a background."""
    type_map: Int[Values, "h w"] | None = None
    """For each pixel of the anomaly map, the index of a taught type of defect, or -1 if it is unknown."""

    def drawn_map(self) -> Float[Values, "h w"]:
        return self.anomaly_map() if callable(self.anomaly_map) else self.anomaly_map


def find_term(package: str, name: str) -> type[Term]:
    """The subclass of `Term` in the module of this name, within a method's package of terms."""
    known = [module.name for module in pkgutil.iter_modules(import_module(package).__path__)]
    if name not in known:
        raise UserError(f"config.terms.{name} is not a term; there are: {', '.join(known) or 'none'}")
    module = import_module(f"{package}.{name}")
    own = (x for x in vars(module).values() if isinstance(x, type) and x.__module__ == module.__name__)
    return next(x for x in own if issubclass(x, Term))


def term_defaults(package: str, config: ConfigDict) -> dict[str, dict[str, object]]:
    """The settings of each term that the config names."""
    common = {"weight": 1.0, "handicap": 0.0}
    return {name: {**common, **find_term(package, name).defaults} for name in config.get("terms", ())}


@jax.jit
def thumbnail_of(view: Float[Values, "h w 3"]) -> Float[Array, "64 64 3"]:
    return pooled(view, THUMBNAIL_SIDE)


def resized(values: Float[Values, "h w"], shape: tuple[int, ...]) -> Float[Array, "H W"]:
    return resample(jnp.asarray(values)[..., None], *map(linear_matrix, values.shape, shape))[..., 0]


class ExtraTerms:
    """The extra terms that a config names. One whose weight is 0 is off.

    Args:
        package: the name of the method's package of terms.
    """

    def __init__(self, package: str, config: ConfigDict) -> None:
        entries = {name: entry for name, entry in sorted(config.terms.items()) if entry.weight}
        self._terms = {name: find_term(package, name)(entry) for name, entry in entries.items()}
        self.names = tuple(self._terms)
        self._calibrated_maps = jax.jit(self._mapped)
        self.describe = jax.jit(self._described)
        self._combine = jax.jit(self._combined)
        self._maps = {name: jax.jit(term.anomaly_map) for name, term in self._terms.items()}

    def _described(self, image: TermInput) -> Descriptions:
        return {name: term.describe(image) for name, term in self._terms.items()}

    def __getitem__(self, name: str) -> Term:
        return self._terms[name]

    def cross_fitted(
        self, name: str, descriptions: np.ndarray, folds: np.ndarray, learnt: np.ndarray, scored: np.ndarray
    ) -> Float[np.ndarray, " n"]:
        """The raw score of each `scored` image, from a term that was fitted without its fold."""
        raw = np.zeros(len(descriptions))
        for fold in np.unique(folds[scored]):
            arrays = jax.device_put(self._terms[name].fit(descriptions[learnt & (folds != fold)]))
            for index in np.flatnonzero(scored & (folds == fold)):
                raw[index] = np.max(np.asarray(self._maps[name](arrays, descriptions[index])))
        return raw

    def fit(
        self,
        images: Sequence[Descriptions],
        base_scores: Float[np.ndarray, " n"],
        *,
        folds: Int[np.ndarray, " n"],
        learnt: Bool[np.ndarray, " n"],
        calibrates: Bool[np.ndarray, " n"],
    ) -> tuple[dict[str, TermState], Float[np.ndarray, " calibrating"]]:
        """Fits each term, and scales it so that it varies over good images as the base score does.

        Its `weight` then multiplies its spread, and its `handicap` lowers it by so many standard deviations.

        Args:
            images: the descriptions of the training images.
            base_scores: their raw base scores. Only those of the images that calibrate are read.
            folds: an image that calibrates is scored by a term that was fitted without its fold.
            learnt: which images to learn from.

        Returns:
            The state of each term that suits these images, and the raw score of each image that calibrates.
        """
        states, scores = {}, base_scores[calibrates]
        for name, term in self._terms.items():
            base_centre, base_deviation = fit_upper_half(base_scores[calibrates])
            descriptions = np.stack([image[name] for image in images])
            if not term.suits(descriptions[learnt]):
                continue
            raw = self.cross_fitted(name, descriptions, folds, learnt, calibrates)
            centre, deviation = fit_upper_half(raw[calibrates])
            if calibrates.sum() < _ENOUGH_IMAGES:
                # The highest few values can be almost equal by chance, which would make the term too keen.
                deviation = max(deviation, float(np.log(raw[calibrates].clip(min=1e-6)).std(ddof=1)))
            spread = base_deviation * min(1, calibrates.sum() / _ENOUGH_IMAGES)
            power = term.settings.weight * spread / deviation
            gain = np.exp(base_centre - term.settings.handicap * spread - power * centre)
            states[name] = TermState(np.array(gain), np.array(power), term.fit(descriptions[learnt]))
            # A weak term only lifts the low scores to the median. That would hide the spread, from which
            # the threshold of few images is estimated.
            if calibrates.sum() >= _ENOUGH_IMAGES:
                scores = np.maximum(scores, gain * raw[calibrates] ** power)
        return states, scores

    def extend(self, states: dict[str, TermState], images: Sequence[Descriptions]) -> dict[str, TermState]:
        """With more good images. Each term keeps its scale."""
        extended = {}
        for name, state in states.items():
            descriptions = np.stack([image[name] for image in images])
            extended[name] = state._replace(arrays=self._terms[name].extend(state.arrays, descriptions))
        return extended

    def _mapped(
        self, states: dict[str, TermState], image: TermInput, scale: float, counts: Values | None = None
    ) -> dict[str, Array]:
        maps = {}
        for name, (gain, power, arrays) in states.items():
            term = self._terms[name]
            raw = term.anomaly_map(arrays, term.describe(image))
            if counts is not None and term.has_own_map:
                raw *= resized(counts, raw.shape) > 0.99
            maps[name] = gain / scale * jnp.exp(power * jnp.log(raw))
        return maps

    def maps(self, states: dict[str, TermState], image: TermInput, scale: float) -> dict[str, Array]:
        """Each fitted term's map, on the scale of the score. `scale` is the raw score of a typical image."""
        return self._calibrated_maps(states, image, scale)

    def _combined(
        self,
        base: tuple[Array, Array],
        states: dict[str, TermState],
        image: TermInput,
        scale: float,
        counts: Float[Array, "h w"] | None,
    ) -> tuple[Array, dict[str, Array], Array]:
        (score, anomaly_map), values = base, dict.fromkeys(self.names, jnp.zeros(()))
        for name, term_map in self._mapped(states, image, scale, counts).items():
            term = self._terms[name]
            values[name] = value = term_map.max()
            if term.has_own_map:
                peak, others = resized(term_map, anomaly_map.shape), score / _CLEARLY_MORE**2
                # A term with a handicap rises only in clear cases. The map of any other is narrowed, and
                # is shown only if it sees clearly more than the other terms do, because it is coarse.
                if not term.settings.handicap:
                    peak, others = value * ((peak - 1) / (value - 1)).clip(0, 1) ** 2, score
                is_clearer = value > _CLEARLY_MORE * jnp.maximum(others, 1)
                anomaly_map = jnp.where(is_clearer, jnp.maximum(anomaly_map, peak), anomaly_map)
            score = jnp.maximum(score, value)
        return score, values, anomaly_map

    def combine(
        self,
        base: ImageScore,
        states: dict[str, TermState],
        image: TermInput,
        *,
        scale: float,
        counts: Float[np.ndarray, "h w"] | None = None,
    ) -> ImageScore:
        """The base score with the extra terms beside it.

        Args:
            scale: the raw score of a typical good image.
            counts: 0 in the regions that this call ignores, and 1 elsewhere.
        """
        score, values, anomaly_map = self._combine(
            (base.score, base.drawn_map()), states, image, scale, counts
        )
        return base._replace(score=score, terms=base.terms | values, anomaly_map=anomaly_map)
