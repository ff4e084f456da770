"""CMAN's network as Flax modules. They do not depend on files or configs."""

from cman_jax.network.autoencoder import AutoencoderSpec, BlockSpec, Decoder, Encoder
from cman_jax.network.cman import CmanNetwork, Outputs, loss_terms

__all__ = ["AutoencoderSpec", "BlockSpec", "CmanNetwork", "Decoder", "Encoder", "Outputs", "loss_terms"]
