"""CMAN's whole network: z = encoder(x), logits = estimator(z) and x̂ = decoder(memory(z))."""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from cman_jax.initialisers import init_with_numpy
from cman_jax.losses import autoregression_loss, entropy_loss, reconstruction_loss
from cman_jax.masked import Estimator
from cman_jax.memory import Memory
from cman_jax.network.autoencoder import AutoencoderSpec, Decoder, Encoder

ArrayTree: TypeAlias = "Array | np.ndarray | Mapping[str, ArrayTree]"

Variables = dict[str, dict[str, ArrayTree]]
"""A network's arrays. A saved model holds them by part and then by collection, as in
`variables["encoder"]["params"]`. Flax has the opposite order, and `swap_levels` converts between the two."""


class Outputs(NamedTuple):
    """The network's results for a batch. Those of a clip have a time axis after the batch axis.

    Attributes:
        z: the codes.
        recalled: the codes as the memory rebuilds them, or `z` if there is no memory.
        x_hat: the reconstructed samples.
        logits: the estimator's distribution for each value of a code, or None if there is no estimator.
        weights: the weight of each memory slot, or None if there is no memory.
    """

    z: Float[Array, "n ... code"]
    recalled: Float[Array, "n ... code"]
    x_hat: Float[Array, "n ..."]
    logits: Float[Array, "n ... code bins"] | None
    weights: Float[Array, "n ... slots"] | None


class CmanNetwork(nn.Module, kw_only=True):
    """An autoencoder with a density estimator on its codes, and a memory before its decoder.

    Without the memory this is LSA, without the estimator it is MemAE, and without both a plain autoencoder.

    Attributes:
        autoencoder: the sizes of the encoder and the decoder.
        estimator: the density estimator, or None. For clips, it needs `temporal=True`.
        memory: the memory, or None.
        freeze_encoder: if true, the encoder gets no gradient, and its batch statistics do not change.
            The paper's second training step needs this.
        dtype: the precision of the autoencoder's products, "float32" or "bfloat16".
        axis_name: inside `jax.pmap`, the name of the axis of devices. The batch norms then take their
            statistics over all devices.
    """

    autoencoder: AutoencoderSpec
    estimator: Estimator | None
    memory: Memory | None
    freeze_encoder: bool = False
    dtype: str = "float32"
    axis_name: str | None = None

    @nn.compact
    def __call__(self, x: Float[Array, "n ..."], *, training: bool = False) -> Outputs:
        """Encodes a batch and reconstructs it.

        Args:
            x: samples of the shape `autoencoder.sample_shape`.
            training: whether the batch norms use this batch's statistics and update their running ones.
                If true, call `apply` with `mutable="batch_stats"`.

        Returns:
            Everything that the losses need.
        """
        encoder = Encoder(spec=self.autoencoder, dtype=self.dtype, axis_name=self.axis_name, name="encoder")
        decoder = Decoder(spec=self.autoencoder, dtype=self.dtype, axis_name=self.axis_name, name="decoder")
        z = jax.lax.stop_gradient(encoder(x)) if self.freeze_encoder else encoder(x, training=training)
        logits = self.estimator(z) if self.estimator else None
        recalled, weights = self.memory(z) if self.memory else (z, None)
        return Outputs(z, recalled, decoder(recalled, training=training), logits, weights)


def loss_terms(x: Float[Array, "n ..."], outputs: Outputs) -> dict[str, Float[Array, " n"]]:
    """The unweighted losses of each sample. Those of a clip are summed over its time steps.

    Args:
        x: the samples that the network should reconstruct.
        outputs: the network's results.

    Returns:
        "reconstruction", "density" if the network has an estimator, and "entropy" if it has a memory.
    """
    terms = {"reconstruction": reconstruction_loss(x, outputs.x_hat)}
    if outputs.logits is not None:
        terms["density"] = autoregression_loss(outputs.logits, outputs.z).reshape(len(x), -1).sum(axis=1)
    if outputs.weights is not None:
        terms["entropy"] = entropy_loss(outputs.weights).reshape(len(x), -1).sum(axis=1)
    return terms


def swap_levels(variables: Mapping[str, Mapping[str, ArrayTree]]) -> Variables:
    """Converts variables from a saved model's order to Flax's order, or back.

    >>> swap_levels({"encoder": {"params": 1}, "memory": {"params": 2}})
    {'params': {'encoder': 1, 'memory': 2}}
    """
    swapped: Variables = {}
    for outer, children in variables.items():
        for inner, tree in children.items():
            swapped.setdefault(inner, {})[outer] = tree
    return swapped


def initial_variables(network: CmanNetwork, seed: int) -> Variables:
    """A faster `network.init`, with the same distributions.

    Args:
        network: the network.
        seed: decides the random values.

    Returns:
        NumPy arrays, in the order of a saved model.
    """
    shape = (1, *network.autoencoder.sample_shape)
    return init_with_numpy(lambda key: swap_levels(network.init(key, jnp.zeros(shape))), seed)
