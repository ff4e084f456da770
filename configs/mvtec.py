"""RD-CFA as published, on MVTec AD: one model for all classes. Results: docs/results.md.

python -m rdcfa_jax.main --config mvtec [--data DIR]
"""

from ml_collections import ConfigDict

from rdcfa_jax.settings import SCHEMA, published


def get_config() -> ConfigDict:
    config = published()
    config.dataset = "mvtec"
    return SCHEMA.complete(config)
