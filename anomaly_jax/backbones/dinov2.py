"""Frozen DINOv2 vision transformers, with each layer scale folded into the map before it."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from anomaly_jax.backbones.layers import Dense
from anomaly_jax.ops.precision import contract
from anomaly_jax.ops.resample import cubic_matrix, resample

PATCH = 14
_HEAD = 64
_TRAINED_GRID = 37


def _attend(qkv: Float[Array, "n t 3 heads d"], dtype: str) -> Float[Array, "n t heads d"]:
    on_cpu = jax.default_backend() == "cpu"

    def head(x: Float[Array, "3 t d"]) -> Float[Array, "t d"]:
        logits = contract("qd,kd->qk", x[0] * _HEAD**-0.5, x[1], dtype)
        weights = jnp.exp(logits - logits.max(axis=-1, keepdims=True))
        # On a CPU, rounding the weights costs more than the faster product saves.
        return contract("qk,kd->qd", weights, x[2], "float32" if on_cpu else dtype) / weights.sum(
            -1, keepdims=True
        )

    n, tokens, _, count, _ = qkv.shape
    heads = qkv.transpose(0, 3, 2, 1, 4).reshape(n * count, 3, tokens, _HEAD)
    # One head's weights fit a CPU's cache; with few tokens, all the heads' do.
    mixed = jax.lax.map(head, heads) if on_cpu and tokens > 128 else jax.vmap(head)(heads)
    return mixed.reshape(n, count, tokens, _HEAD).transpose(0, 2, 1, 3)


def _in_whole_patches(images: Float[Array, "n h w 3"]) -> Float[Array, "n H W 3"]:
    """Scales each side to the nearest multiple of a patch. Cropping would hide an edge of the image."""
    sides = images.shape[1:3]
    if all(side % PATCH == 0 for side in sides):
        return images
    rows, columns = (cubic_matrix(side, PATCH * max(1, round(side / PATCH)), True) for side in sides)
    return jax.vmap(lambda image: resample(image, rows, columns))(images)


class Block(nn.Module):
    """A pre-norm transformer block."""

    dtype: str

    @nn.compact
    def __call__(self, x: Float[Array, "n t d"]) -> Float[Array, "n t d"]:
        n, tokens, width = x.shape
        qkv = Dense(3 * width, self.dtype, name="qkv")(nn.LayerNorm(name="norm1")(x))
        mixed = _attend(qkv.reshape(n, tokens, 3, -1, _HEAD), self.dtype)
        x += Dense(width, self.dtype, name="out")(mixed.reshape(x.shape))
        hidden = Dense(4 * width, self.dtype, name="fc1")(nn.LayerNorm(name="norm2")(x))
        # The tanh form of GELU is cheaper, and closer to the exact one than bfloat16 can tell.
        hidden = nn.gelu(hidden, approximate=self.dtype != "float32")
        return x + Dense(width, self.dtype, name="fc2")(hidden)


class DinoV2(nn.Module):
    """The first `depth` blocks of DINOv2. Images are scaled to sides that are multiples of 14."""

    features: int
    registers: int
    depth: int = 12
    dtype: str = "float32"

    @nn.compact
    def __call__(self, images: Float[Array, "n h w 3"]) -> tuple[list[Array], Float[Array, "n d"]]:
        """Each block's patch tokens as a grid, and the last one's class token after the final norm."""
        images = _in_whole_patches(images)
        n, rows, columns = len(images), images.shape[1] // PATCH, images.shape[2] // PATCH
        patches = images.reshape(n, rows, PATCH, columns, PATCH, 3).transpose(0, 1, 3, 2, 4, 5)
        x = Dense(self.features, self.dtype, name="embed")(patches.reshape(n, rows, columns, -1))

        init = nn.initializers.normal()
        positions = self.param("positions", init, (_TRAINED_GRID, _TRAINED_GRID, self.features))
        # Only the models with registers were trained with antialiased positions.
        matrices = (cubic_matrix(_TRAINED_GRID, size, self.registers > 0) for size in (rows, columns))
        x = (x + resample(positions, *matrices)).reshape(n, -1, self.features)
        prefix = self.param("prefix", init, (1 + self.registers, self.features))
        x = jnp.concatenate([jnp.broadcast_to(prefix, (n, *prefix.shape)), x], axis=1)

        grids = []
        for index in range(self.depth):
            x = Block(self.dtype, name=f"block{index}")(x)
            grids.append(x[:, len(prefix) :].reshape(n, rows, columns, -1))
        return grids, nn.LayerNorm(name="norm")(x[:, 0])

    @nn.nowrap
    def convert(self, state: Mapping[str, np.ndarray]) -> dict[str, Any]:
        """Parameters from a transformers state dict."""

        def norm(name: str) -> dict[str, np.ndarray]:
            return {"scale": state[f"{name}.weight"], "bias": state[f"{name}.bias"]}

        def dense(*names: str, gain: np.ndarray | float = 1) -> dict[str, np.ndarray]:
            weight, bias = (
                np.concatenate([state[f"{n}.{key}"] for n in names]) for key in ("weight", "bias")
            )
            return {"kernel": np.moveaxis(weight, (0, 1), (-1, -2)) * gain, "bias": bias * gain}

        positions = state["embeddings.position_embeddings"][0]
        prefix = [state["embeddings.cls_token"][0] + positions[0]]
        if "embeddings.register_tokens" in state:
            prefix.append(state["embeddings.register_tokens"][0])
        embed = dense("embeddings.patch_embeddings.projection")
        params = {
            "embed": {"kernel": embed["kernel"].reshape(3 * PATCH**2, -1), "bias": embed["bias"]},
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
