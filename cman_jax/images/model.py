"""A trained CMAN model of images."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from itertools import chain
from typing import Any

from jaxtyping import Array

from anomaly_jax.data.dataset import Sample
from anomaly_jax.data.sources import Data, read_benchmark
from anomaly_jax.data.tiling import TileLayout
from anomaly_jax.models import maps
from anomaly_jax.models.detector import DecodedImage, Detector, Finish, in_batches
from anomaly_jax.models.prediction import Prediction, check_finite
from anomaly_jax.parallel import devices
from cman_jax.core import CmanModel, weigh
from cman_jax.images.inputs import Inputs, inputs_of


class ImageModel(CmanModel, Detector):
    """Scores an image as a whole: how badly its memory rebuilds it, plus how unlikely its code is."""

    @cached_property
    def inputs(self) -> Inputs:
        return inputs_of(self.config, self.input_spec, self.arrays, self.cache)

    def _draw(self, errors: Any) -> Any:
        values = maps.anomaly_map(errors() if callable(errors) else errors, self.config.map)
        return values * self.arrays["map_gain"]

    def _judge(self, numbered: tuple[int, list[DecodedImage]]) -> list[Prediction]:
        [(name, product)] = self.classes.items()
        number, batch = numbered
        thresholds = product.calibration.threshold, product.calibration.pixel_threshold
        verdicts = []
        samples, tracers = self.inputs([p.whole for p in batch], lone=number == 0 and len(batch) == 1)
        seen = self.core(samples)
        for i, ((path, pixels, _), terms) in enumerate(zip(batch, self.calibrated(seen.terms), strict=True)):
            score, x_hat, size = sum(terms.values()), seen.x_hat[i].copy(), pixels.shape[:2]
            check_finite(score, path)
            nearest = self.examples.nearest(product.examples_key, seen.z[i]) if self.examples else None
            draw = partial(self._draw, tracers[i](x_hat, seen.weighted_error[i]))
            verdicts.append(
                Prediction(
                    score,
                    *thresholds,
                    name,
                    size,
                    draw,
                    path,
                    nearest,
                    terms,
                    x_hat,
                    self.input_warning(batch[i], name),
                )
            )
        return verdicts

    def verdicts(self, pictures: Iterable[DecodedImage]) -> Iterator[Prediction]:
        batches = enumerate(in_batches(pictures, self.inputs.batch_size))
        return chain.from_iterable(devices.map_overlapped(self._judge, batches))

    def formula(self, cut: Callable[[TileLayout], Array], finish: Finish) -> Any:
        [product] = self.classes.values()
        samples, [tracer] = self.inputs.formula(cut(product.layout))
        seen = self.core(samples)
        terms = weigh(seen.terms, self.arrays["weights"], product.calibration.scale)
        return finish(
            0,
            sum(term[0] for term in terms.values()),
            self._draw(tracer(seen.x_hat[0], seen.weighted_error[0])),
        )

    def test_samples(self, data: Data) -> list[Sample]:
        """In a labelled benchmark, the model's own class is the normal one."""
        if labelled := read_benchmark(data):
            return labelled.one_class(next(iter(self.classes)), self.config.protocol, self.config.seed).test
        return super().test_samples(data)
