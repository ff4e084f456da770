"""Runs the notebooks' cells at a small size."""

import importlib.metadata
import json
import subprocess
from unittest import mock

import matplotlib.pyplot as plt
import pytest

from tests.support import PIXELS, ROOT, SMALL_DEFAULT, SMALL_PUBLISHED, python

NOTEBOOKS = sorted(ROOT.glob("colabs/*.ipynb"))


def cells(path):
    """The tags and the code of each."""
    found = json.loads(path.read_text(encoding="utf-8"))["cells"]
    return [(x["metadata"].get("tags", []), "".join(x["source"])) for x in found if x["cell_type"] == "code"]


def installing(path, source):
    [code] = [code for tags, code in cells(path) if "install" in tags]
    return code.replace('SOURCE = ""', f"SOURCE = {source!r}")


@pytest.fixture
def execute(tmp_path, monkeypatch):
    """Returns the notebook's variables."""
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    monkeypatch.setattr(plt, "show", lambda: plt.gcf().canvas.draw())

    def run(name, **parameters):
        variables = {"__name__": "__main__"}
        for tags, code in cells(ROOT / f"colabs/{name}.ipynb"):
            if "install" not in tags:
                exec(compile(code, name, "exec"), variables)
            if "parameters" in tags:
                assert parameters.keys() <= variables.keys()
                variables |= parameters
        return variables

    yield run
    plt.close("all")


@pytest.mark.slow
def test_inspecting_your_images(execute, tmp_path):
    verdicts = execute("inspect_your_images", DRAWN=12, CHANGES=SMALL_DEFAULT)["verdicts"]
    assert [p.anomalous for p in verdicts[3:]] == [True] * 3 and (tmp_path / "model.zip").exists()


@pytest.mark.slow
def test_reproducing_rd_cfa(execute, parts_folder, tmp_path):
    small = SMALL_PUBLISHED | {"features.main.backbone": "resnet18"}
    execute("rdcfa_on_mvtec", DATA=str(parts_folder), CHANGES=small)
    assert "RD-CFA: plate" in (tmp_path / "runs/experiments/rdcfa_classes.md").read_text()
    assert len(list(tmp_path.glob("runs/experiments/runs/*"))) == 1


@pytest.mark.slow
def test_cman(execute):
    found = execute(
        "cman_images_and_video", IMAGE_CHANGES=PIXELS, VIDEO_CHANGES={"view.size": 111, "samples": 8000}
    )
    assert 45 <= max(found["events"], key=lambda event: event.score).peak < 80


@pytest.mark.slow
def test_the_losses_and_layers(execute):
    found = execute("losses_and_layers", STEPS=300)
    surprise = found["surprise"](found["density"], found["grid"])
    assert (
        surprise[48, 48] > surprise[48, 81] + 2 and (found["classes"][:, 0] == found["labels"]).mean() > 0.9
    )


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
@pytest.mark.parametrize(
    ("source", "wanted"),
    [("git+file:///a.git", "rdcfa-jax[video] @ git+file:///a.git"), ("a.whl", "a.whl[video]")],
)
def test_the_first_cell_installs_and_pins_jax(path, source, wanted):
    with mock.patch.object(subprocess, "run") as run:
        exec(installing(path, source), {})
    assert {wanted, f"jax=={importlib.metadata.version('jax')}"} <= set(run.call_args.args[0])


@pytest.mark.slow
def test_installing_a_wheel_leaves_colabs_jax_in_place(tmp_path):
    python("-m", "build", "--wheel", "--outdir", tmp_path)
    python("-m", "venv", tmp_path / "venv")
    inside = tmp_path / "venv/bin/python"
    subprocess.run([inside, "-m", "pip", "install", "--quiet", "jax==0.7.2"], check=True)
    code = installing(NOTEBOOKS[0], str(next(tmp_path.glob("*.whl"))))
    code += "\nimport jax, cman_jax.api; assert jax.__version__ == '0.7.2'"
    assert subprocess.run([inside, "-c", code], cwd=tmp_path).returncode == 0
