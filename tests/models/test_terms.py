"""An extra term takes one file and one entry in the config, and then reaches every interface."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import cman_jax.terms
import rdcfa_jax.terms
from anomaly_jax.config import load_config
from anomaly_jax.data.public.synthetic import synthetic_parts
from anomaly_jax.errors import UserError
from tests.support import RECIPES, Recipe, images_of, quick_only, rows_in, save, served, street


@pytest.fixture(autouse=True)
def this_folder_holds_terms(monkeypatch):
    for package in (cman_jax.terms, rdcfa_jax.terms):
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(Path(__file__).parent)])


def with_tint(recipe):
    config = load_config(recipe.config, recipe.changes)
    config.terms = {"tint": {}}
    return Recipe(recipe.package, config, {})


def brighter(image):
    return (image * 1.5 + 20).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("name", quick_only("default_run", ["default_run", "published_run", "pixel_run"]))
def test_a_term_reaches_the_table_the_report_the_server_and_onnx(name, parts, tmp_path):
    # A term has its full weight from 24 calibration images, and the published recipes hold out only a share.
    parts = parts if name == "default_run" else synthetic_parts(train=240, test=6)
    recipe, good = with_tint(RECIPES[name]), images_of(parts.test, "gear")[0]
    recipe.fit(images_of(parts.train, "gear")).save(tmp_path / "model")
    model, path = recipe.load(tmp_path / "model"), save(tmp_path / "odd.png", brighter(good))
    usual, odd = model.predict([good, path])
    assert not usual.anomalous and odd.terms["tint"] > odd.threshold and odd.score >= odd.terms["tint"]

    assert recipe.main(["predict", "--model", tmp_path / "model", "--out", tmp_path / "out", path]) == 0
    assert float(rows_in(tmp_path / "out")[0]["tint"]) == pytest.approx(odd.terms["tint"])
    assert (
        f'"tint":{float(rows_in(tmp_path / "out")[0]["tint"])}' in (tmp_path / "out/report.html").read_text()
    )
    with served(model) as client:
        answer = client.post("/predict", files={"file": path.read_bytes()}).json()
    assert {name: answer["terms"][name] for name in odd.terms} == pytest.approx(odd.terms, rel=0.01)

    model.export(tmp_path / "m.onnx", terms=True)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    names = json.loads(session.get_modelmeta().custom_metadata_map["terms"])
    [values] = session.run(["terms"], {"image": brighter(good)})
    assert dict(zip(names, values, strict=True)) == pytest.approx(odd.terms, rel=0.03)
    if name == "default_run":
        [after] = model.extend([path], ["part"]).predict(path)
        assert after.terms["tint"] < after.threshold


def test_a_term_of_video():
    recipe = with_tint(Recipe("cman_jax", "cman_video", {"view.size": 111, "samples": 4000}))
    model, frames = recipe.fit([street(0, 200)]), street(1, 12)
    assert all(v.score == v.terms["tint"] > v.threshold for v in model.stream(brighter(frames)))
    assert model.terms == ("reconstruction", "density", "tint", "camera")


def test_a_term_that_has_no_file_is_named():
    config = load_config("fast")
    config.terms = {"tnit": {}}
    with pytest.raises(UserError, match=r"terms\.tnit is not a term"):
        rdcfa_jax.fit([], config=config)
