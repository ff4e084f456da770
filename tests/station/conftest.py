import numpy as np
import pytest

import cman_jax
from anomaly_jax.data.images import read_image
from anomaly_jax.data.public.digits import threes


@pytest.fixture(scope="session")
def small_model(pixel_run):
    return cman_jax.load(pixel_run / "model")


@pytest.fixture(scope="session")
def digits():
    """Good images for the small model."""
    return [np.squeeze(read_image(sample.image)) for sample in threes().train]
