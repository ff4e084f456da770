"""What the default recipe promises beyond the published one."""

import shutil

import numpy as np
import pytest

import rdcfa_jax
from rdcfa_jax.main import main
from tests.support import SMALL_DEFAULT, images_of, save, scores, spotted


def cloth(seed, height=256, width=256):
    """A woven texture, which is no gear and no plate."""
    random = np.random.default_rng(seed)
    y, x = (np.arange(side, dtype="f4") + random.uniform(0, 40) for side in (height, width))
    weave = 128 + 35 * np.sin(y / 4)[:, None] * np.sin(x / 4)
    return (weave + 4 * random.standard_normal((height, width), "f4")).astype(np.uint8)


def found_at(verdict, y, x):
    left, top, right, bottom = verdict.regions[0].box
    return top <= y < bottom and left <= x < right


@pytest.fixture(scope="module")
def gears(parts):
    return rdcfa_jax.fit(images_of(parts.train, "gear")[:8], **SMALL_DEFAULT)


def test_works_from_eight_images(gears, parts):
    good, bad = (gears.predict(images_of(parts.test, "gear", anomalous)) for anomalous in (False, True))
    assert sum(v.anomalous for v in good) <= 1 and all(v.anomalous for v in bad)
    assert "11.1%" in gears.describe()[0]


def test_an_untrained_product_is_anomalous(gears, default_model, parts):
    empty = [np.full((256, 256, 3), colour, np.uint8) for colour in ((38, 42, 48), 0, 255)]
    assert all(v.anomalous for v in default_model.predict([cloth(0), *empty]))
    assert all(v.anomalous for v in gears.predict(images_of(parts.test, "plate")))


@pytest.mark.parametrize(("top", "left"), [(0, 120), (249, 249), (60, 0)])
def test_a_defect_at_the_very_edge_is_found(default_model, parts, top, left):
    [verdict] = default_model.predict([spotted(parts.test[0].image, top, left, 7)])
    assert verdict.anomalous and found_at(verdict, top + 3, left + 3)


@pytest.mark.parametrize("gain", [0.9, 1.1])
def test_tolerates_a_change_of_light(default_model, parts, gain):
    verdicts = default_model.predict(
        [(x * gain).clip(0, 255).astype(np.uint8) for x in images_of(parts.test)]
    )
    assert sum(v.anomalous for v in verdicts) <= 1


@pytest.mark.slow
def test_shifted_copies_lower_the_scores_of_shifted_parts(gears, parts):
    rigid = rdcfa_jax.fit(images_of(parts.train, "gear")[:8], **SMALL_DEFAULT, **{"view.jitter": 0})
    shifted = [np.roll(x, (4, -5), (0, 1)) for x in images_of(parts.test, "gear")]
    assert np.mean(scores(gears, shifted)) < 0.97 * np.mean(scores(rigid, shifted))


def test_a_small_defect_on_a_tile_seam_is_found():
    changes = {**SMALL_DEFAULT, "view.max_tile": 400}
    model = rdcfa_jax.fit([cloth(seed, 500, 1600) for seed in range(8)], **changes)
    assert model.classes["part"].layout.tiles == (2, 4)
    good, bad = model.predict([cloth(9, 500, 1600), spotted(cloth(9, 500, 1600), 244, 794, 12)])
    assert not good.anomalous and bad.anomaly_map.shape == (500, 1600)
    assert found_at(bad, 250, 800) and bad.regions[0].area < 100**2


@pytest.mark.slow
@pytest.mark.parametrize("size", [(3000, 4000), (2000, 8000)])
def test_a_small_defect_in_a_full_size_frame_is_found(size):
    model = rdcfa_jax.fit([cloth(seed, *size) for seed in range(5)], bank={"rows": 1024}, view={"jitter": 0})
    y, x = size[0] // 2, size[1] // 2
    good, bad = model.predict([cloth(9, *size), spotted(cloth(9, *size), y - 12, x - 12, 24)])
    assert not good.anomalous and found_at(bad, y, x) and bad.regions[0].area < 250**2


def test_an_ignore_mask_is_saved_with_the_model(parts, tmp_path):
    mask = save(tmp_path / "mask.png", spotted(np.zeros((64, 64), np.uint8), 0, 0, 16))
    images = images_of(parts.train, "gear")[:12]
    rdcfa_jax.fit(images, ignore_mask=mask, **SMALL_DEFAULT).save(tmp_path / "model")
    mask.unlink()
    image = parts.test[0].image
    pictures = [image, spotted(image, 4, 4, 52), spotted(image, 12, 230, 10)]
    clean, inside, outside = rdcfa_jax.load(tmp_path / "model").predict(pictures)
    assert inside.score == clean.score < clean.threshold < outside.score


@pytest.mark.slow
def test_a_defect_among_the_training_images_is_listed_first(parts, tmp_path):
    for i, image in enumerate(images_of(parts.train, "gear")[:11]):
        save(tmp_path / f"data/{i}.png", image)
    save(tmp_path / "data/5 stray.png", images_of(parts.test, "gear", True)[1])
    rdcfa_jax.fit(tmp_path / "data", workdir=tmp_path / "run", **SMALL_DEFAULT)
    listed = (tmp_path / "run/report.html").read_text().split("least normal")[1]
    assert "5 stray.png" in listed.split("</article>")[0]


