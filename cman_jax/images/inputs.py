"""Turns an image into the autoencoder's input, and the autoencoder's error into a map of that image."""

import hashlib
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from ml_collections import ConfigDict

from anomaly_jax.backbones import BACKBONES, Backbone
from anomaly_jax.data.tiling import InputSpec
from anomaly_jax.data.vector_cache import VectorCache
from anomaly_jax.models.state import ArrayTree
from anomaly_jax.models.terms import Values
from anomaly_jax.ops.precision import resolve_precision
from anomaly_jax.ops.resample import linear_matrix
from anomaly_jax.parallel import devices

ErrorMapFn = Callable[[np.ndarray, np.ndarray], np.ndarray | Callable[[], np.ndarray]]
"""Maps a reconstruction and its weighted error to each patch's error, or to a function that computes it."""

_ENLARGEMENT, _SMALLEST_SIDE = 2.5, 70
"""A backbone sees more in a tiny image that is enlarged, up to a point."""
_THUMBNAIL = 14
_REVISION = 1
"""Increase it whenever the computation of the features changes, so that no cache returns old values."""


class Inputs(Protocol):
    batch_size: int

    def __call__(
        self, images: Sequence[Values], *, alone: bool = False
    ) -> tuple[np.ndarray, list[ErrorMapFn]]:
        """A sample and an error map for each of up to `batch_size` resized images. JAX may be tracing them.

        Args:
            alone: whether this is one image, and no batch will follow.
        """


def stack(arrays: Sequence[Values]) -> np.ndarray:
    """Stacks arrays with NumPy, which is faster for small ones, unless JAX is tracing them."""
    return arrays[0].__array_namespace__().stack(arrays)


def mix_channels(images: Float[np.ndarray, "... 3"], channels: int) -> Float[np.ndarray, "... channels"]:
    """Converts RGB images to 3 channels or 1, in float16 as in training."""
    return (images if channels == 3 else images @ np.full((3, 1), 1 / 3, np.float32)).astype(np.float16)


def _pixel_errors(x: np.ndarray, x_hat: np.ndarray, weighted_error: np.ndarray) -> np.ndarray:
    return (weighted_error * (x - x_hat)).sum(axis=-1)


class Pixels:
    """The image itself, in grey or in colour."""

    def __init__(self, config: ConfigDict) -> None:
        self._channels = config.view.channels
        self.batch_size = 64

    def __call__(
        self, images: Sequence[Values], *, alone: bool = False
    ) -> tuple[np.ndarray, list[ErrorMapFn]]:
        samples = mix_channels(stack(images), self._channels)
        return samples, [partial(_pixel_errors, x) for x in samples]


def _backbone(config: ConfigDict) -> Backbone:
    name = config.features.backbone
    return Backbone(name, BACKBONES[name].network.depth, resolve_precision(config.precision))


@partial(jax.jit, static_argnums=(0, 1))
def _embed(backbone: Backbone, layer: int, params: ArrayTree, images: Array) -> tuple[Array, Array]:
    """The image's own vector beside its mean patch, each of length 1; and the patches on that scale."""
    grids, whole = backbone(params, images)
    patches = jax.nn.standardize(grids[layer])
    patches /= jnp.linalg.norm(patches.mean(axis=(1, 2), keepdims=True), axis=-1, keepdims=True)
    parts = whole / jnp.linalg.norm(whole, axis=-1, keepdims=True), patches.mean(axis=(1, 2))
    return jnp.concatenate(parts, axis=-1).astype(jnp.float16), patches


def _patch_errors(
    patches: Float[np.ndarray, "h w d"], x_hat: np.ndarray, weighted_error: np.ndarray
) -> np.ndarray:
    """Given the weighted error, the error of the mean patch is the mean of these."""
    own = slice(patches.shape[-1], 2 * patches.shape[-1])
    return ((patches - x_hat[own]) @ weighted_error[own]).clip(min=0)


