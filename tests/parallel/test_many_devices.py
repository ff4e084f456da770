"""Several devices, and two hosts on loopback, against one of each."""

import os
import socket
import subprocess
import sys
import time

import pytest

from tests.support import RECIPES, ROOT, metrics_in, python, rows_in, scores

# Each host prints the files that it opens, on lines that no progress bar shares.
SPY = """
import runpy, sys

def note(event, args):
    if event == "open" and str(args[0]).endswith(".png"):
        sys.stderr.write(f"\\n{args[0]}\\n")

sys.addaudithook(note)
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


def start_hosts(recipe, arguments, logs):
    with socket.create_server(("127.0.0.1", 0)) as free:
        hosts = f"--coordinator=127.0.0.1:{free.getsockname()[1]}", "--num-processes=2"
    command = [sys.executable, "-c", SPY, f"{recipe.package}.main", *map(str, arguments), *hosts]
    environment, processes = os.environ | {"JAX_PLATFORMS": "cpu"}, []
    for index in range(2):
        with (logs / f"{index}.log").open("w") as log:
            options = {"cwd": ROOT, "env": environment, "stdout": log, "stderr": log}
            processes.append(subprocess.Popen([*command, f"--process-id={index}"], **options))
    return processes


def on_two_hosts(recipe, arguments, logs):
    """Their exit statuses and their logs."""
    processes = start_hosts(recipe, arguments, logs)
    try:
        statuses = [process.wait(300) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return statuses, [(logs / f"{index}.log").read_text() for index in range(2)]


def alike(recipe, folder, expected, images):
    model = recipe.load(folder)
    assert scores(model, images) == pytest.approx(scores(expected, images), rel=0.01)
    thresholds = [[c.threshold for c in x.calibrations.values()] for x in (model, expected)]
    assert thresholds[0] == pytest.approx(thresholds[1], rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["published_run", "default_run"])
def test_two_hosts_each_read_their_share_and_resume_to_the_result_of_one(
    request, name, parts_folder, tmp_path
):
    recipe, single = RECIPES[name], request.getfixturevalue(name)
    arguments = recipe.training(parts_folder, tmp_path / "run")
    processes = start_hosts(recipe, arguments, tmp_path)
    while processes[0].poll() is None and not (tmp_path / "run/checkpoints/1").exists():
        time.sleep(0.005)
    for process in processes:
        process.kill()
        process.wait()
    if name == "published_run":
        assert (
            len({line for line in (tmp_path / "1.log").read_text().splitlines() if "/train/" in line}) == 24
        )
    statuses, logs = on_two_hosts(recipe, arguments, tmp_path)
    assert statuses == [0, 0] and "esuming" in logs[0], logs
    assert len({line for line in logs[1].splitlines() if "/test/" in line}) == 12
    alike(recipe, tmp_path / "run/model", recipe.load(single / "model"), parts_folder / "gear/test")
    assert metrics_in(tmp_path / "run")["mean"] == pytest.approx(metrics_in(single)["mean"], abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pixel_run", "feature_run"])
def test_two_hosts_train_cman_as_one_does(name, parts_folder, tmp_path):
    recipe = RECIPES[name]._replace(changes=RECIPES[name].changes | {"num_epochs": 4, "precision": "float32"})
    statuses, logs = on_two_hosts(recipe, recipe.training(parts_folder, tmp_path / "run"), tmp_path)
    assert statuses == [0, 0], logs
    alike(recipe, tmp_path / "run/model", recipe.fit(parts_folder), parts_folder / "gear/test")


@pytest.mark.slow
def test_two_hosts_predict_in_order_and_name_a_bad_file(pixel_run, parts_folder, tmp_path):
    recipe, files = RECIPES["pixel_run"], sorted(parts_folder.glob("gear/train/good/*"))
    (tmp_path / "empty.png").touch()
    command = (
        "predict",
        "--model",
        pixel_run / "model",
        *files[:3],
        tmp_path / "empty.png",
        *files[3:],
        "--out",
    )
    statuses, logs = on_two_hosts(recipe, [*command, tmp_path / "two"], tmp_path)
    assert statuses == [1, 1] and "empty.png: cannot be read" in logs[0], logs
    assert recipe.main([*command, tmp_path / "one"]) == 1 and rows_in(tmp_path / "two") == rows_in(
        tmp_path / "one"
    )
    assert len(list(tmp_path.glob("two/overlays/*.jpg"))) == len(files)


@pytest.mark.slow
def test_a_host_that_fails_stops_the_other(parts_folder, published_run, tmp_path):
    recipe = RECIPES["published_run"]
    statuses, logs = on_two_hosts(
        recipe, [*recipe.training(parts_folder, published_run), "--config.seed=1"], tmp_path
    )
    assert all(statuses) and "another config" in logs[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["default_run", "published_run"])
def test_fitting_and_prediction_use_every_local_device(request, name, parts_folder, tmp_path):
    recipe, single = RECIPES[name], request.getfixturevalue(name)
    code = """
import sys, jax, rdcfa_jax.main
from anomaly_jax.ops import coreset
from rdcfa_jax import features

def noting(module, name, function):
    def call(*args):
        result = function(*args)
        if not isinstance(first := jax.tree.leaves(result)[0], jax.core.Tracer):
            sys.stdout.write(f"{name} {first.device.id}\\n")
        return result
    setattr(module, name, call)

noting(features, "_extract", features._extract)
noting(coreset, "_shorten", coreset._shorten)
sys.exit(rdcfa_jax.main.main(sys.argv[1:]))
"""
    output = python(
        "-c", code, *recipe.training(parts_folder, tmp_path), JAX_NUM_CPU_DEVICES="2", JAX_PLATFORMS="cpu"
    )
    training, testing = output.split("calibration images")[0], output.split("calibration images")[-1]
    assert {"_extract 0", "_extract 1", "_shorten 0", "_shorten 1"} <= set(training.splitlines())
    assert {"_extract 0", "_extract 1"} <= set(testing.splitlines())
    alike(recipe, tmp_path / "model", recipe.load(single / "model"), parts_folder / "gear/test")
