"""The folders that users bring, for every recipe of images."""

import re
import shutil

import numpy as np
import pytest
from PIL import Image

from anomaly_jax.errors import UserError
from tests.support import RECIPES, command_runner, images_of, metrics_in, quick_only, rows_in, save


@pytest.fixture
def cli(recipe, capsys):
    return command_runner(recipe.main, capsys)


@pytest.fixture
def gears(parts_folder, tmp_path):
    return shutil.copytree(parts_folder / "gear", tmp_path / "gear")


@pytest.mark.parametrize("recipe_name", quick_only("default_run"))
def test_a_users_own_folder(cli, recipe, parts, tmp_path):
    """One class, clutter, mixed sizes, a stray defect, a last batch of one, and defects with no masks."""
    data, flawed = tmp_path / "caps, é", images_of(parts.test, "gear", anomalous=True)
    for i, image in enumerate(images_of(parts.train, "gear")[:11]):
        save(
            data / f"OK/{i}.{('JPG', 'png')[i % 2]}",
            np.asarray(Image.fromarray(image).resize((250 + i, 250))),
        )
    save(
        data / "OK/5 stray.png", np.where(np.tri(256, dtype=bool)[..., None], 255, flawed[1]).astype(np.uint8)
    )
    for i, image in enumerate(flawed):
        save(data / f"NG/{i}.png", image)
    for clutter in (".DS_Store", "OK/._1.png", "OK/Thumbs.db", "OK/readme.txt"):
        (data / clutter).write_bytes(b"\0\5\26\7")
    batches = [] if recipe.config == "inspection" else ["--config.batch_size=4", "--config.num_epochs=3"]
    assert cli(*recipe.training(data, tmp_path / "run"), *batches) == (0, [])
    assert list(recipe.load(tmp_path / "run/model").classes) == ["caps, é"]
    assert metrics_in(tmp_path / "run")["mean"].keys() == {"recall"}
    listed = (tmp_path / "run/report.html").read_text().split("<script>")[0].split("least normal")[1]
    assert "5 stray.png" in listed and not re.search(r"NG/\d\.png", listed)
    assert cli("predict", "--model", tmp_path / "run/model", "--out", data / "results", data) == (0, [])
    assert cli("predict", "--model", tmp_path / "run/model", "--out", data / "results", data) == (0, [])
    assert len(rows_in(data / "results")) == 18


def test_a_bad_file_stops_training_at_once(cli, recipe, gears, tmp_path):
    (gears / "train/good/7.png").write_bytes((gears / "train/good/7.png").read_bytes()[:-999])
    status, [error] = cli(*recipe.training(gears, tmp_path / "run"))
    assert status == 1 and "7.png" in error and not (tmp_path / "run").exists()


@pytest.mark.parametrize("count", [1, 10])
def test_one_image_or_black_ones_are_too_few(recipe, count):
    with pytest.raises(UserError, match="at least 4 different good images, and has 1"):
        recipe.fit(np.zeros((count, 32, 32), np.uint8))


def test_masks_in_any_form_give_the_same_metrics(cli, image_run, gears, tmp_path):
    command = "evaluate", "--model", image_run / "model", "--data", gears, "--out"
    assert cli(*command, tmp_path / "clean") == (0, [])
    for i, mask in enumerate(sorted(gears.glob("ground_truth/flaw/*"))):
        marked, image = np.asarray(Image.open(mask)) > 0, gears / "test/flaw" / mask.name.replace("_mask", "")
        mask.unlink()
        save(mask.with_name(image.name) if i % 2 else mask, marked * np.uint8((1, 240, 255)[i % 3]))
        save(image.with_suffix(".bmp"), np.asarray(Image.open(image)))
        image.unlink()
    assert cli(*command, tmp_path / "mixed") == (0, [])
    assert metrics_in(tmp_path / "mixed") == metrics_in(tmp_path / "clean")
    assert "aupro" in metrics_in(tmp_path / "clean")["mean"]


