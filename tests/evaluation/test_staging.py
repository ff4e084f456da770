"""New results replace only the earlier ones, and only once they are whole."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from anomaly_jax.data.layout.listing import images_under
from anomaly_jax.errors import UserError
from anomaly_jax.evaluation import staging as module
from anomaly_jax.evaluation.staging import staged
from anomaly_jax.system.ownership import RECORDS
from anomaly_jax.training.workdir import claim

HEADER = "path,class,score,threshold,anomalous,regions,nearest_normal,overlay,mask\n"


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def results(text, picture="masks/1-a.png"):
    return {"predictions.csv": f"{HEADER}{text},,,,,,,,{picture}\n", "report.html": text, picture: text}


def write(out, files, command="predict", **options):
    with staged(out, command, tables=module.TABLES[command][:1], **options) as staging:
        put(staging.folder, files)
    return staging.errors


def content(out):
    files = (path.relative_to(out) for path in out.rglob("*") if path.is_file())
    return {x.as_posix(): (out / x).read_text() for x in files if not any(y[0] == "." for y in x.parts)}


def test_only_our_unchanged_files_are_deleted(tmp_path):
    write(tmp_path, results("old") | {"masks/2-edited.png": "old", "masks/3-used.png": "old"})
    mine = {"masks/2024-05-01_part7.png": "mine", "masks/2-edited.png": "mine", "masks/3-used.png": "old"}
    put(tmp_path, mine)
    write(tmp_path, results("new", "masks/1-b.png"), inputs=[tmp_path / "masks/../masks/3-used.png"])
    write(tmp_path, results("newer", "masks/1-c.png"))
    assert content(tmp_path) == results("newer", "masks/1-c.png") | mine


def test_an_edited_table_is_set_aside(tmp_path):
    write(tmp_path, results("old"))
    put(tmp_path, {"predictions.csv": "my notes"})
    write(tmp_path, results("new"))
    assert content(tmp_path) == results("new") | {"earlier-results-1/predictions.csv": "my notes"}


def test_results_without_a_record_are_set_aside_once_and_are_not_data(tmp_path):
    old = results("old")
    put(tmp_path, old | {"masks/.results": "", "masks/2024-05-01_part7.png": "mine"})
    assert images_under(tmp_path) == []
    write(tmp_path, new := {"predictions.csv": HEADER, "masks/1-a.png": "new"})
    write(tmp_path, new)
    aside = {f"earlier-results-1/{name}": old[name] for name in new}
    assert content(tmp_path) == new | aside | {"report.html": "old", "masks/2024-05-01_part7.png": "mine"}
    assert images_under(tmp_path) == []


def test_an_interrupted_command_changes_nothing(tmp_path):
    write(tmp_path, results("old"))
    with pytest.raises(KeyboardInterrupt), staged(tmp_path, "predict", tables=[]) as staging:
        put(staging.folder, results("new"))
        raise KeyboardInterrupt
    assert content(tmp_path) == results("old") and not staging.folder.exists()


def test_ctrl_c_waits_until_all_the_files_are_moved(tmp_path, monkeypatch, request):
    # A shell starts its background jobs with Ctrl-C ignored.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    write(tmp_path, results("old"))
    move = module._move
    monkeypatch.setattr(module, "_move", lambda *paths: (move(*paths), signal.raise_signal(signal.SIGINT)))
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path, results("new"))
    assert content(tmp_path) == results("new")


@pytest.mark.parametrize("moves", range(3))
def test_the_next_command_clears_up_after_a_kill(tmp_path, monkeypatch, moves):
    write(tmp_path, results("old"))
    move, allowed = module._move, iter(range(moves))
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(shutil, "rmtree", lambda path, **_: None)
        patch.setattr(module, "_move", lambda *x: sys.exit() if next(allowed, None) is None else move(*x))
        write(tmp_path, results("killed"))
    assert "masks/1-a.png" not in content(tmp_path)
    write(tmp_path, results("new", "masks/1-b.png"))
    assert content(tmp_path) == results("new", "masks/1-b.png")
    assert not (tmp_path / RECORDS / "predict").exists()


def test_a_table_that_is_open_elsewhere_gets_the_new_one_beside_it(tmp_path, monkeypatch):
    write(tmp_path, old := results("old"))
    replace = Path.replace

    def held_open(source, target):
        if target == tmp_path / "predictions.csv":
            raise PermissionError(13, os.strerror(13))
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", held_open)
        [error] = write(tmp_path, new := results("new"))
    assert "predictions-new.csv" in error
    tables = {"predictions.csv": old["predictions.csv"], "predictions-new.csv": new["predictions.csv"]}
    assert content(tmp_path) == new | tables
    assert write(tmp_path, results("newer")) == [] and content(tmp_path) == results("newer")


def test_commands_share_a_folder_with_each_other_and_with_the_user(tmp_path):
    measured = {"metrics.json": "measured", "report.html": "measured"}
    for _ in range(2):
        write(tmp_path / "a", results("new"))
        write(tmp_path / "a", measured, "evaluate")
    assert content(tmp_path / "a") == results("new") | {
        "metrics.json": "measured",
        "report-evaluate.html": "measured",
    }
    put(tmp_path / "b", {"report.html": "mine"})
    write(tmp_path / "b", results("new"))
    assert content(tmp_path / "b") == results("new") | {"report.html": "mine", "report-predict.html": "new"}


@pytest.mark.parametrize(("command", "name"), [("predict", "predictions.csv"), ("evaluate", "metrics.json")])
def test_a_users_table_stops_the_command_at_once(tmp_path, command, name):
    put(tmp_path, {name: "mine"})
    with pytest.raises(UserError, match=f"{name}: was not written by this program"):
        write(tmp_path, {name: "new"}, command)
    assert content(tmp_path) == {name: "mine"}


@pytest.mark.parametrize("text", ["mine", "[1]", '{"run": 7}'])
@pytest.mark.parametrize(
    "name", ["run.json", "report.html", "metrics.json", "least_normal.json", "model/model.json"]
)
def test_training_replaces_no_file_of_the_users(tmp_path, name, text):
    put(tmp_path, {name: text})
    with pytest.raises(UserError, match=f"{name}: was not written"), claim(tmp_path, "r", True):
        pass
    assert content(tmp_path) == {name: text}


def test_one_command_of_a_kind_writes_to_a_folder_at_a_time(tmp_path):
    with staged(tmp_path, "predict", tables=[]) as staging:
        put(staging.folder, results("first"))
        with pytest.raises(UserError, match="another predict"):
            write(tmp_path, results("second"))
    assert content(tmp_path) == results("first")
