"""The default: RD-CFA's parts with better features, fitted to each class in closed form.

python -m rdcfa_jax.main --data DIR

Results: docs/results.md.
"""

from ml_collections import ConfigDict

from rdcfa_jax.settings import SCHEMA, published


def get_config() -> ConfigDict:
    config = published()
    config.view = dict(size=448, keep_aspect=True, max_tile=1280, jitter=0.025, light=0.2)
    config.features = dict(
        main=dict(backbone="dinov2_small_registers", layers=((2, 3, 4, 5), (6, 7)), pool=1, shrink=(1, 2)),
        texture=dict(backbone="resnet18_v1", layers=((1,), (2,)), pool=3, shrink=(2, 1)),
    )
    config.descriptor.update(fit="closed_form", damping=0.4)
    config.background.counts = False
    config.terms = dict(area=dict(weight=0.7), colour={}, whole=dict(weight=0.6))
    config.map = dict(zoom=4, sigma=0.0, top_pixels=16, sharpen=9)
    return SCHEMA.complete(config)
