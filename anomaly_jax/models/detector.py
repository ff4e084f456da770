"""What every trained detector of images does: read them, and give verdicts."""

import logging
import os
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array

from anomaly_jax.data.dataset import Sample
from anomaly_jax.data.images import ImageSource, name_of, read_image
from anomaly_jax.data.layout.listing import expand_folders
from anomaly_jax.data.sources import Data, as_images, read_dataset
from anomaly_jax.data.tiling import TileLayout
from anomaly_jax.errors import UnreadableImage, UserError
from anomaly_jax.models.base_model import BaseModel
from anomaly_jax.models.calibration import best_threshold
from anomaly_jax.models.input_checks import input_warning
from anomaly_jax.models.prediction import Prediction, label_regions
from anomaly_jax.parallel.prefetch import prefetch
from anomaly_jax.report.gallery import LEFT_OUT, Gallery
from anomaly_jax.system.progress import progress

log = logging.getLogger(__name__)


class DecodedImage(NamedTuple):
    """A decoded image, and the whole of it as the backbone's input."""

    path: str | None
    pixels: np.ndarray
    whole: np.ndarray


Finish = Callable[[int, Any, Any], Any]
"""Takes the number of an image's class, its score and its coarse map."""

_BATCH_BYTES = 2**27


def in_batches(pictures: Iterable[DecodedImage], size: int) -> Iterator[list[DecodedImage]]:
    """Lists of `size` pictures, or of fewer where they are large."""
    batch: list[DecodedImage] = []
    held = 0
    for picture in pictures:
        batch.append(picture)
        held += picture.pixels.nbytes
        if len(batch) == size or held > _BATCH_BYTES:
            yield batch
            batch, held = [], 0
    if batch:
        yield batch


class Detector(BaseModel):
    """A trained model of images."""

    @abstractmethod
    def formula(self, cut: Callable[[TileLayout], Array], finish: Finish) -> Any:
        """The verdict on one image as a pure function, for JAX to trace. Returns what `finish` does.

        Args:
            cut: gives the image's tiles, stacked.
        """

    @abstractmethod
    def verdicts(self, pictures: Iterable[DecodedImage]) -> Iterator[Prediction]:
        """A verdict for each picture, in order. A method may add options."""

    def pictures(
        self, images: Iterable[ImageSource], on_error: Callable[[int, UnreadableImage], None] | None = None
    ) -> Iterator[DecodedImage]:
        """Decodes and scales images in the background."""

        def load(source: ImageSource) -> DecodedImage | UnreadableImage:
            try:
                pixels = read_image(source)
                return DecodedImage(name_of(source), pixels, self.input_spec.cut(pixels)[0])
            except UnreadableImage as error:
                return error
            except MemoryError as cause:
                failure = UnreadableImage(
                    f"{name_of(source) or 'an image'}: there is not enough memory to scale it"
                )
                failure.__cause__ = cause
                return failure

        for index, result in enumerate(prefetch(load, images)):
            if isinstance(result, DecodedImage):
                yield result
            elif on_error:
                on_error(index, result)
            else:
                raise result

    def stream(
        self,
        images: ImageSource | Iterable[ImageSource],
        *,
        on_error: Callable[[int, UnreadableImage], None] | None = None,
        **options: Any,
    ) -> Iterator[Prediction]:
        """Verdicts in the order of `images`, in constant memory. It reads a few images ahead.

        Args:
            images: files, folders, PIL images or arrays.
            on_error: is given the index of each unreadable image, which is then skipped.
                Without it, the error is raised.
            **options: those of the method's `verdicts`.
        """
        return self.verdicts(self.pictures(expand_folders(as_images(images)), on_error), **options)

    def predict(self, images: ImageSource | Iterable[ImageSource], **options: Any) -> list[Prediction]:
        """The verdicts of `stream`, as a list."""
        return list(progress(self.stream(images, **options), "inspecting"))

    def input_warning(self, picture: DecodedImage, class_name: str) -> str:
        """How the picture's format differs from that of the class's training images, if it does."""
        return input_warning(picture.pixels, self.input_spec.white, self.classes[class_name].grey)

    def show_left_out(self, samples: list[Sample], names: list[str], gallery: Gallery) -> None:
        """Names the images that training has left out, and adds this model's verdicts to the gallery."""
        verdicts = self.stream([sample.image for sample in samples]) if samples else ()
        for sample, name, verdict in zip(samples, names, verdicts, strict=True):
            log.warning(
                "Leaving out %s: it is clearly unlike the other good images (score %.2f, threshold %.2f)",
                *(name, verdict.score, verdict.threshold),
            )
            gallery.add(LEFT_OUT, replace(verdict, path=name), sample.image)

    def warm_up(self) -> None:
        """Compiles what a verdict needs, so that the first real image is as quick as the rest."""
        blank = np.zeros((self.input_spec.height, self.input_spec.width), np.uint8)
        [verdict] = self.stream(blank)
        label_regions(verdict.coarse_map > 0)

    def export(
        self, file: str | os.PathLike[str], size: tuple[int, int] | None = None, grey: bool = False
    ) -> None:
        """Writes the model as one ONNX file, from raw pixels to the verdict. It needs the `onnx` extra.

        Args:
            size: the camera's height and width; by default, that of the training images.
            grey: whether the camera has one channel rather than three.
        """
        from anomaly_jax.export.model import export  # needs an extra

        export(self, Path(file), size, grey)

    def test_samples(self, data: Data) -> list[Sample]:
        """The labelled images that this model is to be measured on."""
        return read_dataset(data, for_testing=True).test

    def fit_thresholds(self, data: Data) -> dict[str, float]:
        samples = self.test_samples(data)
        if not any(sample.anomalous for sample in samples):
            raise UserError(
                "fitting a threshold needs defective images, in a folder such as bad/ or test/<defect>/"
            )
        scores: dict[tuple[str, bool], list[float]] = {}
        verdicts = progress(self.stream([sample.image for sample in samples]), "inspecting", len(samples))
        for sample, verdict in zip(samples, verdicts, strict=True):
            scores.setdefault((verdict.class_name, sample.anomalous), []).append(verdict.score)
        thresholds = {}
        for name, product in self.classes.items():
            known = product.calibration.scores
            # An image that scores below every unseen one is probably a training image, and says nothing.
            good = [*known, *(score for score in scores.get((name, False), []) if score >= min(known))]
            if (name, True) in scores:
                thresholds[name] = best_threshold(good, scores[name, True])
            else:
                log.warning("%s: keeps its threshold, as none of the defects is of this class", name)
        return thresholds
