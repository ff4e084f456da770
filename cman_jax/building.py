"""Builds the network that a config describes."""

from ml_collections import ConfigDict

from anomaly_jax.errors import UserError
from anomaly_jax.ops.precision import resolve_precision
from cman_jax.masked import Estimator
from cman_jax.memory import Memory
from cman_jax.network import AutoencoderSpec, BlockSpec, CmanNetwork


def _autoencoder_spec(sizes: ConfigDict, shape: tuple[int, ...]) -> AutoencoderSpec:
    if len(shape) == 1:
        return AutoencoderSpec(sample_shape=shape, hidden_size=sizes.hidden, code_size=sizes.code)
    return AutoencoderSpec(
        sample_shape=shape,
        down=tuple(BlockSpec(*block) for block in sizes.down),
        up=tuple(BlockSpec(*block) for block in sizes.up),
        stem_channels=sizes.stem if len(shape) == 3 else 0,
        hidden_size=sizes.hidden,
        code_size=sizes.code,
    )


def build(config: ConfigDict, shape: tuple[int, ...]) -> CmanNetwork:
    """The network of a config.

    Args:
        config: a CMAN config.
        shape: the shape of one clip, image or vector.

    Returns:
        A Flax module. It holds no parameters.

    Raises:
        UserError: if the config's strides do not fit the shape.
    """
    try:
        autoencoder = _autoencoder_spec(config.autoencoder, shape)
    except ValueError as error:
        raise UserError(f"config.{error}") from error
    estimator = memory = None
    if config.estimator.enabled:
        # Rounding its weights to bfloat16 takes longer than multiplying them, and its bins need float32.
        channels = tuple(config.estimator.channels)
        estimator = Estimator(channels, config.estimator.bins, autoencoder.temporal, dtype="float32")
    if config.memory.enabled:
        settings = config.memory
        memory = Memory(settings.slots, settings.threshold, settings.addressing, settings.temperature)
    dtype = resolve_precision(config.precision)
    return CmanNetwork(autoencoder=autoencoder, estimator=estimator, memory=memory, dtype=dtype)
