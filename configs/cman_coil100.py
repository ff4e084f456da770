"""CMAN as published, on COIL-100, with CIFAR-10's network. The paper reports 99.5 AUROC.

python -m cman_jax.main --config cman_coil100 [--data DIR]
"""

from ml_collections import ConfigDict

from anomaly_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("cman_cifar10")
    config.dataset = "coil100"
    config.protocol = 1
    return config
