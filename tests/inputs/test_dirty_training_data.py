"""Training looks at its images before it trusts them, and testing does not reuse them."""

import shutil

import numpy as np
import pytest
from PIL import Image

import cman_jax
import rdcfa_jax
from tests.support import (
    RECIPES,
    SMALL_DEFAULT,
    images_of,
    metrics_in,
    quick_only,
    rows_in,
    save,
    shots,
    stone,
)

DEFAULTS = "default_run", "feature_run"


@pytest.mark.parametrize("name", quick_only("default_run", DEFAULTS))
def test_outliers_are_named_and_cost_no_recall(name, parts, tmp_path, capsys):
    recipe, defects = RECIPES[name], images_of(parts.test, "gear", anomalous=True)
    torn = np.where(np.tri(256, dtype=bool)[..., None], 255, defects[1]).astype(np.uint8)
    odd = {"black": np.zeros_like(torn), "torn": torn}
    for stem, image in [*enumerate(images_of(parts.train, "gear")), *odd.items()]:
        save(tmp_path / f"data/{stem}.png", image)
    assert recipe.main(recipe.training(tmp_path / "data", tmp_path / "run")) == 0
    named = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Leaving out")]
    shown = (tmp_path / "run/report.html").read_text().split("Left out of training")[1].split("<h2>")[0]
    assert len(named) == 2 and all(f"{x}.png" in "".join(named) and f"{x}.png" in shown for x in odd)
    model = recipe.load(tmp_path / "run/model")
    clean = recipe.fit(images_of(parts.train, "gear"))
    found, expected = (sum(verdict.anomalous for verdict in x.predict(defects)) for x in (model, clean))
    assert found >= expected and all(verdict.anomalous for verdict in model.predict(odd.values()))


def test_a_defect_among_the_good_images_is_not_learnt(parts):
    stray, *defects = images_of(parts.test, "gear", anomalous=True)[1:]
    model = rdcfa_jax.fit([*images_of(parts.train, "gear"), stray], **SMALL_DEFAULT)
    assert all(verdict.anomalous for verdict in model.predict([stray, *defects]))


@pytest.mark.slow
def test_a_rare_variant_stays(parts):
    gears, plates = (images_of(parts.train, name) for name in ("gear", "plate"))
    model = rdcfa_jax.fit(gears[:21] + plates[:4], **SMALL_DEFAULT)
    assert len(model.trained_on) == 25 and sum(v.anomalous for v in model.predict(plates[4:10])) <= 1
    assert all(verdict.anomalous for verdict in model.predict(images_of(parts.test, "gear", True)))


@pytest.mark.slow
def test_several_shots_of_each_part_count_once():
    model = rdcfa_jax.fit([shot for seed in range(6) for shot in shots(stone(seed), 4)], **SMALL_DEFAULT)
    assert "its 6 calibration images support a false-alarm rate of 14.3%" in model.describe()[0]
    assert sum(v.anomalous for v in model.predict([shots(stone(seed), 1)[0] for seed in range(6, 26)])) <= 3


def test_an_outlier_among_vectors_is_left_out():
    rows = np.random.default_rng(0).standard_normal((41, 6))
    rows[5] *= 100
    model = cman_jax.fit(rows, num_epochs=4)
    assert all(verdict.anomalous for verdict in model.predict([rows[5], rows[5] / 10]))


@pytest.mark.parametrize("name", DEFAULTS)
def test_evaluate_leaves_out_the_training_images_and_says_so(request, name, parts_folder, tmp_path, capsys):
    recipe, model = RECIPES[name], request.getfixturevalue(name) / "model"
    data = shutil.copytree(parts_folder / "gear/test", tmp_path / "gear")
    assert recipe.main(["evaluate", "--model", model, "--data", data, "--out", tmp_path / "clean"]) == 0
    for path in sorted((parts_folder / "gear/train/good").iterdir())[:9]:
        Image.open(path).save(data / f"good/copy of {path.stem}.bmp")
    assert recipe.main(["evaluate", "--model", model, "--data", data, "--out", tmp_path / "mixed"]) == 0
    assert metrics_in(tmp_path / "mixed") == metrics_in(tmp_path / "clean")
    for text in (capsys.readouterr().out, (tmp_path / "mixed/report.html").read_text()):
        assert "9 good images were trained on" in text


@pytest.mark.parametrize("name", DEFAULTS)
def test_an_image_in_another_format_says_so(request, name, parts, tmp_path, capsys):
    colour = parts.test[0].image
    grey = np.asarray(Image.fromarray(colour).convert("L"))
    paths = [
        save(tmp_path / f"{i}.png", x) for i, x in enumerate((colour, grey, grey.astype(np.uint16) * 16))
    ]
    model = request.getfixturevalue(name) / "model"
    assert RECIPES[name].main(["predict", "--model", model, "--out", tmp_path / "out", *paths]) == 0
    clean, is_grey, is_dark = (row["warning"] for row in rows_in(tmp_path / "out"))
    assert not clean and "it is grey, but the model learnt from colour" in is_grey and "12-bit" in is_dark
    for text in (capsys.readouterr().out, (tmp_path / "out/report.html").read_text()):
        assert "2 images differ in format" in text


@pytest.mark.slow
def test_renaming_an_ignore_mask_makes_another_run(parts, tmp_path):
    mask = save(tmp_path / "masks/gear.png", np.tri(64, k=-40, dtype=bool))
    data = [images_of(parts.train, name)[i] for name in ("gear", "plate") for i in range(4)]
    options = {"workdir": tmp_path / "run", "ignore_mask": mask.parent, "view.jitter": 0, **SMALL_DEFAULT}
    rdcfa_jax.fit(data, 4 * ["gear"] + 4 * ["plate"], **options)
    mask.rename(mask.with_stem("plate"))
    with pytest.raises(rdcfa_jax.UserError, match="another config or other data"):
        rdcfa_jax.fit(data, 4 * ["gear"] + 4 * ["plate"], **options)
