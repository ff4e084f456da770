"""Notices an image that was not taken as the training images were, so that its verdict says why it is odd."""

import numpy as np

from anomaly_jax.data.dataset_stats import is_grey
from anomaly_jax.data.images import WHITE_16, white_level
from anomaly_jax.models.prediction import Prediction


def _depth_warning(pixels: np.ndarray, white: int | None) -> str:
    if pixels.dtype != np.uint16:
        return ""
    peak, expected = int(pixels.max()), white or WHITE_16
    trained = f"{white.bit_length()}-bit images" if white else "8-bit images"
    # Beside a model of 16-bit images, a dark image may be only that.
    if white_level(peak) <= expected // (16 if white else 4):
        return (
            f"its values reach only {peak}, as from a {white_level(peak).bit_length()}-bit camera, but white "
            f"is {expected} for this model of {trained}; scale it to that range"
        )
    if peak > 2 * expected:
        return f"its values reach {peak}, but white is {expected} for this model of {trained}; scale it down"
    return ""


def input_warning(pixels: np.ndarray, white: int | None, grey: bool | None) -> str:
    """How an image's format differs from that of the training images, or "" if it does not.

    Args:
        white: the model's full scale, or None if it learnt from 8-bit images.
        grey: whether the class's training images were grey, if they agreed.
    """
    warnings = [_depth_warning(pixels, white)]
    if grey is not None and is_grey(pixels) != grey:
        given, learnt = ("in colour", "grey") if grey else ("grey", "colour")
        warnings.append(f"it is {given}, but the model learnt from {learnt} images")
    return "; ".join(filter(None, warnings))


class InputWarnings:
    """Counts the verdicts that have a warning, so that a thousand of them make one line."""

    def __init__(self) -> None:
        self._first: Prediction | None = None
        self._count = 0

    def add(self, verdict: Prediction) -> None:
        if verdict.warning:
            self._first, self._count = self._first or verdict, self._count + 1

    def summary(self) -> list[str]:
        """One line, or none."""
        if not (first := self._first):
            return []
        return [
            f"{self._count} images differ in format from the training images, so their verdicts may be "
            f"wrong. The first is {first.path or 'in memory'}: {first.warning}"
        ]
