"""Patch features: what the frozen backbones make of an image."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from ml_collections import ConfigDict

from anomaly_jax.backbones import Backbone
from anomaly_jax.backbones.layers import taps
from anomaly_jax.backbones.resnet import ResNet
from anomaly_jax.data.tiling import InputSpec, TileLayout, Tiles
from anomaly_jax.ops.precision import resolve_precision
from anomaly_jax.ops.resample import linear_matrix, resample
from anomaly_jax.parallel import devices
from anomaly_jax.parallel.prefetch import batched


class Features(NamedTuple):
    grids: Sequence[Float[Array | np.ndarray, "h w d"]]
    """One for each group of layers, the finest first."""
    embedding: Float[Array | np.ndarray, " e"]
    """The image as one vector."""


class Branch(NamedTuple):
    """An entry of `config.features`."""

    name: str
    backbone: Backbone
    layers: tuple[tuple[int, ...], ...]
    pool: int
    shrink: tuple[int, ...]


def branches(config: ConfigDict) -> tuple[Branch, ...]:
    """The main branch first."""
    dtype = resolve_precision(config.precision)
    found = []
    for name, entry in sorted(config.features.items(), key=lambda item: (item[0] != "main", item[0])):
        layers = tuple(map(tuple, entry.layers))
        backbone = Backbone(entry.backbone, 1 + max(map(max, layers)), dtype)
        found.append(Branch(name, backbone, layers, entry.pool, tuple(entry.shrink)))
    return tuple(found)


def _mean(arrays: list[Array]) -> Array:
    return sum(arrays[1:], arrays[0]) / len(arrays)


def _shrink(grids: Float[Array, "n h w d"], factor: int, smooth: bool) -> Array:
    """Averages blocks of a `smooth` grid. Any other needs antialiasing."""
    if factor == 1:
        return grids
    if smooth:
        return nn.avg_pool(grids, (factor, factor), (factor, factor), "SAME")
    rows, columns = (linear_matrix(side, -(-side // factor)) for side in grids.shape[1:3])
    return jnp.stack([resample(grid, rows, columns) for grid in grids])


@partial(jax.jit, static_argnums=0)
def _extract(branch: Branch, params: Any, views: Float[Array, "n h w 3"]) -> list[Features]:
    layers, embedding = branch.backbone(params, views)
    # CFA reads a ResNet's stages through a leaky ReLU. A transformer's blocks differ widely in scale.
    read = nn.leaky_relu if isinstance(branch.backbone.network, ResNet) else jax.nn.standardize
    by_size: dict[tuple[int, ...], list[Array]] = {}
    for group, shrink in zip(branch.layers, branch.shrink, strict=True):
        grid = _mean(taps(_mean([read(layers[i]) for i in group]), branch.pool, 1))
        grid = _shrink(grid, shrink, smooth=branch.pool > 1)
        by_size.setdefault(grid.shape[1:3], []).append(grid)
    joined = [jnp.concatenate(grids, axis=-1) for grids in by_size.values()]
    return [Features([grid[i] for grid in joined], embedding[i]) for i in range(len(views))]


@partial(jax.jit, static_argnums=(0, 1))
def _join(view: InputSpec, tiles: Tiles, grids: list[Sequence[Array]]) -> list[Array]:
    return [view.join(level, tiles) for level in zip(*grids, strict=True)]


def _rounded(branches: tuple[Branch, ...], weights: dict[str, Any]) -> dict[str, Any]:
    return {branch.name: branch.backbone.rounded(weights[branch.name]) for branch in branches}


class Extractor:
    """Computes features in batches of one fixed size, so that nothing is compiled twice."""

    def __init__(self, config: ConfigDict, view: InputSpec, weights: dict[str, Any]) -> None:
        self.input_spec = view
        self._branches = branches(config)
        self._params = devices.per_device(partial(_rounded, self._branches, weights))
        self.batch_size = 1 if jax.default_backend() == "cpu" else 16

    def of_array(self, views: Float[Array, "n h w 3"]) -> list[Features]:
        # Compiled apart, each branch needs little enough scratch memory for malloc to reuse it.
        outputs = [_extract(branch, self._params()[branch.name], views) for branch in self._branches]
        return [
            Features(
                sorted((x for part in parts for x in part.grids), key=lambda x: -len(x)), parts[0].embedding
            )
            for parts in zip(*outputs, strict=True)
        ]

    def __call__(self, views: Iterable[np.ndarray]) -> Iterator[Features]:
        for batch in batched(views, self.batch_size):
            padded = np.stack(batch + batch[:1] * (self.batch_size - len(batch)))
            yield from self.of_array(jax.device_put(padded))[: len(batch)]

    @cached_property
    def widths(self) -> list[int]:
        """The channels of each grid."""
        views = jax.ShapeDtypeStruct(
            (self.batch_size, self.input_spec.height, self.input_spec.width, 3), np.float32
        )
        shapes, *_ = jax.eval_shape(self.of_array, views)
        return [grid.shape[-1] for grid in shapes.grids]

    def joined(self, whole: Features, tiles: Iterable[Features], layout: TileLayout) -> Features:
        return Features(_join(self.input_spec, layout.tiles, [tile.grids for tile in tiles]), whole.embedding)

    def framed(self, whole: Features, pixels: np.ndarray, layout: TileLayout) -> Features:
        """The features of an image as its class frames it, given those of the image as a whole."""
        return (
            whole
            if layout.is_plain
            else self.joined(whole, self(self.input_spec.cut(pixels, *layout)), layout)
        )
