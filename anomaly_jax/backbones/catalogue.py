"""The backbones that a config can name. To add one, add an entry to `BACKBONES`."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
from jaxtyping import Array

from anomaly_jax.backbones.dinov2 import PATCH_SIZE, DinoV2
from anomaly_jax.backbones.resnet import ResNet

Network = ResNet | DinoV2
"""A Flax module with the fields `depth` and `dtype`, and a method `convert` for published weights."""


@dataclass(frozen=True, kw_only=True)
class BackboneSpec:
    """All that the rest of the code needs to know about a backbone."""

    network: Network
    repository: str
    """Where its weights are on the Hugging Face hub."""
    revision: str
    """The commit of the repository that is downloaded."""
    sha256: str
    """The checksum of the weights in that commit."""
    stride: int
    """If this is the main backbone, the sides of its input are multiples of this."""
    layer_transform: Callable[[Array], Array]
    """Turns a layer's output into patch features.

    CFA applies a leaky ReLU to the stages of a ResNet. The blocks of a transformer differ widely in
    scale, so they are standardised.
    """
    has_class_token: bool = False
    """Whether its embedding of an image is a class token, rather than the mean of a feature grid."""
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    """Subtracted from the red, green and blue values, which run from 0 to 1. The default is ImageNet's."""
    deviation: tuple[float, float, float] = (0.229, 0.224, 0.225)
    """What those values are then divided by. The default is ImageNet's."""

    @property
    def depth(self) -> int:
        """The number of layers: the stages of a ResNet, or the blocks of a transformer."""
        return self.network.depth


BACKBONES = {
    "resnet18": BackboneSpec(
        network=ResNet(blocks=(2, 2, 2, 2), features=64),
        repository="timm/resnet18.a1_in1k",
        revision="491b427b45c94c7fb0e78b5474cc919aff584bbf",
        sha256="80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
        stride=16,
        layer_transform=jax.nn.leaky_relu,
    ),
    "resnet18_v1": BackboneSpec(
        network=ResNet(blocks=(2, 2, 2, 2), features=64),
        repository="timm/resnet18.tv_in1k",
        revision="bbd144b3e5565108aad885f145491d11bc6ce807",
        sha256="694f673df6520a3158624e8a89af086f59923ee4cd7436fe5bc3bc71d295ad81",
        stride=16,
        layer_transform=jax.nn.leaky_relu,
    ),
    "resnet50": BackboneSpec(
        network=ResNet(blocks=(3, 4, 6, 3), features=256, bottleneck=64),
        repository="timm/resnet50.a1_in1k",
        revision="767268603ca0cb0bfe326fa87277f19c419566ef",
        sha256="773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
        stride=16,
        layer_transform=jax.nn.leaky_relu,
    ),
    "wide_resnet50": BackboneSpec(
        network=ResNet(blocks=(3, 4, 6, 3), features=256, bottleneck=128),
        repository="timm/wide_resnet50_2.tv_in1k",
        revision="343c5fa59ca8a131e0cdf42144a641b36a0387c2",
        sha256="df6fb6c4824769769de18e14088475fd6ee94236849aa4e5d8022ba9d9a9a16c",
        stride=16,
        layer_transform=jax.nn.leaky_relu,
    ),
    "dinov2_small": BackboneSpec(
        network=DinoV2(features=384, registers=0),
        repository="facebook/dinov2-small",
        revision="ed25f3a31f01632728cabb09d1542f84ab7b0056",
        sha256="ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
        stride=PATCH_SIZE,
        layer_transform=jax.nn.standardize,
        has_class_token=True,
    ),
    "dinov2_base": BackboneSpec(
        network=DinoV2(features=768, registers=0),
        repository="facebook/dinov2-base",
        revision="f9e44c814b77203eaa57a6bdbbd535f21ede1415",
        sha256="d73036b56966966d07975d696bde331762f37297e2f095de8cea0040c3aa0841",
        stride=PATCH_SIZE,
        layer_transform=jax.nn.standardize,
        has_class_token=True,
    ),
    "dinov2_small_registers": BackboneSpec(
        network=DinoV2(features=384, registers=4),
        repository="facebook/dinov2-with-registers-small",
        revision="0d9846e56b43a21fa46d7f3f5070f0506a5795a9",
        sha256="78e7f952c5af83cf6da38f08ff52b062bbe00c1adf39c4c7e0361969f27abae7",
        stride=PATCH_SIZE,
        layer_transform=jax.nn.standardize,
        has_class_token=True,
    ),
    "dinov2_base_registers": BackboneSpec(
        network=DinoV2(features=768, registers=4),
        repository="facebook/dinov2-with-registers-base",
        revision="a1d738ccfa7ae170945f210395d99dde8adb1805",
        sha256="7a6f7b3b9fa4b8732e707476a03cd6cdce210048582f21aafb7991c17d98e362",
        stride=PATCH_SIZE,
        layer_transform=jax.nn.standardize,
        has_class_token=True,
    ),
}
