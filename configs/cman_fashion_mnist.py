"""CMAN as published, on Fashion-MNIST, with MNIST's network. The paper reports 92.9 AUROC.

python -m cman_jax.main --config cman_fashion_mnist [--data DIR]
"""

from ml_collections import ConfigDict

from cman_jax.settings import SCHEMA, published


def get_config() -> ConfigDict:
    config = published()
    config.dataset = "fashion_mnist"
    config.protocol = 1
    return SCHEMA.complete(config)