@pytest.mark.slow
def test_a_finished_class_is_not_fitted_again(default_run, parts_folder, tmp_path):
    shutil.copytree(default_run, tmp_path, dirs_exist_ok=True)
    for lost in ("model", "checkpoints/2"):
        shutil.rmtree(tmp_path / lost)
    first = (tmp_path / "checkpoints/1").stat().st_mtime_ns
    rdcfa_jax.fit(parts_folder, workdir=tmp_path, **SMALL_DEFAULT)
    assert (tmp_path / "model/model.json").read_text() == (default_run / "model/model.json").read_text()
    assert (tmp_path / "checkpoints/1").stat().st_mtime_ns == first


def test_extend_fixes_a_false_alarm_and_nothing_else(default_run, default_model, parts, tmp_path):
    # A maker's mark is new, and no defect.
    marked = save(tmp_path / "alarms/1.png", spotted(parts.test[0].image, 80, 150, 12))
    assert (
        main(["extend", f"--model={default_run}/model", f"--data={marked.parent}", f"--out={tmp_path}/new"])
        == 0
    )
    model = rdcfa_jax.load(tmp_path / "new")
    [before], [after] = default_model.predict(marked), model.predict(marked)
    assert before.anomalous and not after.anomalous and after.threshold == before.threshold
    plates = images_of(parts.test, "plate") + images_of(parts.test, "plate", True)
    assert list(model.classes) == ["gear", "plate"] and scores(model, plates) == scores(default_model, plates)
    assert sum(v.anomalous for v in model.predict(images_of(parts.test, "gear", True))) >= 5


def test_extend_adds_a_class(default_model, parts):
    model = default_model.extend([cloth(seed) for seed in range(10)], ["cloth"] * 10)
    images = [sample.image for sample in parts.test]
    good, bad = model.predict([cloth(20), spotted(cloth(20), 99, 99, 14)])
    assert (good.class_name, good.anomalous, bad.anomalous) == ("cloth", False, True)
    assert scores(model, images) == scores(default_model, images)
    assert len(default_model.classes) == 2


@pytest.mark.slow
def test_extending_with_more_images_than_before_calibrates_anew(gears, parts):
    model = gears.extend(images_of(parts.train, "gear")[8:])
    assert len(model.classes["part"].calibration.scores) == 16


def test_a_new_class_needs_images(default_model):
    with pytest.raises(rdcfa_jax.UserError, match="'cloth' needs at least 4"):
        default_model.extend([cloth(0)], ["cloth"])


def test_the_published_recipe_says_that_it_cannot_be_extended(published_run):
    with pytest.raises(rdcfa_jax.UserError, match="cannot be extended"):
        rdcfa_jax.load(published_run / "model").extend([cloth(0)])


def test_only_a_named_folder_makes_a_class(gears, parts, tmp_path):
    """The other product lies on the same belt. It joins no class, not even one that has the usual name."""
    plates = images_of(parts.train, "plate")[:4]
    for i, image in enumerate(plates):
        save(tmp_path / f"plate/{i}.png", image)
    for loose in (tmp_path / "plate", plates):
        with pytest.raises(rdcfa_jax.UserError, match="does not look like any of the classes"):
            gears.extend(loose)
    assert list(gears.extend(tmp_path).classes) == ["part", "plate"]


def test_loose_images_in_other_light_join_their_class(gears, parts, tmp_path):
    for i, image in enumerate(images_of(parts.train, "gear")[8:14]):
        save(tmp_path / f"false_alarms/{i}.png", (1.3 * image).clip(0, 255).astype(np.uint8))
    model = gears.extend(tmp_path / "false_alarms")
    assert model.calibrations == gears.calibrations
    assert all(v.anomalous for v in model.predict(images_of(parts.test, "gear", True)))
    with pytest.raises(
        rdcfa_jax.UserError, match="'false_alarms' would be a new class, but looks like 'part'"
    ):
        gears.extend(tmp_path)


def test_extend_shows_what_it_now_takes_for_good(default_run, parts, tmp_path, capsys):
    save(tmp_path / "alarms/fine.png", images_of(parts.test, "gear")[0])
    save(tmp_path / "alarms/hole.png", images_of(parts.test, "gear", True)[2])
    command = ["extend", f"--model={default_run}/model", f"--data={tmp_path}/alarms", f"--out={tmp_path}/new"]
    assert main(command) == 0
    hole, fine = (line for line in capsys.readouterr().out.splitlines() if "scored" in line)
    assert (
        "hole.png" in hole and "it was anomalous" in hole and "fine.png" in fine and "anomalous" not in fine
    )
    page = (tmp_path / "new-added.html").read_text()
    assert page.index("hole.png") < page.index("fine.png")
    (tmp_path / "new-added.html").write_text("mine")
    assert main([*command, "--overwrite"]) == 1 and (tmp_path / "new-added.html").read_text() == "mine"
