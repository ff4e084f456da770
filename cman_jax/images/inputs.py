"""What the autoencoder is shown of an image, and how its error is traced back to places in that image."""

import hashlib
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from ml_collections import ConfigDict

from anomaly_jax.backbones import BACKBONES, Backbone
from anomaly_jax.data.tiling import InputSpec
from anomaly_jax.data.vector_cache import VectorCache
from anomaly_jax.models.saved_model import Tree
from anomaly_jax.ops.precision import resolve_precision
from anomaly_jax.ops.resample import linear_matrix
from anomaly_jax.parallel import devices

Tracer = Callable[[np.ndarray, np.ndarray], np.ndarray | Callable[[], np.ndarray]]
"""Each place's share of a sample's error, from its reconstruction and its pull; if costly, on demand."""

_ENLARGEMENT, _SMALLEST_VIEW = 2.5, 70
"""A backbone sees more in a tiny image that is enlarged, up to a point."""
_THUMBNAIL = 14
_REVISION = 1
"""Of the features' arithmetic. Raise it with any change to that, so that no cache serves the old values."""


class Inputs(Protocol):
    batch_size: int

    def __call__(self, views: Sequence[np.ndarray], lone: bool = False) -> tuple[np.ndarray, list[Tracer]]:
        """A sample and a tracer for each of up to `batch_size` views, or for a `lone` one."""

    def formula(self, views: Any) -> tuple[Any, list[Tracer]]:
        """The same of an array of views, as a pure function that JAX can trace."""


def mix_channels(views: Float[np.ndarray, "... 3"], channels: int) -> Float[np.ndarray, "... channels"]:
    """In colour or in grey, and in the float16 that training keeps."""
    return (views if channels == 3 else views @ np.full((3, 1), 1 / 3, np.float32)).astype(np.float16)


def _pixel_errors(x: np.ndarray, x_hat: np.ndarray, weighted_error: np.ndarray) -> np.ndarray:
    return (weighted_error * (x - x_hat)).sum(axis=-1)


class Pixels:
    """The image itself, in grey or in colour."""

    def __init__(self, config: ConfigDict) -> None:
        self._channels = config.view.channels
        self.batch_size = 64

    def __call__(self, views: Sequence[np.ndarray], lone: bool = False) -> tuple[np.ndarray, list[Tracer]]:
        return self.formula(np.stack(views))

    def formula(self, views: Any) -> tuple[Any, list[Tracer]]:
        samples = mix_channels(views, self._channels)
        return samples, [partial(_pixel_errors, x) for x in samples]


def _backbone(config: ConfigDict) -> Backbone:
    name = config.features.backbone
    return Backbone(name, BACKBONES[name].network.depth, resolve_precision(config.precision))


@partial(jax.jit, static_argnums=(0, 1))
def _embed(backbone: Backbone, layer: int, params: Any, views: Array) -> tuple[Array, Array]:
    """The image's own vector beside its mean patch, each of length 1; and the patches on that scale."""
    grids, whole = backbone(params, views)
    patches = jax.nn.standardize(grids[layer])
    patches /= jnp.linalg.norm(patches.mean(axis=(1, 2), keepdims=True), axis=-1, keepdims=True)
    parts = whole / jnp.linalg.norm(whole, axis=-1, keepdims=True), patches.mean(axis=(1, 2))
    return jnp.concatenate(parts, axis=-1).astype(jnp.float16), patches


def _patch_errors(
    patches: Float[np.ndarray, "h w d"], x_hat: np.ndarray, weighted_error: np.ndarray
) -> np.ndarray:
    """Given the pull, the error of the mean patch is the mean of these."""
    own = slice(patches.shape[-1], 2 * patches.shape[-1])
    return ((patches - x_hat[own]) @ weighted_error[own]).clip(min=0)


