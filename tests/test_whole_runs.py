"""Commands run as a user runs them, in processes of their own."""

import random
import subprocess
import sys
import time

import pytest

from tests.support import ROOT, SMALL_DEFAULT, SMALL_PUBLISHED, flags, metrics_in, python, street, write_video


def finish_after_kills(command, workdir, steps):
    """Kills a command just after each of these files appears, and then lets it finish."""
    moments = random.Random(0)
    for step in steps:
        with subprocess.Popen([sys.executable, *command], cwd=ROOT) as process:
            while process.poll() is None and not any(workdir.glob(step)):
                time.sleep(0.002)
            time.sleep(moments.uniform(0, 0.03))
            process.kill()
    python(*command)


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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "changes", "reference"),
    [("demo", SMALL_PUBLISHED, "published_run"), ("inspection", SMALL_DEFAULT, "default_run")],
)
def test_a_killed_run_ends_at_the_same_model(request, parts_folder, tmp_path, config, changes, reference):
    expected = request.getfixturevalue(reference) / "model/model.json"
    command = ["-m", "rdcfa_jax.main", "--config", config, "--data", parts_folder, "--workdir", tmp_path]
    steps = "run.json", "checkpoints/1*", "checkpoints/2*", "model/.lock"
    finish_after_kills([*command, *flags(changes)], tmp_path, steps)
    assert (tmp_path / "model/model.json").read_text() == expected.read_text()


@pytest.mark.slow
def test_a_killed_run_on_video_ends_at_the_same_model(tmp_path):
    video = write_video(tmp_path / "street.mkv", street(0, 200))
    changes = flags({"view.size": 111, "samples": 4000, "checkpoint_seconds": 0})
    command = ["-m", "cman_jax.main", "--data", video, *changes, "--workdir"]
    python(*command, tmp_path / "whole")
    steps = "checkpoints/2*", "checkpoints/6*", "model/.lock"
    finish_after_kills([*command, tmp_path / "killed"], tmp_path / "killed", steps)
    whole, killed = ((tmp_path / run / "model/model.json").read_text() for run in ("whole", "killed"))
    assert killed == whole
