"""What every trained model of images does: read them, and give verdicts.

A method supplies three pure steps: `encode`, `classify` and `scoring_fn`. Prediction and the ONNX file both
run these, so they cannot drift apart.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Float

from anomaly_jax.data.dataset import Sample
from anomaly_jax.data.dataset_stats import pixel_digest
from anomaly_jax.data.images import ImageSource, name_of, read_image
from anomaly_jax.data.layout.listing import expand_folders
from anomaly_jax.data.sources import Data, as_images, read_dataset
from anomaly_jax.data.tiling import TileLayout
from anomaly_jax.errors import UnreadableImage, UserError
from anomaly_jax.models.base_model import BaseModel, ClassState, State
from anomaly_jax.models.input_checks import input_warning
from anomaly_jax.models.prediction import Prediction, check_finite, label_regions
from anomaly_jax.models.terms import ImageScore, Values
from anomaly_jax.models.trade_off import Labelled
from anomaly_jax.parallel import devices
from anomaly_jax.parallel.prefetch import prefetch
from anomaly_jax.system.progress import progress

Encoding = TypeVar("Encoding")
OnError = Callable[[int, UnreadableImage], None]

_BATCH_BYTES = 2**27


class EncodedImage(NamedTuple, Generic[Encoding]):
    """An image on its way from `encode` to its score."""

    encoding: Encoding
    view: Float[Values, "h w 3"]
    """The whole image, at the size of the model's input."""
    cut: Callable[[TileLayout], Sequence[Values]]
    """Gives its tiles."""
    size: tuple[int, int]


ScoringFn = Callable[[str, list[EncodedImage[Encoding]]], list[ImageScore]]
"""Scores images that were all recognised as the class of this name."""


class Inspected(NamedTuple):
    pixels: np.ndarray
    verdict: Prediction


class _Decoded(NamedTuple):
    path: str | None
    pixels: np.ndarray
    view: np.ndarray


_Batch = list[_Decoded | UnreadableImage]


def _in_batches(images: Iterable[_Decoded | UnreadableImage], size: int) -> Iterator[_Batch]:
    """Lists of `size` images, or of fewer where they are large."""
    batch: _Batch = []
    held = 0
    for image in images:
        batch.append(image)
        held += image.pixels.nbytes if isinstance(image, _Decoded) else 0
        if len(batch) == size or held > _BATCH_BYTES:
            yield batch
            batch, held = [], 0
    if batch:
        yield batch