class Features:
    """One vector: the class token for what the image shows, the mean patch for its style, and a thumbnail."""

    def __init__(self, config: ConfigDict, view: InputSpec, params: Tree, cache: Path | None) -> None:
        self._options, self._params, self._folder = config.features, params, cache
        self._backbone = backbone = _backbone(config)
        self._placed = devices.per_device(lambda: backbone.rounded(params))
        self._rows, self._columns = (
            linear_matrix(n, _THUMBNAIL).astype(np.float32) for n in (view.height, view.width)
        )
        patches = 400 if jax.default_backend() == "cpu" else 8192
        self.batch_size = max(1, patches * view.stride**2 // (view.height * view.width))

    @cached_property
    def _cache(self) -> VectorCache | None:
        if self._folder is None:
            return None
        digest = hashlib.sha256(repr((_REVISION, self._backbone, self._options.layer)).encode())
        for leaf in jax.tree.leaves(self._params):
            digest.update(leaf.data)
        return VectorCache(self._folder, digest.digest())

    def _run(self, views: Sequence[np.ndarray], lone: bool) -> tuple[np.ndarray, np.ndarray]:
        # A call with a single image is common enough to be worth a program of its own.
        padded = np.stack(views).take(range(1 if lone else self.batch_size), axis=0, mode="clip")
        vectors, patches = jax.device_get(_embed(self._backbone, self._options.layer, self._placed(), padded))
        return vectors[: len(views)], patches[: len(views)]

    def _later(
        self, view: np.ndarray, x_hat: np.ndarray, weighted_error: np.ndarray
    ) -> Callable[[], np.ndarray]:
        """A cache holds no patches, and most maps of a benchmark are never looked at."""
        return lambda: _patch_errors(self._run([view], lone=True)[1][0], x_hat, weighted_error)

    def _samples(self, vectors: Any, views: Any) -> Any:
        gains = np.repeat(np.array([self._options.class_token, 1], np.float32), vectors.shape[1] // 2)
        small = self._rows @ (views[..., 0] + views[..., 1] + views[..., 2]) @ self._columns.T
        thumbnails = small.reshape(len(views), -1) * np.float32(self._options.thumbnail / (3 * _THUMBNAIL))
        return views.__array_namespace__().concatenate([gains * vectors, thumbnails], axis=1)

    def __call__(self, views: Sequence[np.ndarray], lone: bool = False) -> tuple[np.ndarray, list[Tracer]]:
        keys = [self._cache.key(view) for view in views] if self._cache else []
        known = self._cache.get(keys) if self._cache else [None]
        tracers: list[Tracer]
        if any(vector is None for vector in known):
            vectors, patches = self._run(views, lone)
            tracers = [partial(_patch_errors, grid) for grid in patches]
            if self._cache:
                self._cache.put(keys, vectors)
        else:
            vectors, tracers = np.stack(known), [partial(self._later, view) for view in views]  # type: ignore[arg-type]
        return self._samples(vectors, np.stack(views)), tracers

    def formula(self, views: Any) -> tuple[Any, list[Tracer]]:
        vectors, patches = _embed(self._backbone, self._options.layer, self._placed(), views)
        return self._samples(vectors, views), [partial(_patch_errors, grid) for grid in patches]


def fit_input_spec(config: ConfigDict, sizes: Sequence[tuple[int, int]], white: int | None) -> InputSpec:
    """For training images of the given heights and widths."""
    if config.input == "pixels":
        return InputSpec(config.view.size, config.view.size, 1, white)
    side = min(
        config.view.size, max(_SMALLEST_VIEW, round(_ENLARGEMENT * np.sqrt(np.prod(sizes, axis=1).max())))
    )
    return InputSpec.fit(
        side, [width / height for height, width in sizes], BACKBONES[config.features.backbone].stride, white
    )


def frozen_arrays(config: ConfigDict) -> Tree:
    """What `inputs_of` needs. Float16 halves a saved model, and is finer than the products' bfloat16."""
    if config.input == "pixels":
        return {}
    return {
        "backbone": jax.tree.map(lambda x: x.astype(np.float16), _backbone(config).pretrained(config.weights))
    }


def inputs_of(config: ConfigDict, view: InputSpec, arrays: Tree, cache: Path | None) -> Inputs:
    return Pixels(config) if config.input == "pixels" else Features(config, view, arrays["backbone"], cache)
