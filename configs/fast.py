"""A lighter default, for line speed: it sees a quarter of the pixels. Results: docs/results.md.

python -m rdcfa_jax.main --config fast --data DIR
"""

from ml_collections import ConfigDict

from anomaly_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("inspection")
    config.view.update(size=224, glance=112)
    config.features.texture.shrink = 1, 1
    config.bank.rows = 4096
    config.background.update(grid=1, margin=1)
    config.terms.whole.grids = 0, 2
    config.map.top_pixels = 8
    return config
