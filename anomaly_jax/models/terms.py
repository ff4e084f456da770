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

from anomaly_jax.data.images import resize_map
from anomaly_jax.errors import UserError
from anomaly_jax.models.calibration import fit_upper_half
from anomaly_jax.ops.resample import linear_matrix, resample

THUMBNAIL_SIDE = 64

Values: TypeAlias = Array | np.ndarray
Arrays: TypeAlias = dict[str, np.ndarray]
Descriptions: TypeAlias = dict[str, Values]
"""By the name of the term."""


class TermInput(NamedTuple):
    """What an extra term may look at, of one image or frame."""

    thumbnail: Float[Values, "64 64 3"]
    """The whole image, in which white is 1."""
    grids: Sequence[Float[Values, "h w d"]] = ()
    """Its grids of frozen features, if the method has any."""
    patch_scores: Float[Values, "h w"] | None = None
    """The raw score of each patch, if the method has any."""


class Term(ABC):
    """A small model of good images. `describe` and `anomaly_map` must be pure, so that they can be exported.

    Args:
        settings: its entry in `config.terms`.
    """

    defaults: ClassVar[Mapping[str, object]] = {}
    """Its settings, besides the `weight` that every term has."""

    def __init__(self, settings: ConfigDict) -> None:
        self.settings = settings

    @abstractmethod
    def describe(self, image: TermInput) -> Float[Array, "..."]:
        """What it needs to know of an image. Training keeps this for every image, so it should be small."""

    @abstractmethod
    def fit(self, descriptions: Float[np.ndarray, "n ..."]) -> Arrays:
        """What it learns from good images."""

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

    def drawn_map(self) -> Float[Values, "h w"]:
        return self.anomaly_map() if callable(self.anomaly_map) else self.anomaly_map


def find_term(package: str, name: str) -> type[Term]:
    """The subclass of `Term` in the module of this name, within a method's package of terms."""
    known = [module.name for module in pkgutil.iter_modules(import_module(package).__path__)]
    if name not in known:
        raise UserError(f"config.terms.{name} is not a term; there are: {', '.join(known) or 'none'}")
    members = vars(import_module(f"{package}.{name}")).values()
    return next(x for x in members if isinstance(x, type) and issubclass(x, Term) and x is not Term)


def term_defaults(package: str, config: ConfigDict) -> dict[str, dict[str, object]]:
    """The settings of each term that the config names."""
    return {name: {"weight": 1.0, **find_term(package, name).defaults} for name in config.get("terms", ())}


@jax.jit
def thumbnail_of(view: Float[Values, "h w 3"]) -> Float[Array, "64 64 3"]:
    return resample(jnp.asarray(view), *(linear_matrix(side, THUMBNAIL_SIDE) for side in view.shape[:2]))


@jax.jit
def _over(base: Float[Array, "H W"], term: Float[Array, "h w"], wins: Array) -> Float[Array, "H W"]:
    """Only the term that makes the score shows in the map. The others would only blur it."""
    enlarged = resample(term[..., None], *map(linear_matrix, term.shape, base.shape))[..., 0]
    return jnp.where(wins, jnp.maximum(base, enlarged), base)


class ExtraTerms:
    """The extra terms that a config names. One whose weight is 0 is off.

    Args:
        package: the name of the method's package of terms.
    """

    def __init__(self, package: str, config: ConfigDict) -> None:
        entries = {name: entry for name, entry in sorted(config.terms.items()) if entry.weight}
        self._terms = {name: find_term(package, name)(entry) for name, entry in entries.items()}
        self.names = tuple(self._terms)
        self._describe = {name: jax.jit(term.describe) for name, term in self._terms.items()}
        self._maps = {name: jax.jit(term.anomaly_map) for name, term in self._terms.items()}

    def describe(self, image: TermInput) -> Descriptions:
        return {name: describe(image) for name, describe in self._describe.items()}

    def _raw_map(
        self, name: str, arrays: Arrays, description: Values, ignored: Sequence[np.ndarray]
    ) -> Array:
        values = self._maps[name](arrays, description)
        for mask in ignored:
            values *= resize_map(mask, *values.shape) < 0.5
        return values

    def fit(
        self,
        images: Sequence[Descriptions],
        base_scores: Float[np.ndarray, " n"],
        *,
        folds: Int[np.ndarray, " n"],
        learnt: Bool[np.ndarray, " n"],
        calibrates: Bool[np.ndarray, " n"],
        ignored: Sequence[np.ndarray] = (),
    ) -> tuple[dict[str, TermState], Float[np.ndarray, " calibrating"]]:
        """Fits each term, and scales it so that it varies over good images as the base score does.

        Args:
            images: the descriptions of the training images.
            base_scores: their raw base scores. Only those of the images that calibrate are read.
            folds: an image that calibrates is scored by a term that was fitted without its fold.
            learnt: which images to learn from.
            ignored: masks of the regions that do not count.

        Returns:
            The state of each term, and the raw score of each image that calibrates.
        """
        states, scores = {}, base_scores[calibrates]
        for name, term in self._terms.items():
            base_centre, base_deviation = fit_upper_half(base_scores[calibrates])
            descriptions, raw = np.stack([image[name] for image in images]), np.zeros(len(images))
            for fold in np.unique(folds[calibrates]):
                arrays = jax.device_put(term.fit(descriptions[learnt & (folds != fold)]))
                for index in np.flatnonzero(calibrates & (folds == fold)):
                    raw[index] = self._raw_map(name, arrays, descriptions[index], ignored).max()
            centre, deviation = fit_upper_half(raw[calibrates])
            power = term.settings.weight * base_deviation / deviation
            gain = np.exp(base_centre - power * centre)
            states[name] = TermState(np.array(gain), np.array(power), term.fit(descriptions[learnt]))
            scores = np.maximum(scores, gain * raw[calibrates] ** power)
        return states, scores

    def extend(self, states: dict[str, TermState], images: Sequence[Descriptions]) -> dict[str, TermState]:
        """With more good images. Each term keeps its scale."""
        extended = {}
        for name, term in self._terms.items():
            descriptions = np.stack([image[name] for image in images])
            extended[name] = states[name]._replace(arrays=term.extend(states[name].arrays, descriptions))
        return extended

    def combine(
        self,
        base: ImageScore,
        states: dict[str, TermState],
        image: TermInput,
        *,
        scale: float,
        ignored: Sequence[np.ndarray] = (),
    ) -> ImageScore:
        """The base score with the extra terms beside it.

        Args:
            scale: the raw score of a typical good image.
            ignored: masks of the regions that do not count.
        """
        maps = {}
        for name, description in self.describe(image).items():
            gain, power, arrays = states[name]
            raw = self._raw_map(name, arrays, description, ignored)
            maps[name] = gain / scale * jnp.exp(power * jnp.log(raw))
        values = {name: term_map.max() for name, term_map in maps.items()}
        score = jnp.max(jnp.stack([base.score, *values.values()]))
        anomaly_map = base.drawn_map()
        for name, term_map in maps.items():
            anomaly_map = _over(anomaly_map, term_map, values[name] >= score)
        return base._replace(score=score, terms=base.terms | values, anomaly_map=anomaly_map)
