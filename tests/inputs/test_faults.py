"""Kills, full disks and rival runs. Each run is a process of its own."""

import os
import random
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest

from anomaly_jax.errors import UserError
from anomaly_jax.training.checkpoints import Checkpoints
from tests.support import RECIPES, ROOT, VIDEO, python, street, write_video

PIXELS = RECIPES["pixel_run"]


def start(recipe, data, workdir, *more, **options):
    every_epoch = ["--config.checkpoint_seconds=0"] * (recipe.package == "cman_jax")
    command = [
        sys.executable,
        "-m",
        f"{recipe.package}.main",
        *recipe.training(data, workdir),
        *every_epoch,
        *more,
    ]
    return subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, **options
    )


def finish(process):
    errors = process.communicate()[1]
    assert "Traceback" not in errors, errors
    return process.returncode, [line for line in errors.splitlines() if line.startswith("error")]


def model_in(workdir):
    """It holds the checksum of the arrays."""
    return (workdir / "model/model.json").read_text()


def whole_run(recipe, data, workdir, *more):
    assert finish(start(recipe, data, workdir, *more)) == (0, [])
    return model_in(workdir)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [*RECIPES.values(), VIDEO], ids=lambda recipe: recipe.config)
def test_a_run_that_is_killed_four_times_ends_at_the_same_model(recipe, parts_folder, tmp_path):
    """It replaces an earlier model, which stays whole meanwhile."""
    data = write_video(tmp_path / "street.mkv", street(0, 200)) if recipe is VIDEO else parts_folder
    recipe = recipe._replace(
        changes=recipe.changes | ({"num_epochs": 8} if recipe.package == "cman_jax" else {})
    )
    expected, workdir = whole_run(recipe, data, tmp_path / "whole"), tmp_path / "killed"
    recipe.load(tmp_path / "whole/model").calibrate(threshold=9).save(workdir / "model")
    earlier, moments = model_in(workdir), random.Random(recipe.config)
    signs = {"run.json": 0.5, "checkpoints/*tmp*": 0.02, "checkpoints/2": 0.05, "model/.*.partial": 0}
    for sign, longest_wait in signs.items():
        with start(recipe, data, workdir, "--overwrite") as process:
            while process.poll() is None and not any(workdir.glob(sign)):
                time.sleep(0.0002)
            time.sleep(moments.uniform(0, longest_wait))
            process.kill()
        assert process.returncode == -9 and recipe.load(workdir / "model")
        assert model_in(workdir) in (earlier, expected)
    assert whole_run(recipe, data, workdir, "--overwrite") == expected
    assert not list(workdir.rglob("*.partial"))


@pytest.fixture
def small_disk(tmp_path):
    """A real file system, whose size can be changed."""
    (disk := tmp_path / "disk").mkdir()

    def resize(kilobytes, *options):
        return subprocess.run(
            ["mount", "-t", "tmpfs", *options, "-o", f"size={kilobytes}k", "tmpfs", disk]
        ).returncode

    if sys.platform != "linux" or resize(10**6):
        pytest.skip("needs the right to mount a tmpfs")
    yield disk, lambda spare: resize(shutil.disk_usage(disk).used // 1024 + spare, "-o", "remount")
    subprocess.run(["umount", disk], check=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kilobytes"), [("pixel_run", (8, 200)), ("published_run", (8, 12_500, 15_500))]
)
def test_a_full_disk_is_named_and_loses_nothing(name, kilobytes, parts_folder, small_disk, tmp_path):
    (disk, leave), recipe = small_disk, RECIPES[name]
    expected = whole_run(recipe, parts_folder, tmp_path / "whole")
    recipe.load(tmp_path / "whole/model").calibrate(threshold=9).save(disk / "model")
    earlier = model_in(disk)
    for spare in kilobytes:
        assert leave(spare) == 0
        status, [error] = finish(start(recipe, parts_folder, disk, "--overwrite"))
        assert status == 1 and str(disk) in error and ("space" in error or "make room" in error)
        assert recipe.load(disk / "model") and model_in(disk) == earlier
    leave(10**6)
    assert whole_run(recipe, parts_folder, disk, "--overwrite") == expected


def test_a_checkpoint_that_does_not_fit_leaves_the_last_one(tmp_path):
    code = """
import resource, sys, pathlib, numpy as np
from anomaly_jax.training.checkpoints import Checkpoints
checkpoints = Checkpoints(pathlib.Path(sys.argv[1]), keep=1)
checkpoints.save(1, {"a": np.arange(3)})
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000,) * 2)
try:
    checkpoints.save(2, {"a": np.random.rand(10**5)})
except ValueError as error:
    print(error)
"""
    assert "make room" in python("-c", code, tmp_path)
    checkpoints = Checkpoints(tmp_path)
    assert checkpoints.latest() == 1 and checkpoints.restore(1)["a"].tolist() == [0, 1, 2]
    for path in (tmp_path / "1").rglob("*"):
        if path.is_file():
            path.write_bytes(path.read_bytes()[:9])
    with pytest.raises(UserError, match="checkpoint 1 is damaged"):
        checkpoints.restore(1)


@pytest.mark.parametrize("lost", ["_CHECKPOINT_METADATA", "default/_METADATA", "default"])
def test_an_old_checkpoint_that_was_half_deleted_does_no_harm(tmp_path, lost):
    for number in (1, 2):
        Checkpoints(tmp_path, keep=2).save(number, {"a": np.array([number])})
    (shutil.rmtree if lost == "default" else os.unlink)(tmp_path / "1" / lost)
    checkpoints = Checkpoints(tmp_path, keep=2)
    assert checkpoints.restore(checkpoints.latest())["a"] == [2]
    checkpoints.save(3, {"a": np.array([3])})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["2", "3"]


@pytest.mark.slow
def test_of_two_runs_in_one_workdir_only_one_goes_on(parts_folder, tmp_path):
    rivals = [
        start(PIXELS, parts_folder, tmp_path, f"--config.seed={seed}", "--config.num_epochs=4")
        for seed in (0, 1)
    ]
    outcomes = [finish(process) for process in rivals]
    (winner, _), (loser, [error]) = sorted(outcomes)
    assert (winner, loser) == (0, 1) and "another" in error
    assert PIXELS.load(tmp_path / "model").config.seed == outcomes.index((0, []))
