"""A trained CMAN model of images."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from anomaly_jax import maps
from anomaly_jax.data.dataset import Sample
from anomaly_jax.data.labelled import read_labelled
from anomaly_jax.data.sources import Data
from anomaly_jax.detector import Detector, Picture
from anomaly_jax.prediction import Prediction, check_finite
from anomaly_jax.prefetch import batched
from cman_jax.core import CmanModel
from cman_jax.images.inputs import Inputs, inputs_of


class ImageModel(CmanModel, Detector):
    """Scores an image as a whole: how badly its memory rebuilds it, plus how unlikely its code is."""

    @cached_property
    def inputs(self) -> Inputs:
        return inputs_of(self.config, self.view, self.arrays, self.cache)

    def _draw(self, errors: np.ndarray | Callable[[], np.ndarray]) -> np.ndarray:
        return (
            maps.anomaly_map(errors() if callable(errors) else errors, self.config.map)
            * self.arrays["map_gain"]
        )

    def verdicts(self, pictures: Iterable[Picture]) -> Iterator[Prediction]:
        [(name, product)] = self.classes.items()
        thresholds = product.calibration.threshold, product.calibration.pixel_threshold
        # Only the small view of each picture waits for its batch to fill.
        light = ((picture.path, picture.pixels.shape[:2], picture.whole) for picture in pictures)
        for batch in batched(light, self.inputs.batch_size):
            samples, tracers = self.inputs([view for *_, view in batch])
            seen = self.core(samples)
            for i, ((path, size, _), terms) in enumerate(
                zip(batch, self.calibrated(seen.terms), strict=True)
            ):
                score, x_hat = sum(terms.values()), seen.x_hat[i].copy()
                check_finite(score, path)
                nearest = self.examples.nearest(product.examples_key, seen.z[i]) if self.examples else None
                draw = partial(self._draw, tracers[i](x_hat, seen.pull[i]))
                yield Prediction(score, *thresholds, name, size, draw, path, nearest, terms, x_hat)

    def test_samples(self, data: Data) -> list[Sample]:
        """In a labelled benchmark, the model's own class is the normal one."""
        if isinstance(data, str | Path) and (labelled := read_labelled(Path(data).expanduser())):
            return labelled.one_class(next(iter(self.classes)), self.config.protocol, self.config.seed).test
        return super().test_samples(data)
