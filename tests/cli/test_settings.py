"""Settings as Python code gives them."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import rdcfa_jax
from anomaly_jax.config import load_config
from anomaly_jax.errors import UserError
from cman_jax.api import METHOD as CMAN
from rdcfa_jax.api import METHOD as RD_CFA


@pytest.mark.parametrize(
    ("method", "name", "key", "value", "expected"),
    [
        (RD_CFA, "fast", "weights", None, ""),
        (RD_CFA, "fast", "ignore_mask", None, ""),
        (RD_CFA, "mvtec", "dataset", None, ""),
        (RD_CFA, "fast", "weights", Path("folder"), "folder"),
        (CMAN, "cman_mnist", "normal_classes", None, ""),
        (CMAN, "cman_mnist", "normal_classes", 0, "0"),
        (CMAN, "cman_mnist", "normal_classes", np.int64(3), "3"),
    ],
)
def test_what_a_text_setting_takes(method, name, key, value, expected):
    assert method.configure(name, {key: value})[key] == expected


@pytest.mark.parametrize("key", ["weights", "ignore_mask", "dataset", "precision", "seed", "min_defect_area"])
@pytest.mark.parametrize(
    "value",
    [False, float("inf"), b"a", ["a"], np.zeros((9, 9), bool), Image.new("L", (9, 9))],
    ids=lambda value: type(value).__name__,
)
def test_any_other_value_is_named_in_one_line(key, value):
    with pytest.raises(UserError, match=rf"^config\.{key} [^\n]{{1,160}}$"):
        RD_CFA.configure("fast", {key: value})


def test_a_config_of_ones_own_is_checked_too():
    for key in ("weights", "seed"):
        config = load_config("fast")
        config[key] = None
        with pytest.raises(UserError, match=f"config.{key} .* not None"):
            RD_CFA.configure(config, {})
    with pytest.raises(UserError, match="config takes a name"):
        RD_CFA.configure(None, {})


@pytest.mark.parametrize(
    ("fit", "max_tile"), [("closed_form", 128), pytest.param("gradient", 0, marks=pytest.mark.slow)]
)
def test_a_transformer_works_beside_a_main_resnet(fit, max_tile):
    """The view's side of 128 suits the ResNet, and is no multiple of the transformer's 14."""
    config = load_config("fast", {"descriptor.fit": fit, "num_epochs": 1, "bank.rows": 256})
    config.view = dict(size=128, keep_aspect=False, max_tile=max_tile, jitter=0.0)
    config.features.main = dict(backbone="resnet18_v1", layers=((0,),), pool=3, shrink=(2,))
    config.features.texture = dict(backbone="dinov2_small_registers", layers=((0,),), pool=1, shrink=(1,))
    *good, bad = np.random.default_rng(0).integers(100, 140, (9, 128, 384, 3), np.uint8)
    half_width = 8 if max_tile else 24  # without tiles, the view is three times narrower than the image
    bad[56:72, 256 - half_width : 256 + half_width] = 255, 0, 0
    model = rdcfa_jax.fit(good, config=config, weights=None, ignore_mask=None)
    [verdict] = model.predict([bad])
    peak = np.unravel_index(verdict.anomaly_map.argmax(), verdict.anomaly_map.shape)
    assert model.classes["part"].layout.tiles == (1, 3 if max_tile else 1)
    assert verdict.anomalous and peak == pytest.approx((64, 256), abs=2 * half_width)
