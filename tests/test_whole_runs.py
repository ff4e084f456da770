"""Commands run as a user runs them, in processes of their own."""

import subprocess
import sys

import pytest

from tests.support import Recipe, images_of, metrics_in, python, save


@pytest.mark.slow
def test_the_demos_run_from_a_wheel_outside_the_checkout(tmp_path):
    python("-m", "build", "--wheel", "--outdir", tmp_path)
    [wheel] = tmp_path.glob("*.whl")
    python("-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", wheel)
    # In the working directory, the installed copy comes before the checkout on the path.
    subprocess.run(
        [sys.executable, "-m", "rdcfa_jax.main", "--config", "demo"], cwd=tmp_path / "site", check=True
    )
    run = tmp_path / "site/runs/demo"
    assert metrics_in(run)["mean"]["image_auroc"] > 0.9
    assert "drawn by the program" in (run / "report.html").read_text()
    command = [sys.executable, "-m", "cman_jax.main", "--config", "cman_demo"]
    subprocess.run(command, cwd=tmp_path / "site", check=True)
    assert metrics_in(tmp_path / "site/runs/cman_demo")["mean"]["image_auroc"] > 0.9


@pytest.mark.parametrize(
    ("name", "changes"),
    [("fast", {}), pytest.param("btad", {"view.size": 64, "num_epochs": 1}, marks=pytest.mark.slow)],
)
def test_the_other_shipped_recipes_find_defects(name, changes, parts, tmp_path):
    """The folders are laid out as BTAD's."""
    good, bad = (images_of(parts.test, "gear", anomalous)[:3] for anomalous in (False, True))
    for folder, images in {
        "train/ok": images_of(parts.train, "gear")[:8],
        "test/ok": good,
        "test/ko": bad,
    }.items():
        for number, image in enumerate(images):
            save(tmp_path / f"data/01/{folder}/{number}.bmp", image)
    recipe = Recipe("rdcfa_jax", name, changes)
    assert recipe.main(recipe.training(tmp_path / "data", tmp_path / "run")) == 0
    assert metrics_in(tmp_path / "run")["classes"]["01"]["image_auroc"] > 0.85
