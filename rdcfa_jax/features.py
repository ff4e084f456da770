"""Computes the patch features of images with the frozen backbones."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from functools import cached_property, partial
from itertools import chain
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from ml_collections import ConfigDict

from anomaly_jax.backbones import Backbone, Weights
from anomaly_jax.data.tiling import WHOLE, InputSpec, Tiles
from anomaly_jax.ops.frozen_convolution import window_slices
from anomaly_jax.ops.precision import resolve_precision
from anomaly_jax.ops.resample import linear_matrix, resample
from anomaly_jax.parallel import devices
from anomaly_jax.parallel.prefetch import batched


class Features(NamedTuple):
    """The features of one image."""

    grids: Sequence[Float[Array | np.ndarray, "h w d"]]
    """A grid for each group of layers, the finest first."""
    embedding: Float[Array | np.ndarray, " e"]
    """The whole image as one vector."""


class Branch(NamedTuple):
    """An entry of `config.features`: a backbone, and how its layers become feature grids."""

    name: str
    backbone: Backbone
    layers: tuple[tuple[int, ...], ...]
    """Groups of layers. Each group is averaged into one grid."""
    pool: int
    """The side of the window that each grid is then averaged over."""
    shrink: tuple[int, ...]
    """For each grid, the factor by which it is then made smaller."""


def branches(config: ConfigDict) -> tuple[Branch, ...]:
    """The branches of a config: the one named "main" first, and then the others by name."""
    dtype = resolve_precision(config.precision)
    found = []
    for name in sorted(config.features, key=lambda name: (name != "main", name)):
        entry = config.features[name]
        layers = tuple(tuple(group) for group in entry.layers)
        depth = 1 + max(chain.from_iterable(layers))
        backbone = Backbone(entry.backbone, depth, dtype)
        found.append(Branch(name, backbone, layers, entry.pool, tuple(entry.shrink)))
    return tuple(found)


def _mean(arrays: list[Array]) -> Array:
    return sum(arrays[1:], arrays[0]) / len(arrays)


def _shrink(grids: Float[Array, "n h w d"], factor: int, *, is_smooth: bool) -> Array:
    """Makes grids smaller. Average pooling is enough for smooth grids, and others need antialiasing."""
    if factor == 1:
        return grids
    if is_smooth:
        return nn.avg_pool(grids, (factor, factor), (factor, factor), "SAME")
    rows, columns = (linear_matrix(side, math.ceil(side / factor)) for side in grids.shape[1:3])
    return jnp.stack([resample(grid, rows, columns) for grid in grids])


@partial(jax.jit, static_argnums=0)
def _extract(branch: Branch, weights: Weights, views: Float[Array, "n h w 3"]) -> list[Features]:
    """The features of one branch. Grids of the same size are joined along their channels."""
    layers, embeddings = branch.backbone(weights, views)
    transform = branch.backbone.spec.layer_transform
    by_size: dict[tuple[int, ...], list[Array]] = {}
    for group, factor in zip(branch.layers, branch.shrink, strict=True):
        grid = _mean([transform(layers[index]) for index in group])
        grid = _mean(window_slices(grid, size=branch.pool, stride=1))
        grid = _shrink(grid, factor, is_smooth=branch.pool > 1)
        by_size.setdefault(grid.shape[1:3], []).append(grid)
    joined = [jnp.concatenate(grids, axis=-1) for grids in by_size.values()]
    return [Features([grid[i] for grid in joined], embeddings[i]) for i in range(len(views))]


def _merge_branches(features: Sequence[Features]) -> Features:
    """One image's grids from all branches, the finest first, with the embedding of the main branch."""
    grids = chain.from_iterable(branch.grids for branch in features)
    return Features(sorted(grids, key=len, reverse=True), features[0].embedding)


@partial(jax.jit, static_argnums=(0, 1))
def _join_tiles(input_spec: InputSpec, tiles: Tiles, features: list[Features]) -> Features:
    levels = zip(*(tile.grids for tile in features), strict=True)
    embedding = jnp.stack([tile.embedding for tile in features]).mean(axis=0)
    return Features([input_spec.join(level, tiles) for level in levels], embedding)


