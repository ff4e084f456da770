"""The default: RD-CFA's parts with better features, fitted to each class in closed form.

python -m rdcfa_jax.main --data DIR

Results: docs/results.md.
"""

from ml_collections import ConfigDict

from rdcfa_jax.settings import SCHEMA, published


def get_config() -> ConfigDict:
    config = published()
    config.view = dict(size=448, keep_aspect=True, max_tile=1280, jitter=0.025, light=0.2)
    config.view.update(turned_views=160, glance=140, max_zoom=2.5)
    config.features = dict(
        main=dict(backbone="dinov2_small_registers", layers=((2, 3, 4, 5), (6, 7)), pool=1, shrink=(1, 2)),
        texture=dict(backbone="resnet18_v1", layers=((1,), (2,)), pool=3, shrink=(2, 1)),
    )
    config.descriptor.update(fit="closed_form", damping=0.4)
    config.background.counts = False
    config.terms = dict(
        amount=dict(handicap=2.0),
        area=dict(weight=0.95),
        colour=dict(weight=1.5, handicap=2.0),
        whole=dict(weight=0.6),
    )
    config.map = dict(zoom=4, sigma=0.0, top_pixels=16, sharpen=9, sharpen_power=4, edge_radius=3)
    return SCHEMA.complete(config)
