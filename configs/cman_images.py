"""The default for images: CMAN's three parts on frozen features. See docs/cman-results.md.

python -m cman_jax.main --config cman_images --data DIR
"""

from ml_collections import ConfigDict

from cman_jax.settings import SCHEMA, published


def get_config() -> ConfigDict:
    config = published()
    config.input = "features"
    config.holdout = 0.04, 0.25
    config.view.size = 224
    config.autoencoder.hidden = 256
    config.estimator.update(channels=(8,), bins=32)
    config.memory.update(slots=256, threshold=0.002)
    config.update(noise=1.0, num_epochs=20, batch_size=128, learning_rate=3e-3, beta1=0.9)
    config.score.density = 0.15
    config.map.update(zoom=4, sigma=3.0)
    return SCHEMA.complete(config)
