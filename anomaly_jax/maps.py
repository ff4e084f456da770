"""From the scores of patches to a smooth anomaly map, and from that to one score."""

import math
from functools import partial

import jax
import numpy as np
from jaxtyping import Array, Float
from ml_collections import ConfigDict

from anomaly_jax.data.images import resize_map
from anomaly_jax.resample import blur_matrix, cubic_matrix, linear_matrix, resample


@partial(jax.jit, static_argnums=(2, 3))
def _smooth(patch_scores: Float[Array, "h w"], keep: Array, zoom: int, sigma: float) -> Float[Array, "H W"]:
    def matrix(n: int) -> np.ndarray:
        return (
            blur_matrix(zoom * n, sigma) @ linear_matrix(n, zoom * n)
            if sigma
            else cubic_matrix(n, zoom * n, True)
        )

    return resample((patch_scores * keep)[..., None], *map(matrix, patch_scores.shape))[..., 0].clip(min=0)


def anomaly_map(
    patch_scores: Float[Array | np.ndarray, "h w"], config: ConfigDict, *ignored: np.ndarray | None
) -> np.ndarray:
    """Upsamples by `config.zoom`, and blurs by `config.sigma` of the new pixels; cubically, if that is 0.

    The patches under or next to any `ignored` mask count as zero, both before and after.
    """

    def kept(shape: tuple[int, ...]) -> np.ndarray:
        return np.all(
            [np.ones(shape, bool), *(resize_map(x, *shape) == 0 for x in ignored if x is not None)], 0
        )

    values = np.asarray(_smooth(patch_scores, kept(patch_scores.shape), config.zoom, config.sigma))
    return values * kept(values.shape)


def sharpen(values: np.ndarray, window: int) -> np.ndarray:
    """Narrows the peaks of a calibrated map, which coarse patches leave wider than their defects.

    A pixel's excess over 1 is scaled by the square of its share of the highest excess in the window,
    so peaks and good pixels stay as they are.

    >>> sharpen(np.array([[0.5, 2.0, 3.0]]), window=3).round(2).tolist()
    [[0.5, 1.25, 3.0]]
    """
    if not window:
        return values
    from scipy import ndimage  # slow to import

    excess = np.maximum(values - 1, 0)
    return values - excess * (1 - (excess / (ndimage.maximum_filter(excess, window) + 1e-12)) ** 2)


def image_score(values: np.ndarray, top: int) -> tuple[float, float]:
    """The mean of a map's `top` highest pixels, and the lowest of them.

    >>> image_score(np.array([[1.0, 2.0], [3.0, 5.0]]), top=2)
    (4.0, 3.0)
    """
    top = min(top, values.size)
    highest = np.partition(values, -top, axis=None)[-top:]
    return math.fsum(highest.tolist()) / top, float(highest[0])
