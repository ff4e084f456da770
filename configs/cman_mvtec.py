"""CMAN as published, on MVTec AD, with CIFAR-10's network made deeper. The paper reports 77 AUROC.

python -m cman_jax.main --config cman_mvtec [--data DIR]
"""

from ml_collections import ConfigDict

from anomaly_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("cman_cifar10")
    config.dataset = "mvtec"
    config.per_class = True
    config.view.size = 128
    config.autoencoder.down = (32, 1, 2), (32, 1, 2), *config.autoencoder.down
    config.autoencoder.up = *config.autoencoder.up, (32, 1, 2), (32, 1, 2)
    config.map.sigma = 2.0
    return config
