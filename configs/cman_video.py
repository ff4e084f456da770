"""The default for video: CMAN's three parts on the motion at each place, and a memory of what stays.

See docs/cman-results.md.

python -m cman_jax.main --config cman_video --data DIR
"""

from ml_collections import ConfigDict

from cman_jax.settings import SCHEMA, published


def get_config() -> ConfigDict:
    config = published()
    config.update(input="motion", samples=50_000, worst=4)
    config.view.size = 294
    config.motion.update(max_rate=15.0, smoothing=4)
    config.score.density = 0.25
    config.terms = dict(appearance={}, scene={})
    config.subspace.shrinkage = 10.0
    config.autoencoder.update(hidden=64, code=4)
    config.estimator.update(channels=(16,), bins=20)
    config.memory.update(slots=256, threshold=0.002)
    config.update(noise=0.3, num_epochs=10, batch_size=256, learning_rate=3e-3, beta1=0.9)
    return SCHEMA.complete(config)
