"""The pictures that users bring, for every recipe of images and through every interface."""

import numpy as np
import pytest
from PIL import Image

from anomaly_jax.data.public.digits import threes
from anomaly_jax.report.figures import heat_colours
from tests.support import RECIPES, images_of, png_header, quick_only, rows_in, save, scores


@pytest.fixture
def grey(parts):
    return np.asarray(Image.fromarray(images_of(parts.test, anomalous=True)[2]).convert("L"))[:, 13:230]


def test_every_lossless_form_has_one_score(inspect, image_model, grey, tmp_path):
    paths = [save(tmp_path / f"deep.{suffix}", grey * np.uint16(257)) for suffix in ("png", "tiff")]
    for suffix, mode in zip(
        ("png", "bmp", "tiff", "webp", "png"), ("P", "L", "RGB", "RGBA", "LA"), strict=True
    ):
        paths.append(tmp_path / f"{mode}, é x.{suffix}")
        Image.fromarray(grey).convert(mode).save(paths[-1], lossless=True)
    answers, errors = inspect(paths)
    in_memory = scores(image_model, [grey, Image.fromarray(grey), np.dstack([grey] * 3), grey / 255])
    assert not errors and len(answers) == len(paths)
    assert [answer.score for answer in answers] + in_memory == pytest.approx([in_memory[0]] * 11, rel=0.005)


def test_what_is_erased_changes_neither_the_score_nor_the_overlay(pixel_run, grey, tmp_path):
    erased = np.dstack([grey, np.full_like(grey, 255)])
    paths = []
    for hidden in (0, 255):
        erased[60:160, 60:160] = hidden, 0
        paths.append(save(tmp_path / f"{hidden}.png", erased))
    command = ["predict", "--model", pixel_run / "model", "--out", tmp_path / "out", *paths]
    assert RECIPES["pixel_run"].main(command) == 0
    first, second = rows_in(tmp_path / "out")
    assert first["score"] == second["score"]
    np.testing.assert_array_equal(*(Image.open(tmp_path / "out" / row["overlay"]) for row in (first, second)))


def test_a_turned_photo_is_scored_and_marked_upright(inspect, grey, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = save(tmp_path / "turned.JPG", np.rot90(grey), exif=exif)
    upright = save(tmp_path / "upright.png", np.rot90(np.asarray(Image.open(turned)), -1))
    (first, second), _ = inspect([turned, upright])
    assert first.score == pytest.approx(second.score, rel=0.005) and first.boxes == second.boxes


@pytest.mark.filterwarnings("ignore:Image size")
def test_an_unreadable_file_is_named_and_the_rest_are_scored(inspect, grey, tmp_path):
    good = save(tmp_path / "good.png", grey)
    contents = {"cut.png": good.read_bytes()[:999], "empty.jpg": b"", "huge.png": png_header(13_000, 13_000)}
    for name, data in contents.items():
        (tmp_path / name).write_bytes(data)
    answers, errors = inspect(
        [tmp_path / "cut.png", good, tmp_path / "empty.jpg", good, tmp_path / "huge.png"]
    )
    assert len(answers) == 2 and all(name in error for name, error in zip(contents, errors, strict=True))
    assert "limit of 160,000,000 pixels" in errors[2]


def test_maps_masks_and_overlays_have_each_images_own_size(recipe, image_run, image_model, grey, tmp_path):
    sizes = [(333, 401), (37, 1001), (1, 1), (256, 256)]
    paths = [
        save(tmp_path / f"{h}/a.png", np.asarray(Image.fromarray(grey).resize((w, h)))) for h, w in sizes
    ]
    verdicts = image_model.predict(paths)
    assert [v.anomaly_map.shape for v in verdicts] == [v.mask.shape for v in verdicts] == sizes
    assert recipe.main(["predict", "--model", image_run / "model", "--out", tmp_path, *paths]) == 0
    for row, verdict in zip(rows_in(tmp_path), verdicts, strict=True):
        np.testing.assert_array_equal(np.asarray(Image.open(tmp_path / row["mask"])), 255 * verdict.mask)
        assert Image.open(tmp_path / row["overlay"]).size[::-1] == verdict.size


def test_names_stay_text(recipe, image_run, grey, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = [save(tmp_path / name, grey).name for name in ("=1+1.png", "<b>x.png", "é" * 125 + ".png")]
    assert recipe.main(["predict", "--model", image_run / "model", "--out", "out", *names]) == 0
    assert [row["path"] for row in rows_in(tmp_path / "out")] == ["./=1+1.png", *names[1:]]
    page = (tmp_path / "out/report.html").read_text()
    assert "\\u003cb\\u003ex.png" in page and "<b>x" not in page


def test_a_product_that_was_never_trained_is_anomalous(inspect, tmp_path):
    stripes = np.tile(np.array([0, 255], np.uint8).repeat(32), (256, 4))
    answers, _ = inspect([save(tmp_path / "stripes.png", stripes)])
    assert answers[0].anomalous


def test_a_good_image_looks_cold(recipe_name, image_model, parts):
    verdicts = image_model.predict(images_of((threes() if recipe_name == "pixel_run" else parts).test))
    colours = [heat_colours(v.coarse_map, v.pixel_threshold) for v in verdicts if not v.anomalous]
    assert np.mean([x[..., 2] > x[..., 0] for x in colours]) > 0.97


@pytest.mark.parametrize("name", quick_only("default_run", ["default_run", "feature_run"]))
def test_a_twelve_bit_camera_keeps_its_contrast(name, parts, tmp_path):
    def raw(image):
        return np.asarray(Image.fromarray(image).convert("L")).astype(np.uint16) * 16

    for i, image in enumerate(images_of(parts.train, "plate")[:16]):
        save(tmp_path / f"data/{i}.{('png', 'tiff')[i % 2]}", raw(image))
    RECIPES[name].fit(tmp_path / "data").save(tmp_path / "model")
    model, good = RECIPES[name].load(tmp_path / "model"), raw(images_of(parts.test, "plate")[0])
    bad = good.copy()
    bad[60:100, 110:150] = 4095
    assert model.input_spec.white == 4095 and [v.anomalous for v in model.predict([good, bad])] == [
        False,
        True,
    ]
