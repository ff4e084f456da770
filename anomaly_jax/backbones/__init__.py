"""Frozen pretrained networks, by name."""

from anomaly_jax.backbones.catalogue import BACKBONES, BackboneSpec
from anomaly_jax.backbones.layers import Weights
from anomaly_jax.backbones.pretrained import Backbone, weights_file

__all__ = ["BACKBONES", "Backbone", "BackboneSpec", "Weights", "weights_file"]
