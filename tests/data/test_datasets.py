from pathlib import Path

import numpy as np
import pytest

from anomaly_jax.data.dataset_stats import dataset_stats
from anomaly_jax.data.sources import read_dataset
from anomaly_jax.errors import UserError
from tests.support import save


def tree(root, names):
    for name in names.split():
        save(root / name)
    return root


def summary(samples):
    """Each sample as class:stem, then ! if it is defective, then its mask."""
    marks = ["!" * s.anomalous + "+".join(Path(mask).name for mask in s.masks) for s in samples]
    return " ".join(
        f"{s.class_name}:{Path(s.image).stem}{mark}" for s, mark in zip(samples, marks, strict=True)
    )


@pytest.mark.parametrize(
    ("files", "train", "test"),
    [
        ("10.png 2.JPG", "nut:2 nut:10", ""),
        ("a/1.png b/2.png", "a:1 b:2", ""),
        ("good/1.png bad/2.png", "nut:1", "nut:2!"),
        ("OK/1.png NG/2.png scratch/3.png", "nut:1", "nut:2! nut:3!"),
        ("good_parts/1.png Not_OK/2.png", "nut:1", "nut:2!"),
        ("1.png defects/2.png", "nut:1", "nut:2!"),
        ("good/day1/1.png good/rejects/2.png", "nut:1", ""),
        ("a/1.png bad_a/2.png test/3.png", "a:1", ""),
        ("a/good/1.png a/ko/2.png b/3.png", "a:1 b:3", "a:2!"),
        ("train/1.png test/good/2.png test/3.png", "nut:1", "nut:2"),
        ("train/good/1.png train/bad/2.png", "nut:1", "nut:2!"),
        ("scrap_bin/train/good/1.png preview.png", "scrap_bin:1", ""),
        ("a/train/good/1.png a/test/cut/1.png a/ground_truth/cut/1_mask.png", "a:1", "a:1!1_mask.png"),
        (
            "01/train/ok/1.bmp 01/test/ok/2.bmp 01/test/ko/3.bmp 01/ground_truth/ko/3.png",
            "01:1",
            "01:2 01:3!3.png",
        ),
    ],
)
def test_layouts(tmp_path, files, train, test):
    data = read_dataset(tree(tmp_path / "nut", files))
    assert (summary(data.train), summary(data.test)) == (train, test)


@pytest.mark.parametrize(
    ("files", "folder", "test"),
    [
        ("good/1.png bad/2.png", "", "nut:2! nut:1"),
        ("train/good/1.png test/good/2.png", "", "nut:2"),
        ("test/good/1.png test/cut/2.png", "test", "nut:2! nut:1"),
        ("bad/1.png", "bad", "nut:1!"),
        ("a/test/good/1.png b/test/cut/2.png", "", "a:1 b:2!"),
    ],
)
def test_layouts_for_testing(tmp_path, files, folder, test):
    assert summary(read_dataset(tree(tmp_path / "nut", files) / folder, for_testing=True).test) == test


def test_clutter_and_runs_are_ignored(tmp_path):
    save(tmp_path / "é, b.png")
    tree(tmp_path, "runs/x/examples/0123456789ab/0.jpg .cache/1.png")
    for name in (".DS_Store", "._1.png", "Thumbs.db", "readme.txt", "notes.pdf"):
        (tmp_path / name).write_text("x")
    (tmp_path / "runs/x/run.json").write_text('{"run": "r", "overwrite": false}')
    assert [Path(s.image).name for s in read_dataset(tmp_path).train] == ["é, b.png"]


@pytest.mark.parametrize(
    ("files", "folder", "message"),
    [
        ("bad/1.png", "", "no good images"),
        ("bad/1.png", "bad", "its name says"),
        ("1.png scratch/2.png", "", "cannot tell whether 'scratch'"),
        ("1.png", "absent", "no such folder"),
    ],
)
def test_what_cannot_be_trained_on(tmp_path, files, folder, message):
    with pytest.raises(UserError, match=message):
        read_dataset(tree(tmp_path, files) / folder)


VISA = """object,split,label,image,mask
fryum,train,normal,fryum/Normal/0.JPG,
fryum,test,normal,fryum/Normal/1.JPG,
fryum,test,anomaly,fryum/Anomaly/2.JPG,fryum/Masks/2.png
"""


def visa(root, content):
    (root / "split_csv").mkdir()
    (root / "split_csv/1cls.csv").write_bytes(content)
    return read_dataset(root)


@pytest.mark.parametrize(
    "text",
    [
        VISA,
        "\ufeff" + VISA.replace("\n", "\r\n"),
        VISA + ",,,,\n\n",
        VISA.replace(",", ", ").replace("/", "\\"),
    ],
)
def test_visa_as_spreadsheets_save_it(tmp_path, text):
    data = visa(tmp_path, text.encode())
    assert (summary(data.train), summary(data.test)) == ("fryum:0", "fryum:1 fryum:2!2.png")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (VISA.encode("utf-16"), "UTF-8"),
        (VISA.replace(",", ";").encode(), "separated by commas"),
        (VISA.replace("train,normal", "train,anomaly").encode(), "row 2"),
    ],
)
def test_visa_names_the_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        visa(tmp_path, content)


def test_survey_drops_copies_and_notices_a_changed_pixel():
    a, b = np.zeros((4, 6), np.uint16), np.full((4, 6), 900, np.uint16)
    found = dataset_stats(read_dataset([a, b, a.copy()]).train)
    assert (len(found.classes["part"].samples), found.sizes, found.white) == (2, {"part": (4, 6)}, 1023)
    assert found.digest != dataset_stats(read_dataset([a, b + np.eye(4, 6, dtype=np.uint16)]).train).digest


def test_real_mvtec(mvtec):
    data = read_dataset(mvtec / "bottle")
    assert (len(data.train), len(data.test)) == (209, 83)
    assert all(bool(sample.masks) == sample.anomalous for sample in data.test)
