"""RD-CFA as published, on BTAD. The paper reports 93.9 image and 98.6 pixel AUROC.

python -m rdcfa_jax.main --config btad [--data DIR]
"""

from ml_collections import ConfigDict

from rdcfa_jax.settings import SCHEMA, published


def get_config() -> ConfigDict:
    config = published()
    config.dataset = "btad"
    return SCHEMA.complete(config)
