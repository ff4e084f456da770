"""A small CMAN that learns handwritten threes. It needs no download, and about a minute on two cores.

python -m cman_jax.main --config cman_demo
"""

from ml_collections import ConfigDict

from cman_jax.settings import SCHEMA, published


def get_config() -> ConfigDict:
    config = published()
    config.dataset = "digits"
    config.holdout = 0.1, 0.25
    config.view.size = 16
    config.autoencoder.update(down=((16, 1, 2), (32, 1, 2)), up=((16, 1, 2), (16, 1, 2)), code=16)
    config.estimator.update(channels=(8, 8), bins=20)
    config.update(num_epochs=200, batch_size=32)
    # A hundred images are too few for the estimator to be worth as much as the autoencoder.
    config.score.density = 0.2
    return SCHEMA.complete(config)
