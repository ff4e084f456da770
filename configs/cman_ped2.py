"""CMAN as published, on UCSD Ped2. The paper reports 96.2 frame AUROC, with per-video scaling.

python -m cman_jax.main --config cman_ped2 [--data DIR]
"""

from ml_collections import ConfigDict

from cman_jax.settings import SCHEMA, published


def get_config() -> ConfigDict:
    config = published()
    config.update(input="clips", dataset="ucsd", samples=400_000, num_epochs=20, batch_size=256)
    config.autoencoder.down = (8, 1, 2), (12, 2, 1), (18, 1, 2), (27, 2, 1), (40, 1, 2)
    config.autoencoder.up = (40, 1, 2), (27, 1, 2), (18, 2, 1), (12, 1, 2), (8, 2, 1)
    config.autoencoder.hidden = 0
    config.estimator.channels = 4, 4, 4, 4
    config.memory.update(slots=2000, threshold=0.002)
    return SCHEMA.complete(config)
