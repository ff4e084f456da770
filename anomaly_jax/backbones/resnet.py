"""Frozen ResNets, with each batch normalisation folded into the convolution before it."""

from collections.abc import Mapping
from functools import partial, reduce

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from anomaly_jax.backbones.layers import Conv, Weights
from anomaly_jax.ops.frozen_convolution import window_slices


class ResidualBlock(nn.Module):
    """A residual block, without its last ReLU. It is a basic block if `bottleneck` is None."""

    features: int
    bottleneck: int | None
    stride: int
    dtype: str

    @nn.compact
    def __call__(self, x: Float[Array, "n h w i"]) -> Float[Array, "n H W o"]:
        conv = partial(Conv, dtype=self.dtype)
        if self.bottleneck:
            y = nn.relu(conv(self.bottleneck, size=1, name="conv1")(x))
            y = nn.relu(conv(self.bottleneck, size=3, stride=self.stride, name="conv2")(y))
            y = conv(self.features, size=1, name="conv3")(y)
        else:
            y = nn.relu(conv(self.features, size=3, stride=self.stride, name="conv1")(x))
            y = conv(self.features, size=3, name="conv2")(y)
        if x.shape != y.shape:
            x = conv(self.features, size=1, stride=self.stride, name="downsample")(x)
        return x + y


class ResNet(nn.Module):
    """The first stages of a ResNet.

    Attributes:
        blocks: the number of residual blocks in each stage.
        features: the channels that the first stage puts out. They double with each stage.
        bottleneck: the channels inside the first stage's blocks, or None for basic blocks.
        depth: how many stages are run.
        dtype: the precision of the convolutions.
    """

    blocks: tuple[int, ...]
    features: int
    bottleneck: int | None = None
    depth: int = 4
    dtype: str = "float32"

    @nn.compact
    def __call__(self, images: Float[Array, "n h w 3"]) -> tuple[list[Array], Float[Array, "n d"]]:
        """Returns each stage's output before its last ReLU, and the mean of the last stage after it."""
        x = nn.relu(Conv(64, size=7, stride=2, dtype=self.dtype, name="conv1")(images))
        # This is `nn.max_pool`, which is much slower on a CPU. After a ReLU, zero padding changes nothing.
        x = reduce(jnp.maximum, window_slices(x, size=3, stride=2))
        stages = []
        for stage, count in enumerate(self.blocks[: self.depth]):
            for index in range(count):
                y = ResidualBlock(
                    features=self.features * 2**stage,
                    bottleneck=self.bottleneck * 2**stage if self.bottleneck else None,
                    stride=2 if stage > 0 and index == 0 else 1,
                    dtype=self.dtype,
                    name=f"layer{stage + 1}_{index}",
                )(x)
                x = nn.relu(y)
            stages.append(y)
        return stages, x.mean(axis=(1, 2))

    @nn.nowrap
    def convert(self, state: Mapping[str, np.ndarray]) -> Weights:
        """Converts a timm or torchvision state dict to the parameters of this module."""

        def fold(conv: str, norm: str) -> dict[str, np.ndarray]:
            gain = state[f"{norm}.weight"] / np.sqrt(state[f"{norm}.running_var"].astype(np.float64) + 1e-5)
            kernel = state[f"{conv}.weight"].transpose(2, 3, 1, 0) * gain
            return {"kernel": kernel, "bias": state[f"{norm}.bias"] - state[f"{norm}.running_mean"] * gain}

        params: dict[str, Weights] = {"conv1": fold("conv1", "bn1")}
        for stage, count in enumerate(self.blocks[: self.depth], start=1):
            for index in range(count):
                name = f"layer{stage}.{index}"
                convs = (1, 2, 3) if self.bottleneck else (1, 2)
                block = {f"conv{i}": fold(f"{name}.conv{i}", f"{name}.bn{i}") for i in convs}
                if f"{name}.downsample.0.weight" in state:
                    block["downsample"] = fold(f"{name}.downsample.0", f"{name}.downsample.1")
                params[f"layer{stage}_{index}"] = block
        return params
