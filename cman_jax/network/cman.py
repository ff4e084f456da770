"""The three parts together: z = encoder(x), logits = estimator(z), x̂ = decoder(memory(z))."""

import math
from functools import cache, reduce
from operator import getitem
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from cman_jax.losses import autoregression_loss, entropy_loss
from cman_jax.masked import Estimator
from cman_jax.memory import Memory
from cman_jax.network.autoencoder import Decoder, Encoder

Variables = dict[str, Any]
"""Flax's collections of each part, by the part's name."""


class Outputs(NamedTuple):
    """What the network makes of a batch. A part that was not used leaves its loss at zero."""

    z: Float[Array, "n ... code"]
    recalled: Float[Array, "n ... code"]
    x_hat: Float[Array, "n ..."]
    density: Float[Array, " n"]
    entropy: Float[Array, " n"]
    weights: Float[Array, "n ... slots"] | None


class Network(NamedTuple):
    """Without the memory this is LSA, without the estimator MemAE, and without both an autoencoder."""

    encoder: Encoder
    decoder: Decoder
    estimator: Estimator | None
    memory: Memory | None

    @property
    def parts(self) -> dict[str, nn.Module]:
        return {name: part for name, part in self._asdict().items() if part is not None}

    def init(self, seed: int) -> Variables:
        """PyTorch's starting values, which the published settings assume, and slots uniform from 0 to 1.

        NumPy draws them, as compiling a hundred of JAX's random draws takes half a minute on a CPU.
        """
        random = np.random.default_rng(seed)

        def draw(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> np.ndarray:
            name = path[-1].key
            layer = reduce(getitem, [step.key for step in path[:-1]], shapes)
            if name in ("bias", "batches", "mean", "scale", "variance"):
                return np.full(leaf.shape, name in ("scale", "variance"), np.float32)
            values = random.random(leaf.shape, np.float32)
            outputs = layer["bias"].size if "bias" in layer else leaf.shape[-1]
            fan_in = sum(x.size for x in layer.values() if getattr(x, "ndim", 0) > 1) / outputs
            return values if name == "slots" else (2 * values - 1) / math.sqrt(fan_in)

        shapes = _shapes(self)
        return jax.tree.map_with_path(draw, shapes)

    def apply(
        self, variables: Variables, x: Float[Array, "n ..."], training: tuple[str, ...] = ()
    ) -> tuple[Outputs, Variables]:
        """The outputs, and the variables with new batch statistics for the parts in `training`."""
        variables = dict(variables)

        def run(name: str, inputs: Array) -> Any:
            result, changed = self.parts[name].apply(
                variables[name], inputs, name in training, mutable="batch_stats"
            )
            variables[name] = {**variables[name], **changed}
            return result

        recalled = z = run("encoder", x)
        density = entropy = jnp.zeros(len(x))
        weights = None
        if self.estimator:
            logits: Any = self.estimator.apply(variables["estimator"], z)
            density = autoregression_loss(logits, z).reshape(len(x), -1).sum(axis=1)
        if self.memory:
            recalled, weights = self.memory.apply(variables["memory"], z)  # type: ignore[assignment]
            entropy = entropy_loss(weights).reshape(len(x), -1).sum(axis=1)  # type: ignore[arg-type]
        return Outputs(z, recalled, run("decoder", recalled), density, entropy, weights), variables


@cache
def _shapes(network: Network) -> Variables:
    key = jax.random.key(0)
    x = jax.ShapeDtypeStruct((1, *network.encoder.layout.shape), np.float32)
    z, encoder = jax.eval_shape(network.encoder.init_with_output, key, x)
    rest = {
        name: jax.eval_shape(part.init, key, z) for name, part in network.parts.items() if name != "encoder"
    }
    return {"encoder": encoder, **rest}
