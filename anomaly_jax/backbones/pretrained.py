"""Finds and loads the weights of a backbone, and runs it."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from safetensors import SafetensorError
from safetensors.numpy import load_file

from anomaly_jax.backbones.catalogue import BACKBONES, BackboneSpec, Network
from anomaly_jax.backbones.layers import Weights
from anomaly_jax.errors import UserError

_FILE = "model.safetensors"
_LONGEST_TIMEOUT = 2_000_000
"""In seconds. A longer one, set to mean "never", overflows the 32-bit milliseconds of a socket's poll."""


def _download(spec: BackboneSpec) -> Path:
    """Downloads the weights and checks them. Once they are in the hub's cache, no network is needed."""
    from huggingface_hub import constants, hf_hub_download  # slow to import

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_TIMEOUT)
    try:
        path = Path(hf_hub_download(spec.repository, _FILE, revision=spec.revision))
    except Exception as error:  # the hub's errors share no base class across its HTTP clients
        reason = getattr(error, "strerror", None) or type(error).__name__
        raise UserError(
            f"cannot download the weights {spec.repository} ({reason}); without a network, put "
            f"its {_FILE} in FOLDER/{Path(spec.repository).name}/ and pass --config.weights=FOLDER"
        ) from error
    with path.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if found != spec.sha256:
        # The cache holds a link, and would make it again from the same damaged file.
        raise UserError(
            f"{path.resolve()}: these weights of {spec.repository} have the wrong checksum "
            f"(SHA-256 {found}, not {spec.sha256}); delete this file, and the next run will download it again"
        )
    return path


def weights_file(name: str, folder: str = "") -> Path:
    """Finds the weights of a backbone.

    Args:
        name: a key of `BACKBONES`.
        folder: a local folder that holds the file, either directly or in a subfolder named after the
            repository. These may be the user's own weights, so no checksum applies. Without a folder,
            the weights come from the Hugging Face hub.

    Returns:
        The path of a safetensors file.
    """
    repository = BACKBONES[name].repository
    if not folder:
        return _download(BACKBONES[name])
    root = Path(folder).expanduser()
    places = root / Path(repository).name / _FILE, root / _FILE
    for path in places:
        if path.is_file():
            return path
    raise UserError(f"{places[0]}: no such file; it is the {_FILE} of {repository} on the Hugging Face hub")


@dataclass(frozen=True)
class Backbone:
    """The first layers of a network in `BACKBONES`.

    Attributes:
        name: a key of `BACKBONES`.
        depth: how many layers are run: stages of a ResNet, or blocks of a transformer.
        dtype: the precision of the matrix products.
    """

    name: str
    depth: int
    dtype: str = "float32"

    @property
    def spec(self) -> BackboneSpec:
        return BACKBONES[self.name]

    @property
    def network(self) -> Network:
        return self.spec.network.clone(depth=self.depth, dtype=self.dtype)

    def pretrained(self, folder: str = "") -> Weights:
        """Loads the pretrained weights.

        Args:
            folder: as for `weights_file`.

        Returns:
            The parameters of `network`, in float32.
        """
        path = weights_file(self.name, folder)
        image = jnp.zeros((1, self.spec.stride, self.spec.stride, 3))
        expected = jax.eval_shape(self.network.init, jax.random.key(0), image)["params"]
        try:
            state = {name: array.astype(np.float32) for name, array in load_file(path).items()}
            params = self.network.convert(state)
            shapes_match = jax.tree.map(np.shape, params) == jax.tree.map(np.shape, expected)
        except (SafetensorError, KeyError, ValueError):
            shapes_match = False
        if not shapes_match:
            raise UserError(f"{path}: the file is damaged, or is not the weights of {self.spec.repository}")
        return jax.tree.map(lambda x: np.ascontiguousarray(x, np.float32), params)

    def rounded(self, params: Weights) -> Weights:
        """Rounds the kernels to `dtype` once, so that no call has to. All other arrays become float32."""

        def convert(path: tuple[jax.tree_util.DictKey, ...], x: np.ndarray) -> np.ndarray:
            dtype = self.dtype if path[-1].key == "kernel" else "float32"
            return x.astype(jnp.dtype(dtype), copy=False)

        return jax.tree.map_with_path(convert, params)

    def __call__(self, params: Weights, images: Float[Array, "n h w 3"]) -> tuple[list[Array], Array]:
        """Runs the network.

        Args:
            params: the result of `pretrained` or `rounded`.
            images: RGB values from 0 to 1.

        Returns:
            The feature grids of each layer, and one embedding for each image.
        """
        mean, deviation = np.array([self.spec.mean, self.spec.deviation], np.float32)
        outputs = self.network.apply({"params": params}, (images - mean) / deviation)
        return cast(tuple[list[Array], Array], outputs)
