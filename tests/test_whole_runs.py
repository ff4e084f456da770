"""Commands run as a user runs them, in processes of their own."""

import subprocess
import sys

from tests.support import metrics_in, python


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
