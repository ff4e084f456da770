"""Commands run as a user runs them, in processes of their own."""

import random
import subprocess
import sys
import time

import pytest

from tests.support import ROOT, SMALL_DEFAULT, SMALL_PUBLISHED, flags, metrics_in, python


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
    moments = random.Random(0)
    for step in ("run.json", "checkpoints/1*", "checkpoints/2*", "model/.lock"):
        with subprocess.Popen([sys.executable, *command, *flags(changes)], cwd=ROOT) as process:
            while process.poll() is None and not any(tmp_path.glob(step)):
                time.sleep(0.002)
            time.sleep(moments.uniform(0, 0.03))
            process.kill()
    python(*command, *flags(changes))
    assert (tmp_path / "model/model.json").read_text() == expected.read_text()
