"""A trained CMAN model of images."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from anomaly_jax.data.dataset import Sample
from anomaly_jax.data.sources import Data, read_benchmark
from anomaly_jax.export.exportable import ExportableDetector
from anomaly_jax.models import maps
from anomaly_jax.models.detector import EncodedImage, ScoringFn
from anomaly_jax.models.terms import ImageScore, Values
from cman_jax.core import State
from cman_jax.images.inputs import ErrorMapFn, Inputs, inputs_of, stack
from cman_jax.model import CmanModel


class Encoding(NamedTuple):
    sample: np.ndarray
    """The autoencoder's input."""
    error_map: ErrorMapFn


class ImageModel(CmanModel, ExportableDetector[State, None, Encoding]):
    """Scores an image as a whole: how badly its memory rebuilds it, plus how unlikely its code is."""

    @cached_property
    def inputs(self) -> Inputs:
        return inputs_of(self.config, self.input_spec, self.state.backbone, self.cache)

    @property
    def batch_size(self) -> int:
        return self.inputs.batch_size

    def encode(self, views: Sequence[Values], *, alone: bool) -> list[Encoding]:
        samples, error_maps = self.inputs(views, alone=alone)
        return [Encoding(samples[index], error_map) for index, error_map in enumerate(error_maps)]

    def _draw(self, errors: Values | Callable[[], Values]) -> Values:
        values = maps.anomaly_map(errors() if callable(errors) else errors, self.config.map)
        return values * np.asarray(self.state.map_gain)

    def _score(self, _name: str, images: list[EncodedImage[Encoding]]) -> list[ImageScore]:
        scores = self.scorer(stack([image.encoding.sample for image in images]))
        calibrated, results = self.calibrated(scores.terms), []
        for index, image in enumerate(images):
            terms = {name: values[index] for name, values in calibrated.items()}
            x_hat = scores.x_hat[index]
            draw = partial(self._draw, image.encoding.error_map(x_hat, scores.weighted_error[index]))
            scored = ImageScore(sum(terms.values()), terms, draw, scores.z[index], x_hat)  # type: ignore[arg-type]
            results.append(self.with_extra_terms(scored, image.view) if self.extra_terms.names else scored)
        return results

    def scoring_fn(self) -> ScoringFn[Encoding]:
        return self._score

    def test_samples(self, data: Data) -> list[Sample]:
        """In a labelled benchmark, the model's own class is the normal one."""
        if benchmark := read_benchmark(data):
            return benchmark.one_class(next(iter(self.classes)), self.config.protocol, self.config.seed).test
        return super().test_samples(data)
