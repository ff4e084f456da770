"""Handwritten digits that come with scikit-learn, so that a demo needs no download."""

import numpy as np

from anomaly_jax.data.dataset import Dataset, Sample

_NORMAL = 3


def threes() -> Dataset:
    """Threes are normal, and every other digit is not. A quarter of each digit is kept for the test."""
    from sklearn.datasets import load_digits  # slow to import

    digits = load_digits()
    data = Dataset(
        note="Threes are normal. The digits are from the UCI repository (Alpaydin and Kaynak, 1998)."
    )
    for index, (image, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        sample = Sample(np.rint(image * 255 / 16).astype(np.uint8), "three", bool(label != _NORMAL))
        if index % 4 == 0:
            data.test.append(sample)
        elif not sample.anomalous:
            data.train.append(sample)
    return data
