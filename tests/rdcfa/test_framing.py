"""The resolution goes where it is needed: to a small part, and to the smallest defect that matters."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import rdcfa_jax
from anomaly_jax.config import load_config
from anomaly_jax.data.tiling import InputSpec
from rdcfa_jax.features import Extractor
from rdcfa_jax.framing import tiles_for, visible_size
from tests.support import SMALL_DEFAULT, images_of, save, scores, spotted

SIDE, PART = 640, 224


def belt(*placed, seed=0):
    """A large frame with a small part at each (image, top, left)."""
    noise = np.random.default_rng(seed).normal(0, 2.5, (SIDE, SIDE, 1))
    frame = (noise + np.array([38, 42, 48])).astype(np.uint8)
    for image, top, left in placed:
        frame[top : top + PART, left : left + PART] = Image.fromarray(image).resize((PART, PART))
    return frame


@pytest.fixture(scope="module")
def small_gears(parts, tmp_path_factory):
    places = np.random.default_rng(0).integers(20, SIDE - PART - 20, (16, 2))
    gears = images_of(parts.train, "gear")
    frames = [belt((gears[seed], *place), seed=seed) for seed, place in enumerate(places)]
    folder = tmp_path_factory.mktemp("small_gears")
    rdcfa_jax.fit(frames, **SMALL_DEFAULT).save(folder)
    return rdcfa_jax.load(folder)


@pytest.fixture
def gear(parts):
    return images_of(parts.test, "gear")[0]


@pytest.mark.parametrize(("top", "left"), [(70, 340), (210, 200), (390, 40)])
def test_a_small_part_is_followed_and_its_defect_is_outlined_in_place(small_gears, gear, top, left):
    frame = belt((gear, top, left))
    good, bad = small_gears.predict([frame, spotted(frame, top + 105, left + 45, 12, 40)])
    assert not good.anomalous and bad.mask[top + 111, left + 51] and bad.mask.sum() < 50**2
    found = np.asarray(Image.fromarray(good.part).resize((SIDE, SIDE)))
    assert found[top + PART // 2, left + 50] > 0.9 and found.mean() < 0.6


def test_the_zoom_shows_smaller_defects(small_gears):
    plain = visible_size(small_gears.input_spec, (SIDE, SIDE), (1, 1), None)
    assert small_gears.visible_size("part", (SIDE, SIDE)) < 0.8 * plain


def test_what_is_outside_the_window_still_alarms(small_gears, gear):
    piece = belt((gear, 100, 100))
    piece[490:600, 480:590] = piece[130:240, 125:235]
    verdicts = small_gears.predict([belt(), belt((gear, 100, 100), (gear, 390, 390)), piece])
    assert all(verdict.anomalous for verdict in verdicts) and verdicts[2].mask[490:600, 480:590].any()


def test_a_mask_for_one_call_lines_up_with_the_zoom(small_gears, gear):
    frame = spotted(belt((gear, 30, 380)), 135, 425, 12, 40)
    over, beside = (spotted(np.zeros((SIDE, SIDE), np.uint8), 106, left, 70) for left in (396, 500))
    [hidden], [seen] = (small_gears.predict(frame, ignore_mask=mask) for mask in (over, beside))
    assert seen.mask[141, 431] and hidden.anomaly_map[141, 431] == 0 and hidden.score < seen.score


@pytest.mark.slow
def test_extend_and_the_onnx_file_follow_the_part_too(small_gears, gear, parts, tmp_path):
    marked = spotted(belt((gear, 300, 60)), 405, 105, 12, 40)
    plates = [np.asarray(Image.fromarray(x).resize((SIDE, SIDE))) for x in images_of(parts.train, "plate")]
    model = small_gears.extend([marked, *plates[:4]], ["part", *4 * ["plate"]])
    assert small_gears.predict(marked)[0].anomalous and not model.predict(marked)[0].anomalous
    model.export(tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    images = [spotted(belt((gear, 50, 350)), 90, 450, 20), plates[5]]
    exact = replace(model, config=load_config(model.config, {"precision": "float32"}))
    for index, verdict in enumerate(exact.predict(images)):
        score, _, _, class_index, values = session.run(None, {"image": images[index]})
        assert class_index == index and score == pytest.approx(verdict.score, rel=0.002)
        np.testing.assert_allclose(values, verdict.anomaly_map, atol=0.01 * values.max())


def test_a_part_that_fills_the_frame_is_not_enlarged(default_model):
    assert all(product.state.focus is None for product in default_model.classes.values())


def test_an_ignore_mask_costs_no_second_pass_and_hides_nothing_beside_it(parts, tmp_path, monkeypatch):
    mask = save(tmp_path / "mask.png", np.arange(256) < np.full((256, 1), 60))
    model = rdcfa_jax.fit(images_of(parts.train, "gear")[:8], ignore_mask=mask, **SMALL_DEFAULT)
    passes, extract = [], Extractor._extract_batch
    monkeypatch.setattr(Extractor, "_extract_batch", lambda self, x: passes.append(x) or extract(self, x))
    [verdict] = model.predict(spotted(parts.test[0].image, 120, 62, 8, 30))
    assert len(passes) == 1 and verdict.mask[124, 66] and not verdict.anomaly_map[:, :52].any()
    assert scores(model, spotted(parts.test[0].image, 100, 0, 56)) == scores(model, parts.test[0].image)


@pytest.mark.parametrize("size", [(512, 512), (1024, 1280), (3000, 4000), (2000, 8000), (1260, 500)])
@pytest.mark.parametrize("smallest", [3, 8, 20, 100])
def test_the_tiles_show_the_smallest_defect_and_are_few(size, smallest):
    rows, columns = tiles = tiles_for(load_config("inspection", {"smallest_defect": smallest}), size)
    input_spec = InputSpec.fit(448, [size[1] / columns / (size[0] / rows)], 14, None)
    visible = visible_size(input_spec, size, tiles, None)
    assert visible <= smallest and (tiles == (1, 1) or visible >= 0.55 * smallest)


def test_a_defect_that_is_too_small_for_the_camera_is_refused():
    with pytest.raises(rdcfa_jax.UserError, match="at least 3 pixels"):
        rdcfa_jax.fit([], smallest_defect=1)
