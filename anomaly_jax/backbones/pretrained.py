"""The catalogue of backbones, and the loading of their weights."""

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
    """The sides of an input are multiples of this."""


BACKBONES = {
    "resnet18": Entry("timm/resnet18.a1_in1k", ResNet((2, 2, 2, 2), 64, 0), 16),
    "resnet18_v1": Entry("timm/resnet18.tv_in1k", ResNet((2, 2, 2, 2), 64, 0), 16),
    "resnet50": Entry("timm/resnet50.a1_in1k", ResNet((3, 4, 6, 3), 256, 64), 16),
    "wide_resnet50": Entry("timm/wide_resnet50_2.tv_in1k", ResNet((3, 4, 6, 3), 256, 128), 16),
    "dinov2_small": Entry("facebook/dinov2-small", DinoV2(384, 0), PATCH),
    "dinov2_base": Entry("facebook/dinov2-base", DinoV2(768, 0), PATCH),
    "dinov2_small_registers": Entry("facebook/dinov2-with-registers-small", DinoV2(384, 4), PATCH),
    "dinov2_base_registers": Entry("facebook/dinov2-with-registers-base", DinoV2(768, 4), PATCH),
}


def _download(repository: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache  # slow to import

    if isinstance(cached := try_to_load_from_cache(repository, _FILE), str):
        return Path(cached)
    try:
        return Path(hf_hub_download(repository, _FILE))
    except Exception as error:  # the hub's errors share no base class across its HTTP clients
        reason = getattr(error, "strerror", None) or type(error).__name__
        raise UserError(
            f"cannot download the weights {repository} ({reason}); without a network, put "
            f"its {_FILE} in FOLDER/{Path(repository).name}/ and pass --config.weights=FOLDER"
        ) from error


def weights_file(name: str, folder: str = "") -> Path:
    """A backbone's weights: from `folder` or its subfolder named after their repository, or else the hub."""
    repository = BACKBONES[name].repository
    if not folder:
        return _download(repository)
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
