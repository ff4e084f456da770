import json
import shutil

import pytest

import rdcfa_jax
from rdcfa_jax.main import main
from tests.support import SMALL_PUBLISHED, command_runner, flags, images_of, python, rows_in, save, scores


@pytest.fixture
def cli(capsys):
    return command_runner(main, capsys)


def test_predict_keeps_the_order_and_names_what_it_cannot_read(cli, any_run, any_model, parts, tmp_path):
    good = save(tmp_path / "z, é.png", images_of(parts.test)[0])
    bad = save(tmp_path / "folder/a.PNG", images_of(parts.test, anomalous=True)[1])
    (cut := tmp_path / "cut.png").write_bytes(good.read_bytes()[:999])
    status, errors = cli(
        "predict", "--model", any_run / "model", "--out", tmp_path / "out", good, cut, bad.parent
    )
    assert status == 1 and len(errors) == 1 and "cut.png" in errors[0]
    rows = rows_in(tmp_path / "out")
    assert [(r["path"], r["class"], r["anomalous"]) for r in rows] == [
        (str(good), "gear", "false"),
        (str(bad), "gear", "true"),
    ]
    assert [float(row["score"]) for row in rows] == scores(any_model, [good, bad])
    assert json.loads(rows[1]["regions"])[0].keys() == {"box", "area", "score", "defect_type"}
    assert "Nearest good example" in (tmp_path / "out/report.html").read_text()


def test_evaluate_repeats_the_runs_metrics(cli, any_run, parts_folder, tmp_path):
    assert cli("evaluate", "--model", any_run / "model", "--data", parts_folder, "--out", tmp_path) == (0, [])
    assert (tmp_path / "metrics.json").read_text() == (any_run / "metrics.json").read_text()
    page = (any_run / "report.html").read_text()
    assert all(text in page for text in ("Input", "Truth", "Score map", "Outline", "least normal"))


def test_an_unreadable_test_image_shifts_no_label(cli, published_run, parts_folder, tmp_path):
    data, results = shutil.copytree(parts_folder / "gear", tmp_path / "gear"), []
    for empty in (None, "test/good/00.png", "test/flaw/99.png"):
        if empty:
            (data / empty).touch()
        status, errors = cli(
            "evaluate", "--model", published_run / "model", "--data", data, "--out", tmp_path
        )
        assert status == bool(empty) and len(errors) == len(results)
        results.append((tmp_path / "metrics.json").read_text())
    assert len(set(results)) == 1


def test_calibrate_saves_a_new_model(cli, published_run, parts, tmp_path):
    command = "calibrate", "--model", published_run / "model", "--out", tmp_path, "--threshold"
    assert cli(*command, 2.5) == (0, [])
    assert cli(*command, 3)[0] == 1
    assert rdcfa_jax.load(tmp_path).predict([parts.test[0].image])[0].threshold == 2.5


def test_a_finished_run_is_kept(cli, published_run, parts_folder):
    model = published_run / "model/model.json"
    before = model.stat().st_mtime_ns
    command = "--config", "demo", "--data", parts_folder, "--workdir", published_run, *flags(SMALL_PUBLISHED)
    assert cli(*command) == (0, [])
    status, [error] = cli(*command, "--config.seed=1")
    assert status == 1 and "another config or other data" in error
    assert model.stat().st_mtime_ns == before


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "--data"),
        ("--config nothing", "the shipped configs are"),
        ("--config.num_epoch=3", "did you mean num_epochs?"),
        ("--config.num_epochs=many", "takes a value like"),
        ("--config.batch_size=0", "batch_size cannot be 0"),
        ("--config.false_alarm_rate=2", "between 0 and 1"),
        ("--config.features.main.backbone=vgg", "must be one of"),
        ("--config.features.main.layers=(1,2)", "must be groups"),
        ("--config mvtec --config.discriminator.enabled=false", "turn both off"),
        ("predict --model nowhere --out out a.png", "not a saved model"),
        ("predict --model m", "required"),
    ],
)
def test_a_mistake_gets_one_line(cli, command, message):
    status, [error] = cli(*command.split())
    assert status == 1 and message in error


def test_a_mistyped_key_in_a_config_file(cli, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from rdcfa_jax.settings import published\n"
        "def get_config():\n    config = published()\n    config.loss.roh = 5\n    return config\n"
    )
    assert cli("--config", tmp_path / "mine.py") == (1, ["error: config.loss.roh is not a setting"])


def test_help_does_not_load_jax():
    code = "import sys, atexit; atexit.register(lambda: print('jax' in sys.modules))\n"
    output = python("-c", code + "from rdcfa_jax.main import main; main(['--help'])")
    assert "predict" in output and output.endswith("False\n")
