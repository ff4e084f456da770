"""Folders and masks that say, in other words than ours, which images are good."""

from pathlib import Path

import numpy as np
import pytest

from anomaly_jax.data.layout.folder_names import name_role
from anomaly_jax.data.sources import read_dataset
from anomaly_jax.errors import UserError
from tests.support import images_of, save, stone

EMPTY = np.zeros((128, 128), np.uint8)
MARKED = np.pad(np.full((8, 8), 255, np.uint8), 60)


def stems(samples):
    return [Path(sample.image).stem for sample in samples]


def fill(folder, images):
    for number, image in enumerate(images):
        save(folder / f"{number}.png", image)


@pytest.mark.parametrize(
    ("role", "names"),
    [
        (
            "good",
            "no_anomaly without_defects no_defect_found GoodParts NoDefects defect-free flawless OKParts",
        ),
        ("defect", "BadParts NotOK not_good no-good NGImages defective_left"),
        (None, "good_night_shift no_label ok_front no_defect_night gear"),
    ],
)
def test_the_role_of_a_name(role, names):
    assert {name_role(name) for name in names.split()} == {role}


@pytest.mark.parametrize("name", ["good_night_shift", "no_defect_night", "test/ok (copy)"])
def test_a_name_that_may_mean_good_gets_a_question(tmp_path, name):
    for folder in ("good", name):
        save(tmp_path / folder / "1.png")
    with pytest.raises(UserError, match="cannot tell whether it holds good images or defects"):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    "names", [("IO", "NIO"), ("良品", "不良品"), ("ok_front", "def_front"), ("a/good", "b")]
)
@pytest.mark.parametrize("for_testing", [False, True])
def test_two_folders_of_one_product_get_a_question(parts, tmp_path, names, for_testing):
    fill(tmp_path / names[0], images_of(parts.train, "gear"))
    fill(tmp_path / names[1], images_of(parts.test, "gear", anomalous=True))
    fill(tmp_path / "plate", images_of(parts.train, "plate")[:6])
    with pytest.raises(UserError, match=r"seem to show the same product.*rename them to good and bad"):
        read_dataset(tmp_path, for_testing=for_testing)


@pytest.mark.parametrize(("inner", "second"), [("", "plate"), ("good", "gear")])
def test_two_products_or_two_good_folders_are_two_classes(parts, tmp_path, inner, second):
    fill(tmp_path / "a" / inner, images_of(parts.train, "gear")[:8])
    fill(tmp_path / "b" / inner, images_of(parts.train, second)[8:16])
    assert {sample.class_name for sample in read_dataset(tmp_path).train} == {"a", "b"}


@pytest.mark.parametrize("mask", ["{}_label.bmp", "{}_mask.png", "{}.png", "{}-GT.tif", "../masks/{}.png"])
@pytest.mark.parametrize("folder", ["images", "good", "train"])
def test_an_image_with_a_marked_mask_is_a_defect(tmp_path, mask, folder):
    if "/" in mask and folder != "images":
        mask = "{}_mask_1.png"
    for number in range(4):
        save(tmp_path / folder / f"Part{number}.jpg", stone(number))
        save(tmp_path / folder / mask.format(f"Part{number}"), MARKED if number == 2 else EMPTY)
    data = read_dataset(tmp_path)
    assert (stems(data.train), stems(data.test)) == (["Part0", "Part1", "Part3"], ["Part2"])
    assert data.test[0].anomalous and data.test[0].read_mask().sum() == 64


@pytest.mark.parametrize(
    "folders", [("kos01", "kos02", "kos03"), ("MT_Free/Imgs", "MT_Free/Imgs", "MT_Crack/Imgs")]
)
def test_batches_of_one_product_with_masks_are_one_class(tmp_path, folders):
    for number in range(12):
        path = save(tmp_path / "tiles" / folders[number // 4] / f"{number}.jpg", stone(number))
        save(path.with_suffix(".png"), MARKED if number >= 8 else EMPTY)
    data = read_dataset(tmp_path / "tiles")
    assert (len(data.train), len(data.test)) == (8, 4)
    assert {sample.class_name for sample in data.train + data.test} == {"tiles"}


def test_a_photo_is_no_mask_whatever_its_name(tmp_path):
    for number, name in enumerate(("a.jpg", "a.png", "a_label.png")):
        save(tmp_path / name, stone(number))
    assert len(read_dataset(tmp_path).train) == 3


@pytest.mark.parametrize(
    "names",
    [
        ("7/000.png", "7/001.png"),
        ("7_mask.png", "7_mask_2.png"),
        ("7.png", "7_mask.png"),
        ("7_1.png", "7_2.png"),
    ],
)
def test_every_mask_of_an_image_counts(tmp_path, names):
    for name in ("train/good/1.png", "test/cut/7.png", "test/cut/8.png"):
        save(tmp_path / name, stone(0))
    for name, mask in zip(names, (MARKED, np.roll(MARKED, 20, 0)), strict=True):
        save(tmp_path / "ground_truth/cut" / name, mask)
    marked, unmarked = read_dataset(tmp_path).test
    assert marked.read_mask().sum() == 128 and not unmarked.masks
