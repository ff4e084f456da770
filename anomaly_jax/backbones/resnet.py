"""Frozen ResNets, with each batch normalisation folded into the convolution before it."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from anomaly_jax.backbones.layers import Conv, taps


class Block(nn.Module):
    """A residual block, up to its last ReLU. Without a `bottleneck` width it is a basic block."""

    features: int
    bottleneck: int
    stride: int
    dtype: str

    @nn.compact
    def __call__(self, x: Float[Array, "n h w i"]) -> Float[Array, "n H W o"]:
        if self.bottleneck:
            y = nn.relu(Conv(self.bottleneck, 1, 1, self.dtype, name="conv1")(x))
            y = nn.relu(Conv(self.bottleneck, 3, self.stride, self.dtype, name="conv2")(y))
            y = Conv(self.features, 1, 1, self.dtype, name="conv3")(y)
        else:
            y = nn.relu(Conv(self.features, 3, self.stride, self.dtype, name="conv1")(x))
            y = Conv(self.features, 3, 1, self.dtype, name="conv2")(y)
        if x.shape != y.shape:
            x = Conv(self.features, 1, self.stride, self.dtype, name="downsample")(x)
        return x + y


class ResNet(nn.Module):
    """The first `depth` stages of a ResNet whose first stage has the given widths."""

    blocks: tuple[int, ...]
    features: int
    bottleneck: int
    depth: int = 4
    dtype: str = "float32"

    @nn.compact
    def __call__(self, images: Float[Array, "n h w 3"]) -> tuple[list[Array], Float[Array, "n d"]]:
        """Each stage's output before its last ReLU, and the mean of the last one after it."""
        x = nn.relu(Conv(64, 7, 2, self.dtype, name="conv1")(images))
        # A CPU runs `nn.max_pool` far slower. After the ReLU, padding with zeros changes nothing.
        x = reduce(jnp.maximum, taps(x, 3, 2))
        stages = []
        for stage, count in enumerate(self.blocks[: self.depth]):
            for index in range(count):
                stride = 2 if stage > 0 and index == 0 else 1
                name = f"layer{stage + 1}_{index}"
                y = Block(self.features << stage, self.bottleneck << stage, stride, self.dtype, name=name)(x)
                x = nn.relu(y)
            stages.append(y)
        return stages, x.mean(axis=(1, 2))

    @nn.nowrap
    def convert(self, state: Mapping[str, np.ndarray]) -> dict[str, Any]:
        """Parameters from a timm or torchvision state dict."""

        def fold(conv: str, norm: str) -> dict[str, np.ndarray]:
            gain = state[f"{norm}.weight"] / np.sqrt(state[f"{norm}.running_var"].astype(np.float64) + 1e-5)
            kernel = state[f"{conv}.weight"].transpose(2, 3, 1, 0) * gain
            return {"kernel": kernel, "bias": state[f"{norm}.bias"] - state[f"{norm}.running_mean"] * gain}

        params: dict[str, Any] = {"conv1": fold("conv1", "bn1")}
        for stage, count in enumerate(self.blocks[: self.depth], start=1):
            for index in range(count):
                name = f"layer{stage}.{index}"
                convs = (1, 2, 3) if self.bottleneck else (1, 2)
                block = {f"conv{i}": fold(f"{name}.conv{i}", f"{name}.bn{i}") for i in convs}
                if f"{name}.downsample.0.weight" in state:
                    block["downsample"] = fold(f"{name}.downsample.0", f"{name}.downsample.1")
                params[f"layer{stage}_{index}"] = block
        return params