class Detector(BaseModel[State, ClassState], Generic[State, ClassState, Encoding]):
    """A trained model of images."""

    @property
    @abstractmethod
    def batch_size(self) -> int:
        """The most images that `encode` takes at a time."""

    @abstractmethod
    def encode(self, views: Sequence[Values], *, alone: bool) -> list[Encoding]:
        """The features of whole images.

        Args:
            alone: whether this is one image, and no batch will follow.
        """

    def classify(self, encodings: list[Encoding]) -> Sequence[int | Values]:
        """The index of each image's class."""
        return [0] * len(encodings)

    def before_choice(self, index: Values, image: EncodedImage[Encoding]) -> EncodedImage[Encoding]:
        """For an export: does the work that needs the class, but runs the same network for all classes.

        The ONNX file would otherwise hold that network once for each class.
        """
        return image

    @abstractmethod
    def scoring_fn(self) -> ScoringFn[Encoding]:
        """The function that scores encoded images. A method may add options, which `predict` then takes."""

    def _decode(self, source: ImageSource) -> _Decoded | UnreadableImage:
        try:
            pixels = read_image(source)
            return _Decoded(name_of(source), pixels, self.input_spec.cut(pixels)[0])
        except UnreadableImage as error:
            return error
        except MemoryError as cause:
            failure = UnreadableImage(f"{name_of(source) or 'an image'}: there is not enough memory for it")
            failure.__cause__ = cause
            return failure

    def verdict(
        self, class_name: str, scored: ImageScore, path: str | None, size: tuple[int, int]
    ) -> Prediction:
        """Compares a score with the threshold of its class."""
        product = self.classes[class_name]
        check_finite(float(scored.score), path)
        nearest = None
        if self.examples and scored.embedding is not None:
            nearest = self.examples.nearest(product.examples_key, np.asarray(scored.embedding))
        return Prediction(
            score=float(scored.score),
            threshold=product.calibration.threshold,
            pixel_threshold=product.calibration.pixel_threshold,
            class_name=class_name,
            size=size,
            map_source=scored.anomaly_map if callable(scored.anomaly_map) else np.asarray(scored.anomaly_map),
            path=path,
            nearest_normal=nearest,
            terms={name: float(value) for name, value in scored.terms.items()},
            part=None if scored.part is None else np.asarray(scored.part),
            type_map=None if scored.type_map is None else np.asarray(scored.type_map),
            type_names=self.defect_types,
            model_id=self.id,
            reconstruction=None if scored.reconstruction is None else np.array(scored.reconstruction),
        )

    def _verdicts(self, score: ScoringFn[Encoding], images: list[_Decoded], alone: bool) -> list[Prediction]:
        encodings = self.encode([image.view for image in images], alone=alone)
        names = list(self.classes)
        found = [names[int(index)] for index in self.classify(encodings)]
        encoded = [
            EncodedImage(encoding, view, partial(self.input_spec.cut, pixels), pixels.shape[:2])
            for encoding, (_, pixels, view) in zip(encodings, images, strict=True)
        ]
        verdicts = {}
        for name in set(found):
            members = [index for index, other in enumerate(found) if other == name]
            for index, scored in zip(members, score(name, [encoded[i] for i in members]), strict=True):
                path, pixels, _ = images[index]
                warning = input_warning(pixels, self.input_spec.white, self.classes[name].grey)
                verdicts[index] = replace(self.verdict(name, scored, path, pixels.shape[:2]), warning=warning)
        return [verdicts[index] for index in range(len(images))]

    def inspect(self, images: Iterable[ImageSource], **options: Any) -> Iterator[Inspected | UnreadableImage]:
        """For each image in order: its pixels and its verdict, or why it cannot be read.

        Args:
            **options: those of the method's `scoring_fn`.
        """
        score = self.scoring_fn(**options)

        def inspect_batch(numbered: tuple[int, _Batch]) -> list[Inspected | UnreadableImage]:
            number, batch = numbered
            readable = [image for image in batch if isinstance(image, _Decoded)]
            alone = number == 0 and len(batch) == 1
            verdicts = iter(self._verdicts(score, readable, alone) if readable else ())
            return [Inspected(x.pixels, next(verdicts)) if isinstance(x, _Decoded) else x for x in batch]

        batches = enumerate(_in_batches(prefetch(self._decode, images), self.batch_size))
        return chain.from_iterable(devices.map_overlapped(inspect_batch, batches))

    def stream(
        self, images: ImageSource | Iterable[ImageSource], *, on_error: OnError | None = None, **options: Any
    ) -> Iterator[Prediction]:
        """Inspects images in constant memory. It reads a few images ahead.

        Args:
            images: files, folders, PIL images or arrays.
            on_error: is called with the index and the error of each unreadable image, which is then skipped.
                Without it, the error is raised.
            **options: those of the method's `scoring_fn`.

        Returns:
            The verdicts, in the order of the images.
        """
        results = self.inspect(expand_folders(as_images(images)), **options)

        def verdicts() -> Iterator[Prediction]:
            for index, result in enumerate(results):
                if isinstance(result, Inspected):
                    yield result.verdict
                elif on_error:
                    on_error(index, result)
                else:
                    raise result

        return verdicts()

    def predict(
        self, images: ImageSource | Iterable[ImageSource], *, on_error: OnError | None = None, **options: Any
    ) -> list[Prediction]:
        """Takes the arguments of `stream`, and returns its verdicts as a list."""
        return list(progress(self.stream(images, on_error=on_error, **options), "inspecting"))

    def recognise(self, images: Sequence[ImageSource], *, unreadable: str | None = None) -> list[str]:
        """The class of each image, without scoring it.

        Args:
            unreadable: what to return for an image that cannot be read. Without it, the error is raised.
        """
        names, found = list(self.classes), list[str]()
        if len(names) == 1:
            return names * len(images)
        for batch in _in_batches(prefetch(self._decode, images), self.batch_size):
            views = [image.view for image in batch if isinstance(image, _Decoded)]
            indices = iter(self.classify(self.encode(views, alone=False)) if views else ())
            for image in batch:
                if isinstance(image, _Decoded):
                    found.append(names[int(next(indices))])
                elif unreadable is None:
                    raise image
                else:
                    found.append(unreadable)
        return found

    def warm_up(self) -> None:
        """Compiles what a verdict needs, so that the first real image is as quick as the rest."""
        blank = np.zeros(self.image_size or (self.input_spec.height, self.input_spec.width), np.uint8)
        [verdict] = self.stream(blank)
        label_regions(verdict.coarse_map > 0)

    def test_samples(self, data: Data) -> list[Sample]:
        """The labelled images that this model is to be measured on."""
        return read_dataset(data, for_testing=True).test

    def labelled_scores(self, data: Data) -> dict[str, Labelled]:
        samples = self.test_samples(data)
        scores: dict[tuple[str, bool], list[float]] = {}
        results = progress(self.inspect([sample.image for sample in samples]), "inspecting", len(samples))
        for sample, result in zip(samples, results, strict=True):
            if isinstance(result, UnreadableImage):
                raise result
            digest, verdict = pixel_digest(result.pixels), result.verdict
            if sample.anomalous:
                is_learnt = self.was_taught(digest)
            else:
                # An image that scores below every unseen one is probably a copy of a training image.
                lowest = min(self.classes[verdict.class_name].calibration.scores)
                is_learnt = self.has_learnt(digest) or verdict.score < lowest
            if not is_learnt:
                scores.setdefault((verdict.class_name, sample.anomalous), []).append(verdict.score)
        if not any(anomalous for _, anomalous in scores):
            raise UserError(
                "fitting a threshold needs defective images that were not taught, "
                "in a folder such as bad/ or test/<defect>/"
            )
        return {
            name: Labelled(scores.get((name, False), ()), scores.get((name, True), ()))
            for name in self.classes
        }
