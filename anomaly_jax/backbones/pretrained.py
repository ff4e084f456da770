"""The catalogue of backbones, and the loading of their weights."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from safetensors import SafetensorError
from safetensors.numpy import load_file

from anomaly_jax.backbones.dinov2 import PATCH, DinoV2
from anomaly_jax.backbones.resnet import ResNet
from anomaly_jax.errors import UserError

_FILE = "model.safetensors"
_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)


class Entry(NamedTuple):
    repository: str
    network: ResNet | DinoV2
    stride: int
    """The sides of a view are multiples of this, where the network is the main one."""
    revision: str
    """The commit of the repository that is downloaded."""
    sha256: str
    """Of the weights in that commit."""


BACKBONES = {
    "resnet18": Entry(
        "timm/resnet18.a1_in1k",
        ResNet((2, 2, 2, 2), 64, 0),
        16,
        revision="491b427b45c94c7fb0e78b5474cc919aff584bbf",
        sha256="80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
    ),
    "resnet18_v1": Entry(
        "timm/resnet18.tv_in1k",
        ResNet((2, 2, 2, 2), 64, 0),
        16,
        revision="bbd144b3e5565108aad885f145491d11bc6ce807",
        sha256="694f673df6520a3158624e8a89af086f59923ee4cd7436fe5bc3bc71d295ad81",
    ),
    "resnet50": Entry(
        "timm/resnet50.a1_in1k",
        ResNet((3, 4, 6, 3), 256, 64),
        16,
        revision="767268603ca0cb0bfe326fa87277f19c419566ef",
        sha256="773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
    ),
    "wide_resnet50": Entry(
        "timm/wide_resnet50_2.tv_in1k",
        ResNet((3, 4, 6, 3), 256, 128),
        16,
        revision="343c5fa59ca8a131e0cdf42144a641b36a0387c2",
        sha256="df6fb6c4824769769de18e14088475fd6ee94236849aa4e5d8022ba9d9a9a16c",
    ),
    "dinov2_small": Entry(
        "facebook/dinov2-small",
        DinoV2(384, 0),
        PATCH,
        revision="ed25f3a31f01632728cabb09d1542f84ab7b0056",
        sha256="ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
    ),
    "dinov2_base": Entry(
        "facebook/dinov2-base",
        DinoV2(768, 0),
        PATCH,
        revision="f9e44c814b77203eaa57a6bdbbd535f21ede1415",
        sha256="d73036b56966966d07975d696bde331762f37297e2f095de8cea0040c3aa0841",
    ),
    "dinov2_small_registers": Entry(
        "facebook/dinov2-with-registers-small",
        DinoV2(384, 4),
        PATCH,
        revision="0d9846e56b43a21fa46d7f3f5070f0506a5795a9",
        sha256="78e7f952c5af83cf6da38f08ff52b062bbe00c1adf39c4c7e0361969f27abae7",
    ),
    "dinov2_base_registers": Entry(
        "facebook/dinov2-with-registers-base",
        DinoV2(768, 4),
        PATCH,
        revision="a1d738ccfa7ae170945f210395d99dde8adb1805",
        sha256="7a6f7b3b9fa4b8732e707476a03cd6cdce210048582f21aafb7991c17d98e362",
    ),
}


def _download(entry: Entry) -> Path:
    """The verified weights. Once they are in the hub's cache, no network is needed."""
    from huggingface_hub import hf_hub_download  # slow to import

    try:
        path = Path(hf_hub_download(entry.repository, _FILE, revision=entry.revision))
    except Exception as error:  # the hub's errors share no base class across its HTTP clients
        reason = getattr(error, "strerror", None) or type(error).__name__
        raise UserError(
            f"cannot download the weights {entry.repository} ({reason}); without a network, put "
            f"its {_FILE} in FOLDER/{Path(entry.repository).name}/ and pass --config.weights=FOLDER"
        ) from error
    with path.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if found != entry.sha256:
        # The cache holds a link, and would make it again from the same damaged file.
        raise UserError(
            f"{path.resolve()}: these weights of {entry.repository} have the wrong checksum "
            f"(SHA-256 {found}, not {entry.sha256}); delete this file, and run again to download it anew"
        )
    return path


def weights_file(name: str, folder: str = "") -> Path:
    """Finds the weights of a backbone.

    Args:
        name: a key of `BACKBONES`.
        folder: holds the file, or a subfolder named after its repository does. These may be the user's
            own weights, so no checksum applies. Without a folder, they come from the Hugging Face hub.

    Returns:
        The path of a safetensors file.
    """
    repository = BACKBONES[name].repository
    if not folder:
        return _download(BACKBONES[name])
    root = Path(folder).expanduser()
    places = root / Path(repository).name / _FILE, root / _FILE
    if found := next((path for path in places if path.is_file()), None):
        return found
    raise UserError(f"{places[0]}: no such file; it is the {_FILE} of {repository} on the Hugging Face hub")


@dataclass(frozen=True)
class Backbone:
    """The first `depth` layers (a ResNet's stages or a transformer's blocks) of a network in `BACKBONES`."""

    name: str
    depth: int
    dtype: str = "float32"

    @property
    def network(self) -> ResNet | DinoV2:
        return BACKBONES[self.name].network.clone(depth=self.depth, dtype=self.dtype)

    def pretrained(self, folder: str = "") -> dict[str, Any]:
        """Float32 parameters from a local folder, or else from the Hugging Face hub."""
        entry = BACKBONES[self.name]
        path = weights_file(self.name, folder)
        image = jnp.zeros((1, entry.stride, entry.stride, 3))
        expected = jax.eval_shape(self.network.init, jax.random.key(0), image)["params"]
        try:
            params = self.network.convert({k: v.astype(np.float32) for k, v in load_file(path).items()})
            fits = jax.tree.map(np.shape, params) == jax.tree.map(np.shape, expected)
        except (SafetensorError, KeyError, ValueError):
            fits = False
        if not fits:
            raise UserError(f"{path}: damaged, or not the weights of {entry.repository}")
        return jax.tree.map(lambda x: np.ascontiguousarray(x, np.float32), params)

    def rounded(self, params: dict[str, Any]) -> dict[str, Any]:
        """Parameters in float32, but for the kernels, which are rounded once rather than at every call."""

        def cast(path: tuple[Any, ...], x: np.ndarray) -> np.ndarray:
            return x.astype(jnp.dtype(self.dtype if path[-1].key == "kernel" else "float32"), copy=False)

        return jax.tree.map_with_path(cast, params)

    def __call__(self, params: dict[str, Any], images: Float[Array, "n h w 3"]) -> tuple[list[Array], Array]:
        """Each layer's grid of features, and one vector an image. White is 1 in `images`."""
        return self.network.apply({"params": params}, (images - _MEAN) / _DEVIATION)  # type: ignore[return-value]
