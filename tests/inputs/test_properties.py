"""What holds for any inputs, for every recipe of images."""

import logging
import tracemalloc

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import cman_jax
from anomaly_jax.data.public.synthetic import synthetic_parts
from anomaly_jax.ops import coreset
from cman_jax import core
from rdcfa_jax.closed_form import descriptor
from tests.support import RECIPES, images_of, python, quick_only, save, scores, write_dataset


@settings(max_examples=4, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(order=st.lists(st.integers(0, 7), min_size=2, max_size=9))
def test_a_score_ignores_the_order_and_the_size_of_its_batch(recipe, image_model, parts, order):
    images = [parts.test[3 * i].image for i in order]
    alone = [scores(image_model, image)[0] for image in images]
    # CMAN compiles a program of its own for one image, and its rounding can move a code into another bin.
    tolerance = 0.01 if recipe.package == "cman_jax" else 1e-5
    assert scores(image_model, images) == pytest.approx(alone, rel=tolerance)


@pytest.mark.parametrize("recipe_name", quick_only("default_run"))
def test_a_saved_model_scores_the_same_in_a_new_process_with_no_network(recipe, image_model, parts, tmp_path):
    path = save(tmp_path / "a.png", parts.test[0].image)
    image_model.save(tmp_path / "model")
    code = f"from {recipe.package} import load; print(load(r'{tmp_path}/model').predict(r'{path}')[0].score)"
    fresh = python("-c", code, HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path / "empty"))
    assert [float(fresh)] == pytest.approx(scores(image_model, path), rel=1e-5)
    assert {p.suffix for p in (tmp_path / "model").glob("[!.]*")} == {".json", ".safetensors"}
    assert str(tmp_path.parent) not in (tmp_path / "model/model.json").read_text()


def test_nothing_is_compiled_for_a_last_partial_batch_or_another_size(image_model, parts, caplog):
    images = [sample.image for sample in parts.test]
    assert all(verdict.anomaly_map.size for verdict in image_model.predict(images))
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        for count in (2, 7, 65):
            verdicts = image_model.predict([images[i % 24][: 99 + i, count:] for i in range(count)])
            assert all(verdict.mask.size for verdict in verdicts)
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(0)
        assert "Compiling" in caplog.text


@pytest.mark.parametrize("name", quick_only("pixel_run"))
def test_fresh_good_images_alarm_at_about_the_rate(name):
    """Of 50 or more that calibrate and 200 fresh ones, a rate of 20% strays by some 6 points."""
    images = images_of(synthetic_parts(400, 0, ["gear"]).train)
    # As in the default, the bank has some ten rows for each patch of an image.
    changes = {"bank.rows": 2048} if name == "default_run" else {}
    model = RECIPES[name].fit(images[:200], **changes).calibrate(false_alarm_rate=0.2)
    assert 0.05 < np.mean([verdict.anomalous for verdict in model.stream(images[200:])]) < 0.35


def test_many_vectors_are_learnt_without_being_held_at_once(monkeypatch):
    rows = np.random.default_rng(0).standard_normal((1200, 6), np.float32) * [1, 1, 1, 0.01, 0.01, 0.01]
    monkeypatch.setattr(core, "_HELD_VALUES", 600)
    model = cman_jax.fit(rows[:1000], subspace={"rank": 6}, num_epochs=4)
    assert np.mean([verdict.anomalous for verdict in model.predict(rows[1000:])]) < 0.08
    assert all(verdict.anomalous for verdict in model.predict(rows[1000:] + np.eye(6)[5] * 9))


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_memory_stays_flat_with_ten_times_the_images(name, tmp_path, monkeypatch):
    """Holding the 270 further images, their maps or their patches would take 50 MB or more."""
    monkeypatch.setattr(coreset, "_POOL_BYTES", 4_000_000)
    monkeypatch.setattr(descriptor, "_SAMPLE", 4096)
    short = {} if name == "default_run" else {"num_epochs": 2}
    recipe, peaks = RECIPES[name]._replace(changes=RECIPES[name].changes | short), []
    for count in (30, 30, 300):
        data = write_dataset(synthetic_parts(count, count // 2, ["gear"]), tmp_path / f"{len(peaks)}")
        tracemalloc.start()
        assert recipe.main(recipe.training(data, data / "run")) == 0
        assert (
            recipe.main(["predict", "--model", data / "run/model", "--out", data / "out", data / "gear/test"])
            == 0
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 30e6