class Features:
    """One vector: the class token for what the image shows, the mean patch for its style, and a thumbnail."""

    def __init__(
        self, config: ConfigDict, input_spec: InputSpec, params: ArrayTree, cache: Path | None
    ) -> None:
        self._options, self._params, self._folder = config.features, params, cache
        self._backbone = backbone = _backbone(config)
        self._device_params = devices.per_device(lambda: backbone.rounded(params))
        self._rows, self._columns = (
            linear_matrix(n, _THUMBNAIL).astype(np.float32) for n in (input_spec.height, input_spec.width)
        )
        patches = 400 if jax.default_backend() == "cpu" else 8192
        self.batch_size = max(1, patches * input_spec.stride**2 // (input_spec.height * input_spec.width))

    @cached_property
    def _cache(self) -> VectorCache | None:
        if self._folder is None:
            return None
        digest = hashlib.sha256(repr((_REVISION, self._backbone, self._options.layer)).encode())
        for leaf in jax.tree.leaves(self._params):
            digest.update(leaf.data)
        return VectorCache(self._folder, digest.digest())

    def _run(self, images: np.ndarray, alone: bool) -> tuple[np.ndarray, np.ndarray]:
        # A call with a single image is common enough to be worth a program of its own.
        padded = images if alone else images.take(range(self.batch_size), axis=0, mode="clip")
        results = _embed(self._backbone, self._options.layer, self._device_params(), padded)
        vectors, patches = results if devices.is_traced(results) else jax.device_get(results)
        return vectors[: len(images)], patches[: len(images)]

    def _lazy_error_map(
        self, image: np.ndarray, x_hat: np.ndarray, weighted_error: np.ndarray
    ) -> Callable[[], np.ndarray]:
        """A cache holds no patches, and most maps of a benchmark are never looked at."""
        return lambda: _patch_errors(self._run(image[None], alone=True)[1][0], x_hat, weighted_error)

    def _samples(self, vectors: np.ndarray, images: np.ndarray) -> np.ndarray:
        gains = np.repeat(np.array([self._options.class_token, 1], np.float32), vectors.shape[1] // 2)
        small = self._rows @ (images[..., 0] + images[..., 1] + images[..., 2]) @ self._columns.T
        thumbnails = small.reshape(len(images), -1) * np.float32(self._options.thumbnail / (3 * _THUMBNAIL))
        return images.__array_namespace__().concatenate([gains * vectors, thumbnails], axis=1)

    def __call__(
        self, images: Sequence[Values], *, alone: bool = False
    ) -> tuple[np.ndarray, list[ErrorMapFn]]:
        batch = stack(images)
        keys = [self._cache.key(image) for image in batch] if self._cache else []
        known = [vector for vector in self._cache.get(keys) if vector is not None] if self._cache else []
        if len(known) == len(batch):
            return self._samples(np.stack(known), batch), [
                partial(self._lazy_error_map, image) for image in batch
            ]
        vectors, patches = self._run(batch, alone)
        if self._cache:
            self._cache.put(keys, vectors)
        return self._samples(vectors, batch), [partial(_patch_errors, grid) for grid in patches]


def fit_input_spec(config: ConfigDict, sizes: Sequence[tuple[int, int]], white: int | None) -> InputSpec:
    """Chooses the input size for training images of the given heights and widths."""
    if config.input == "pixels":
        return InputSpec(config.view.size, config.view.size, 1, white)
    side = min(
        config.view.size, max(_SMALLEST_SIDE, round(_ENLARGEMENT * np.sqrt(np.prod(sizes, axis=1).max())))
    )
    return InputSpec.fit(
        side, [width / height for height, width in sizes], BACKBONES[config.features.backbone].stride, white
    )


def frozen_backbone(config: ConfigDict) -> ArrayTree | None:
    """The pretrained weights in float16, which halves a saved model and is more precise than bfloat16."""
    if config.input == "pixels":
        return None
    return jax.tree.map(lambda x: x.astype(np.float16), _backbone(config).pretrained(config.weights))


def inputs_of(
    config: ConfigDict, input_spec: InputSpec, backbone: ArrayTree | None, cache: Path | None
) -> Inputs:
    return Pixels(config) if backbone is None else Features(config, input_spec, backbone, cache)
