"""CMAN as published, on MNIST. The paper reports 98.1 AUROC, and 98.2 with --config.protocol=1.

python -m cman_jax.main --config cman_mnist [--data DIR]
"""

from ml_collections import ConfigDict

from cman_jax.settings import SCHEMA, published


def get_config() -> ConfigDict:
    config = published()
    config.dataset = "mnist"
    return SCHEMA.complete(config)
