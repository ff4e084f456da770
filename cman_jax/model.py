"""What CMAN's models of images, vectors and video have in common."""

from functools import cached_property
from types import NoneType

from anomaly_jax.models.base_model import BaseModel, ProductClass
from anomaly_jax.models.terms import ImageScore, TermInput, Values, thumbnail_of
from cman_jax.core import SampleScorer, State, Terms, term_names, weigh
from cman_jax.settings import SCHEMA


class CmanModel(BaseModel[State, None]):
    """A trained CMAN. It has a single class."""

    schema = SCHEMA
    state_type = State
    class_state_type = NoneType

    @property
    def base_terms(self) -> dict[str, float]:
        return {name: self.config.score[name] for name in term_names(self.config)}

    @property
    def product(self) -> ProductClass[None]:
        """The one class."""
        [product] = self.classes.values()
        return product

    @cached_property
    def scorer(self) -> SampleScorer:
        return SampleScorer(self.config, self.state)

    def calibrated(self, terms: Terms) -> Terms:
        """Scales the terms so that they add up to 1 for a typical good input."""
        return weigh(terms, self.state.weights, self.product.calibration.scale)

    def with_extra_terms(self, base: ImageScore, resized: Values) -> ImageScore:
        """Adds the extra terms to a score. `resized` is the image at the size of the model's input."""
        seen, scale = TermInput(thumbnail_of(resized)), self.product.calibration.scale
        return self.extra_terms.combine(base, self.product.terms, seen, scale=scale)
