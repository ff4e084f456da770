"""The `export` method of the models of images."""

import os
from pathlib import Path

from anomaly_jax.models.base_model import ClassState, State
from anomaly_jax.models.detector import Detector, Encoding


class ExportableDetector(Detector[State, ClassState, Encoding]):
    """A model of images that can write itself as ONNX."""

    def export(
        self,
        file: str | os.PathLike[str],
        size: tuple[int, int] | None = None,
        grey: bool = False,
        *,
        terms: bool = False,
    ) -> None:
        """Writes the model as one ONNX file, from raw pixels to the verdict. It needs the `onnx` extra.

        Args:
            file: the file to write.
            size: the camera's height and width; by default, that of the training images.
            grey: whether the camera has one channel rather than three.
            terms: whether to add the output `terms`, with the value of each term of the score.
        """
        from anomaly_jax.export.model import export  # needs an extra

        export(self, Path(file), size=size, grey=grey, terms=terms)
