"""CMAN as published, on ShanghaiTech Campus. The paper reports 72.5 frame AUROC, with per-video scaling.

python -m cman_jax.main --config cman_shanghaitech --data DIR
"""

from ml_collections import ConfigDict

from cman_jax.settings import SCHEMA, published


def get_config() -> ConfigDict:
    config = published()
    config.update(input="clips", samples=2000, num_epochs=20, batch_size=8)
    config.view.channels = 3
    config.clips.update(frame=(256, 512), sample_length=16, patch=0, foreground=True)
    config.autoencoder.down = (8, 1, 2), (16, 1, 2), (32, 2, 2), (64, 1, 2), (64, 2, 2)
    config.autoencoder.up = (64, 2, 2), (32, 1, 2), (16, 2, 2), (8, 1, 2), (8, 1, 2)
    config.autoencoder.hidden = 512
    config.estimator.channels = 4, 4
    config.memory.update(slots=1000, threshold=0.001)
    return SCHEMA.complete(config)
