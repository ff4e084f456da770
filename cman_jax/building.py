"""The network that a config describes."""

import math

from ml_collections import ConfigDict

from anomaly_jax.config import require
from anomaly_jax.ops.precision import resolve_precision
from cman_jax.masked import Estimator
from cman_jax.memory import Memory
from cman_jax.network.autoencoder import Decoder, Encoder, Layout
from cman_jax.network.cman import Network


def build(config: ConfigDict, shape: tuple[int, ...]) -> Network:
    """For samples of the given shape."""
    sizes, estimator, memory = config.autoencoder, config.estimator, config.memory
    down, up = (tuple(map(tuple, blocks)) if len(shape) > 1 else () for blocks in (sizes.down, sizes.up))
    layout = Layout(shape, down, up, sizes.stem * (len(shape) == 3), sizes.hidden, sizes.code)
    frames, height, width, _ = layout.clip
    pace, stride = layout.reduction
    require(
        frames % pace == height % stride == width % stride == 0
        and pace == math.prod(block[1] for block in down)
        and bool(down) == bool(up),
        f"autoencoder does not fit inputs of the shape {shape}: the strides of its up blocks must divide it, "
        "and in time equal those of its down blocks",
    )
    dtype = resolve_precision(config.precision)
    # The estimator takes longer to round its weights than to multiply them, and its bins need float32.
    return Network(
        Encoder(layout, dtype),
        Decoder(layout, dtype),
        Estimator(tuple(estimator.channels), estimator.bins, layout.temporal, "float32")
        if estimator.enabled
        else None,
        Memory(memory.slots, memory.threshold, memory.addressing, memory.temperature)
        if memory.enabled
        else None,
    )
