"""The quick tests in other environments. Each takes as long as they do, and needs Python 3.13 on the PATH."""

import os
import shutil
import subprocess

import pytest

from tests.support import ROOT

VERSIONS = {"colab": ["jax==0.7.2", "flax==0.11.2", "orbax-checkpoint==0.12.4"], "newest": []}


@pytest.mark.slow
@pytest.mark.parametrize("name", VERSIONS)
def test_the_quick_tests_pass(name, tmp_path):
    if not (interpreter := shutil.which("python3.13")):
        pytest.skip("needs python3.13")
    subprocess.run([interpreter, "-m", "venv", tmp_path], check=True)
    inside = tmp_path / "bin/python"
    subprocess.run(
        [inside, "-m", "pip", "install", "--quiet", "--editable", f"{ROOT}[dev]", *VERSIONS[name]], check=True
    )
    environment = os.environ | {"XLA_FLAGS": ""}
    assert subprocess.run([inside, "-m", "pytest", "--quiet"], cwd=ROOT, env=environment).returncode == 0
