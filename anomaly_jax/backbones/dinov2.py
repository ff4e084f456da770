"""Frozen DINOv2 vision transformers, with each layer scale folded into the dense layer before it."""

from collections.abc import Mapping

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from anomaly_jax.backbones.layers import Dense, Weights
from anomaly_jax.ops.attention import self_attention
from anomaly_jax.ops.resample import cubic_matrix, resample

PATCH_SIZE = 14
_HEAD_WIDTH = 64
_TRAINED_GRID = 37
"""The side of the grid of patches that the position embeddings were trained for."""


def _resize_to_whole_patches(images: Float[Array, "n h w 3"]) -> Float[Array, "n H W 3"]:
    """Scales each side to the nearest multiple of a patch. Cropping would hide an edge of the image."""
    sides = images.shape[1:3]
    if all(side % PATCH_SIZE == 0 for side in sides):
        return images
    height, width = (PATCH_SIZE * max(1, round(side / PATCH_SIZE)) for side in sides)
    rows = cubic_matrix(sides[0], height, antialias=True)
    columns = cubic_matrix(sides[1], width, antialias=True)
    return jax.vmap(lambda image: resample(image, rows, columns))(images)


class TransformerBlock(nn.Module):
    """A pre-norm transformer block."""

    dtype: str

    @nn.compact
    def __call__(self, x: Float[Array, "n t d"]) -> Float[Array, "n t d"]:
        n, tokens, width = x.shape
        qkv = Dense(3 * width, self.dtype, name="qkv")(nn.LayerNorm(name="norm1")(x))
        mixed = self_attention(qkv.reshape(n, tokens, 3, -1, _HEAD_WIDTH), dtype=self.dtype)
        x += Dense(width, self.dtype, name="out")(mixed.reshape(x.shape))
        hidden = Dense(4 * width, self.dtype, name="fc1")(nn.LayerNorm(name="norm2")(x))
        # The tanh form of GELU is cheaper, and its error is smaller than the rounding of bfloat16.
        hidden = nn.gelu(hidden, approximate=self.dtype != "float32")
        return x + Dense(width, self.dtype, name="fc2")(hidden)


class DinoV2(nn.Module):
    """The first blocks of DINOv2. Images are scaled to sides that are multiples of 14.

    Attributes:
        features: the channels of a token.
        registers: the number of register tokens.
        depth: how many blocks are run.
        dtype: the precision of the matrix products.
    """

    features: int
    registers: int
    depth: int = 12
    dtype: str = "float32"

    @nn.compact
    def __call__(self, images: Float[Array, "n h w 3"]) -> tuple[list[Array], Float[Array, "n d"]]:
        """Returns each block's patch tokens as a grid, and the last class token after the final norm."""
        images = _resize_to_whole_patches(images)
        n, rows, columns = len(images), images.shape[1] // PATCH_SIZE, images.shape[2] // PATCH_SIZE
        patches = images.reshape(n, rows, PATCH_SIZE, columns, PATCH_SIZE, 3).transpose(0, 1, 3, 2, 4, 5)
        x = Dense(self.features, self.dtype, name="embed")(patches.reshape(n, rows, columns, -1))

        init = nn.initializers.normal()
        positions = self.param("positions", init, (_TRAINED_GRID, _TRAINED_GRID, self.features))
        # Only the models with registers were trained with antialiased positions.
        antialias = self.registers > 0
        matrices = (cubic_matrix(_TRAINED_GRID, size, antialias=antialias) for size in (rows, columns))
        x = (x + resample(positions, *matrices)).reshape(n, -1, self.features)
        # The class token, and then the registers.
        prefix = self.param("prefix", init, (1 + self.registers, self.features))
        x = jnp.concatenate([jnp.broadcast_to(prefix, (n, *prefix.shape)), x], axis=1)

        grids = []
        for index in range(self.depth):
            x = TransformerBlock(self.dtype, name=f"block{index}")(x)
            grids.append(x[:, len(prefix) :].reshape(n, rows, columns, -1))
        return grids, nn.LayerNorm(name="norm")(x[:, 0])

    @nn.nowrap
    def convert(self, state: Mapping[str, np.ndarray]) -> Weights:
        """Converts a state dict of the transformers library to the parameters of this module."""

        def norm(name: str) -> dict[str, np.ndarray]:
            return {"scale": state[f"{name}.weight"], "bias": state[f"{name}.bias"]}

        def dense(*names: str, gain: np.ndarray | float = 1) -> dict[str, np.ndarray]:
            weight = np.concatenate([state[f"{name}.weight"] for name in names])
            bias = np.concatenate([state[f"{name}.bias"] for name in names])
            return {"kernel": np.moveaxis(weight, (0, 1), (-1, -2)) * gain, "bias": bias * gain}

        positions = state["embeddings.position_embeddings"][0]
        prefix = [state["embeddings.cls_token"][0] + positions[0]]
        if "embeddings.register_tokens" in state:
            prefix.append(state["embeddings.register_tokens"][0])
        embed = dense("embeddings.patch_embeddings.projection")
        params: dict[str, np.ndarray | Weights] = {
            "embed": {"kernel": embed["kernel"].reshape(3 * PATCH_SIZE**2, -1), "bias": embed["bias"]},
            "positions": positions[1:].reshape(_TRAINED_GRID, _TRAINED_GRID, -1),
            "prefix": np.concatenate(prefix),
            "norm": norm("layernorm"),
        }
        for index in range(self.depth):
            name = f"encoder.layer.{index}"
            params[f"block{index}"] = {
                "norm1": norm(f"{name}.norm1"),
                "qkv": dense(*(f"{name}.attention.attention.{x}" for x in ("query", "key", "value"))),
                "out": dense(f"{name}.attention.output.dense", gain=state[f"{name}.layer_scale1.lambda1"]),
                "norm2": norm(f"{name}.norm2"),
                "fc1": dense(f"{name}.mlp.fc1"),
                "fc2": dense(f"{name}.mlp.fc2", gain=state[f"{name}.layer_scale2.lambda1"]),
            }
        return params
