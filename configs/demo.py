"""A small RD-CFA on parts and defects that it draws itself. It takes about a minute on two cores.

python -m rdcfa_jax.main --config demo
"""

from ml_collections import ConfigDict

from rdcfa_jax.settings import SCHEMA, published


def get_config() -> ConfigDict:
    config = published()
    config.dataset = "drawn"
    config.features.main.backbone = "resnet18"
    config.view.size = 160
    config.num_epochs = 6
    return SCHEMA.complete(config)
