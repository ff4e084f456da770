"""Settings as Python code gives them."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import rdcfa_jax
from anomaly_jax.config import flatten, load_config
from anomaly_jax.errors import UserError
from cman_jax.settings import SCHEMA as CMAN
from rdcfa_jax.settings import SCHEMA as RD_CFA
from rdcfa_jax.settings import published
from tests.support import python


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


@pytest.mark.parametrize(("fit", "max_tile"), [("closed_form", 128), ("gradient", 0)])
@pytest.mark.slow
def test_a_transformer_works_beside_a_main_resnet(fit, max_tile):
    """The view's side of 128 suits the ResNet, and is no multiple of the transformer's 14."""
    small = {"num_epochs": 1} if fit == "gradient" else {"bank.rows": 256}
    config = load_config(RD_CFA.configure("fast", {"descriptor.fit": fit, "view.max_tile": 0, **small}))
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


@pytest.mark.parametrize(
    ("schema", "name", "keys"),
    [
        (RD_CFA, "inspection", "num_epochs loss.rho learning_rate bank.gamma_c"),
        (RD_CFA, "mvtec", "bank.rows view.jitter"),
        (CMAN, "cman_video", "clips.stride features.layer protocol autoencoder.stem"),
        (CMAN, "cman_mnist", "subspace.rank motion.gap samples"),
    ],
)
def test_a_config_holds_only_what_its_recipe_reads(schema, name, keys):
    for key in keys.split():
        assert key not in flatten(load_config(name)) and key not in flatten(schema.configure(name, {}))
        with pytest.raises(UserError, match=f"config.{key} is not a setting of this recipe"):
            schema.configure(name, {key: 1})


def test_another_recipe_brings_its_own_settings():
    config = RD_CFA.configure(
        "inspection", {"descriptor.fit": "gradient", "view.max_tile": 0, "num_epochs": 7}
    )
    assert (config.num_epochs, config.loss.rho) == (7, 10) and "rows" not in config.bank


def test_a_config_file_may_leave_unread_settings_at_their_defaults_but_not_change_them():
    config = published()
    config.descriptor.fit = "closed_form"
    assert "num_epochs" not in RD_CFA.configure(config, {})
    config.num_epochs = 3
    with pytest.raises(UserError, match="num_epochs is not a setting of this recipe"):
        RD_CFA.configure(config, {})


@pytest.mark.parametrize("package", ["rdcfa", "cman"])
def test_the_version_and_the_console_script(package):
    assert python("-m", f"{package}_jax.main", "--version") == f"rdcfa-jax {version('rdcfa-jax')}\n"
    script = Path(sys.executable).with_name(package)
    assert subprocess.check_output([script, "--help"], text=True).startswith(f"usage: {package} ")
