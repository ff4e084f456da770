"""CMAN as published, on CIFAR-10. The paper reports 67.3 AUROC.

python -m cman_jax.main --config cman_cifar10 [--data DIR]
"""

from ml_collections import ConfigDict

from cman_jax.settings import SCHEMA, published


def get_config() -> ConfigDict:
    config = published()
    config.dataset = "cifar10"
    config.view.update(size=32, channels=3)
    config.autoencoder.down = (64, 1, 2), (128, 1, 2), (256, 1, 2)
    config.autoencoder.up = (128, 1, 2), (64, 1, 2), (32, 1, 2)
    config.autoencoder.update(stem=32, hidden=256)
    config.memory.update(slots=500, threshold=0.002)
    config.num_epochs = 500
    return SCHEMA.complete(config)