@partial(jax.jit, static_argnums=(1, 2))
def _resized(view: Float[Array, "h w 3"], height: int, width: int) -> Float[Array, "height width 3"]:
    return resample(view, linear_matrix(view.shape[0], height), linear_matrix(view.shape[1], width))


def _rounded(branches: tuple[Branch, ...], weights: Mapping[str, Weights]) -> dict[str, Weights]:
    return {branch.name: branch.backbone.rounded(weights[branch.name]) for branch in branches}


class Extractor:
    """Runs the backbones of a config.

    Args:
        config: its `features` name the backbones and their layers.
        input_spec: the size of a view, which is an image or a tile as the backbones get it.
        weights: the weights of each branch, by its name.
    """

    def __init__(self, config: ConfigDict, input_spec: InputSpec, weights: Mapping[str, Weights]) -> None:
        self.input_spec = input_spec
        self._branches = branches(config)
        self._glance_side = config.view.get("glance", 0)
        self._weights = devices.per_device(partial(_rounded, self._branches, weights))
        self.batch_size = 1 if jax.default_backend() == "cpu" else 16

    def _extract_batch(self, views: Float[Array, "n h w 3"]) -> list[Features]:
        # As separate compiled programs, the branches need so little scratch memory that malloc can reuse it.
        outputs = [_extract(branch, self._weights()[branch.name], views) for branch in self._branches]
        return [_merge_branches(features) for features in zip(*outputs, strict=True)]

    def __call__(self, views: Iterable[np.ndarray | Array]) -> Iterator[Features]:
        """Computes the features of views.

        NumPy views are run in padded batches of `batch_size`, so that only one shape is compiled.
        One JAX array of views, or views that JAX is tracing, are run together as a single batch.

        Args:
            views: images of the size of `input_spec`, with RGB values from 0 to 1.

        Yields:
            The features of each view, in order.
        """
        if isinstance(views, jax.Array):
            yield from self._extract_batch(views)
            return
        batches = batched(views, self.batch_size)
        for batch in batches:
            if devices.is_traced(batch):
                yield from self._extract_batch(jnp.stack(list(chain(batch, *batches))))
            else:
                padding = batch[:1] * (self.batch_size - len(batch))
                yield from self._extract_batch(jax.device_put(np.stack(batch + padding)))[: len(batch)]

    @cached_property
    def widths(self) -> list[int]:
        """The number of channels of each grid."""
        shape = self.batch_size, self.input_spec.height, self.input_spec.width, 3
        features, *_ = jax.eval_shape(self._extract_batch, jax.ShapeDtypeStruct(shape, np.float32))
        return [grid.shape[-1] for grid in features.grids]

    @property
    def glances(self) -> bool:
        """Whether the first look at an image is a glance: a cheap pass at a low resolution."""
        return self._glance_side > 0

    @cached_property
    def _glancer(self) -> "Extractor":
        """Runs only the main backbone."""
        spec, glancer = self.input_spec, copy(self)
        glancer.input_spec = spec.fit(self._glance_side, [spec.width / spec.height], spec.stride, spec.white)
        glancer._branches = self._branches[:1]
        return glancer

    def first_look(self, views: Iterable[np.ndarray | Array]) -> Iterator[Features]:
        """The features of whole images, by which their class and their part are found."""
        if not self.glances:
            return self(views)
        spec = self._glancer.input_spec
        return self._glancer(_resized(view, spec.height, spec.width) for view in views)

    def of_tiles(self, images: Sequence[Sequence[np.ndarray | Array]], tiles: Tiles) -> list[Features]:
        """Computes the features of images that were cut into tiles.

        Args:
            images: the tiles of each image.
            tiles: how many rows and columns of them there are.

        Returns:
            For each image, grids that cover all of it, and the mean of its tiles' embeddings.
        """
        features = self(chain.from_iterable(images))
        if tiles == WHOLE:
            return list(features)
        return [_join_tiles(self.input_spec, tiles, some) for some in batched(features, math.prod(tiles))]
