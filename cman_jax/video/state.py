"""The arrays that only a model of video has."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from anomaly_jax.models.camera_faults import UsualCamera


class VideoState(NamedTuple):
    frame_rate: Float[np.ndarray, ""] | None = None
    """Of the training footage. If it is not known, every frame is one step, whatever its time."""
    usual_speed: Float[np.ndarray, "rows columns"] | None = None
    """In each cell of the grid, in pixels a step."""
    accepted: Float[np.ndarray, "n d"] | None = None
    """Samples of motion that `extend` has made normal."""
    camera: UsualCamera | None = None