@pytest.mark.parametrize(
    ("removed", "keys"),
    [
        ("ground_truth", {"image_auroc", "image_ap", "false_alarm_rate", "recall"}),
        ("test/flaw", {"false_alarm_rate"}),
        ("test/good", {"pixel_auroc", "pixel_ap", "aupro", "recall"}),
    ],
)
def test_evaluate_computes_what_it_can(cli, image_run, gears, tmp_path, removed, keys):
    shutil.rmtree(gears / removed)
    assert cli("evaluate", "--model", image_run / "model", "--data", gears, "--out", tmp_path) == (0, [])
    terms = "reconstruction", "density", "patch", "amount", "area", "colour", "whole"
    assert metrics_in(tmp_path)["mean"].keys() - {f"{term}_auroc" for term in terms} == keys


@pytest.mark.slow
def test_a_run_needs_no_test_images(parts_folder, tmp_path):
    recipe = RECIPES["pixel_run"]._replace(changes={"num_epochs": 2})
    assert recipe.main(recipe.training(parts_folder / "gear/train", tmp_path)) == 0
    assert metrics_in(tmp_path) == {"mean": {}, "classes": {}} and (tmp_path / "report.html").exists()


def test_predict_replaces_its_own_pictures_and_no_others(published_run, gears, tmp_path, capsys):
    cli = command_runner(RECIPES["published_run"].main, capsys)
    command = "predict", "--model", published_run / "model", "--out"
    assert cli(*command, tmp_path / "out", gears / "test") == (0, [])
    assert cli(*command, tmp_path / "out", gears / "train/good/0.png") == (0, [])
    assert [path.name for path in (tmp_path / "out/overlays").glob("*.jpg")] == ["1-0.jpg"]
    assert "among the inputs" in cli(*command, tmp_path / "out", tmp_path / "out/overlays")[1][0]
    mine = save(tmp_path / "mine/masks/1-a.png")
    assert (
        "did not write" in cli(*command, tmp_path / "mine", mine.parents[2] / "gear/test")[1][0]
        and mine.exists()
    )
    assert cli(*command, tmp_path / "mine", "--no-overlay", gears / "train/good/0.png") == (0, [])


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_mistake_in_predict_loses_nothing(published_run, parts_folder, tmp_path, capsys):
    cli, image = command_runner(RECIPES["published_run"].main, capsys), parts_folder / "gear/train/good/0.png"
    command = "predict", "--model", published_run / "model", "--out", tmp_path
    assert cli(*command, image) == (0, [])
    before = files_of(tmp_path)
    assert cli(*command, tmp_path / "typo")[0] == 1 and files_of(tmp_path) == before
    mask = save(tmp_path / "masks/1-0.png", np.pad(np.full((9, 9), 255, np.uint8), (0, 247)))
    drawn = mask.read_bytes()
    assert cli(*command, "--ignore-mask", mask, image) == (0, [])
    assert [row["mask"] for row in rows_in(tmp_path)] == ["masks/1-0-2.png"]
    assert cli(*command, "--no-overlay", image) == (0, [])
    assert files_of(tmp_path / "masks") | files_of(tmp_path / "overlays") == {mask: drawn}


@pytest.mark.parametrize("recorded", [True, False])
def test_results_never_replace_those_of_training(published_run, gears, tmp_path, capsys, recorded):
    cli = command_runner(RECIPES["published_run"].main, capsys)
    skipped = shutil.ignore_patterns("checkpoints", "model", *[] if recorded else [".*"])
    run = shutil.copytree(published_run, tmp_path / "run", ignore=skipped)
    before, options = files_of(run), ("--model", published_run / "model", "--out", run)
    assert "results of training" in cli("evaluate", *options, "--data", gears)[1][0]
    assert cli("predict", *options, gears / "train/good/0.png") == (0, [])
    assert before.items() <= files_of(run).items() and (run / "report-predict.html").exists()
