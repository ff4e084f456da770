from dataclasses import replace

import jax
import numpy as np

from anomaly_jax.backbones import BACKBONES
from anomaly_jax.config import load_config
from anomaly_jax.data.tiling import InputSpec
from rdcfa_jax.features import Extractor, branches

VIEWS = np.random.default_rng(0).random((3, 16, 16, 3), "f4")


def extractor_of(backbone):
    main = {"backbone": backbone, "layers": ((0,),), "shrink": (1,), "pool": 1}
    config = load_config("mvtec", {"precision": "float32", "features.main": main})
    [branch] = branches(config)
    return Extractor(config, InputSpec.fit(16, [1], 16, 255), {"main": branch.backbone.pretrained()})


def test_traced_views_give_the_features_of_numpy_views():
    extractor = extractor_of("resnet18")
    extractor.batch_size = 2
    expected = list(extractor(VIEWS))
    stacked, one_by_one = jax.jit(lambda x: (list(extractor(x)), list(extractor(iter(x)))))(VIEWS)
    for traced in stacked, one_by_one:
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), traced, expected)


def test_a_backbones_entry_decides_how_its_layers_are_read(monkeypatch):
    monkeypatch.setitem(BACKBONES, "signs", replace(BACKBONES["resnet18"], layer_transform=jax.numpy.sign))
    [features] = extractor_of("signs")(VIEWS[:1])
    assert np.unique(features.grids[0]).tolist() == [-1, 1]
