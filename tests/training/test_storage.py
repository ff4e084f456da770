import errno
import json
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from anomaly_jax.data.feature_store import FeatureStore
from anomaly_jax.errors import UserError
from anomaly_jax.models import saved_model
from anomaly_jax.training.workdir import claim


def write(folder, value, **options):
    saved_model.write(folder, {"method": "m", "run": "r"}, {"a": {"b": np.full((2, 3), value).T}}, **options)


def value_in(folder):
    return saved_model.read(folder, "m")[1]["a"]["b"][0, 0]


def test_another_model_is_replaced_only_when_asked(tmp_path):
    write(tmp_path, 1)
    write(tmp_path, 1)
    with pytest.raises(UserError, match="another model"):
        write(tmp_path, 2)
    assert value_in(tmp_path) == 1
    write(tmp_path, 2, overwrite=True)
    assert value_in(tmp_path) == 2 and len(list(tmp_path.glob("*.safetensors"))) == 1


@pytest.mark.parametrize("writes_that_fit", [0, 1])
def test_a_full_disk_leaves_the_old_model_whole(tmp_path, monkeypatch, writes_that_fit):
    write(tmp_path, 1)
    room = iter(range(writes_that_fit))

    def fsync(_):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        write(tmp_path, 2, overwrite=True)
    assert value_in(tmp_path) == 1


@pytest.mark.parametrize("pattern", ["model.json", "*.safetensors"])
@pytest.mark.parametrize(
    "damage", [lambda x: x[:-9], lambda x: x.replace(b'"r"', b'"s"')[:-1] + b" ", lambda x: b"[]"]
)
def test_damage_is_named(tmp_path, pattern, damage):
    write(tmp_path, 1)
    [path] = tmp_path.glob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UserError, match=f"{path.name}: damaged"):
        value_in(tmp_path)


def test_a_manifest_survives_windows_line_ends(tmp_path):
    write(tmp_path, 1)
    path = tmp_path / "model.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert value_in(tmp_path) == 1


def test_a_newer_format_is_named(tmp_path):
    (tmp_path / "model.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UserError, match="newer format 99"):
        value_in(tmp_path)


def test_feature_store_returns_its_records_and_leaves_no_file(tmp_path):
    with FeatureStore(3, tmp_path) as store:
        for i in range(3):
            store.append([np.full((2, 2), i), np.arange(3) + i])
        grids, vectors = store.read([2, 0])
        assert grids[:, 0, 0].tolist() == [2, 0] and vectors.tolist() == [[2, 3, 4], [0, 1, 2]]
        assert not list(tmp_path.iterdir())


def test_feature_store_refuses_to_fill_the_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**9))
    with FeatureStore(10**6, tmp_path) as store, pytest.raises(UserError, match=r"need 2\.0 GB"):
        store.append([np.zeros(1000, np.float16)])


def enter(*args):
    with claim(*args) as finished:
        return finished


def test_a_workdir_serves_one_run_at_a_time(tmp_path):
    with claim(tmp_path, "r", False), pytest.raises(UserError, match="another run is using"):
        enter(tmp_path, "r", False)


def test_another_runs_checkpoint_is_never_reused(tmp_path):
    enter(tmp_path, "r", False)
    (tmp_path / "checkpoints/1").mkdir(parents=True)
    with pytest.raises(UserError, match="checkpoint from another config or other data"):
        enter(tmp_path, "s", False)
    enter(tmp_path, "s", True)
    assert not (tmp_path / "checkpoints/1").exists()


def test_an_overwrite_keeps_the_old_model_until_it_ends_and_resumes(tmp_path):
    write(tmp_path / "model", 1)
    assert enter(tmp_path, "r", False)
    with pytest.raises(UserError, match="model from another"):
        enter(tmp_path, "s", False)
    assert not enter(tmp_path, "s", True) and not enter(tmp_path, "s", False)
    assert value_in(tmp_path / "model") == 1


def test_foreign_checkpoints_are_never_deleted(tmp_path):
    (tmp_path / "checkpoints/mine").mkdir(parents=True)
    with pytest.raises(UserError, match="not written by a run"):
        enter(tmp_path, "r", True)
    assert (tmp_path / "checkpoints/mine").exists()


@pytest.mark.parametrize("folder", [".", "examples/abc"])
def test_what_a_killed_run_had_half_written_is_deleted(tmp_path, folder):
    (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    for name in (f".{'0' * 32}.partial", "mine.partial"):
        (tmp_path / folder / name).touch()
    with claim(tmp_path, "a", overwrite=False):
        assert [path.name for path in tmp_path.rglob("*.partial")] == ["mine.partial"]
