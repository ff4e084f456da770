"""Every file that may be an input is listed or named, and none of our own pictures is."""

import logging

import numpy as np
import pytest

from anomaly_jax.data.layout.listing import expand_folders, images_under
from anomaly_jax.data.video.frames import expand_videos
from anomaly_jax.errors import UserError
from anomaly_jax.models.examples import Examples
from anomaly_jax.training.workdir import claim
from tests.support import save

KEY = "0123456789ab"


@pytest.fixture
def warnings(caplog, monkeypatch):
    # The command line, in an earlier test, has sent the log elsewhere.
    monkeypatch.setattr(logging.getLogger("anomaly_jax"), "handlers", [])
    monkeypatch.setattr(logging.getLogger("anomaly_jax"), "propagate", True)
    return lambda: [record.message for record in caplog.records if record.levelname == "WARNING"]


def touch(root, names):
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def within(root, paths):
    return " ".join(path.relative_to(root).as_posix() for path in paths)


def write_examples(workdir):
    examples = Examples(workdir / "examples")
    examples.write(KEY, [save(workdir / "0.png")], np.zeros((1, 2), np.float32), None)
    return examples


def test_a_users_run_json_hides_nothing(tmp_path):
    (touch(tmp_path, "day/1.png day/examples/2.jpg") / "day/run.json").write_text('{"run": "17"}')
    assert within(tmp_path, images_under(tmp_path)) == "day/1.png day/examples/2.jpg"


def test_of_a_workdir_inside_the_data_only_our_outputs_are_skipped(tmp_path, warnings):
    with claim(tmp_path / "gear", "r", False):
        write_examples(tmp_path / "gear")
    touch(tmp_path / "gear", "examples/1.jpg checkpoints/1/d/0af3 model/model.json features.sqlite")
    assert within(tmp_path, expand_folders([tmp_path])) == "gear/0.png gear/examples/1.jpg"
    assert not warnings()


def test_only_our_own_examples_are_deleted(tmp_path):
    examples = write_examples(tmp_path)
    touch(tmp_path / "examples", f"{KEY}/mine.jpg mine/embeddings.json mine/0.jpg")
    examples.keep_only([])
    left = sorted(tmp_path.glob("examples/*/*"))
    assert within(tmp_path / "examples", left) == f"{KEY}/mine.jpg mine/0.jpg mine/embeddings.json"


def test_unsupported_images_are_listed_and_other_files_are_named(tmp_path, warnings):
    touch(tmp_path, "a.jpg a.DNG b.dcm c.exr d.raw e.mp4 sub/f sub/g.xyz Thumbs.db README a.xml a.json a.txt")
    assert within(tmp_path, expand_folders([tmp_path])) == "a.jpg b.dcm c.exr d.raw"
    [line] = warnings()
    assert line.replace(f"{tmp_path}/", "").endswith(": a.DNG, e.mp4, sub/f, sub/g.xyz")


def test_a_folder_of_videos_is_not_for_a_model_of_images(tmp_path):
    with pytest.raises(UserError, match="trained on video"):
        list(expand_folders([touch(tmp_path, "a.mp4")]))


def test_files_beside_videos_are_named_but_for_labels(tmp_path, warnings):
    touch(tmp_path, "a.dav a.jpg a.npy a_gt/1.png b.xyz clip/1.png readme.txt")
    assert within(tmp_path, expand_videos([tmp_path])) == "a.dav clip"
    [line] = warnings()
    assert line.replace(f"{tmp_path}/", "").endswith(": a.jpg, b.xyz")
