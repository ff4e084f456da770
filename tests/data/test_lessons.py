"""The folders and the annotation files that `teach` reads."""

import json

import numpy as np
import pytest

from anomaly_jax.data.lessons import read_lesson
from anomaly_jax.errors import UserError
from tests.support import save, stone

BOX = np.pad(np.ones((21, 31), bool), ((10, 97), (20, 77)))
CORNERS = [[20, 10], [50, 10], [50, 30], [20, 30]]


@pytest.fixture
def lesson(tmp_path):
    for number, name in enumerate(["good/a.png", "crack/a.png", "crack/b.png", "dent, é/c.png"]):
        save(tmp_path / name, stone(number))
    return tmp_path


def marked(folder):
    defects = read_lesson(folder).test
    return {x.image.relative_to(folder).as_posix(): x.read_mask() for x in defects if x.masks}


def labelme(kind, points, path="a.png"):
    shapes = [{"label": "any", "shape_type": kind, "points": points}]
    return {"shapes": shapes, "imagePath": path, "imageWidth": 128, "imageHeight": 128, "imageData": None}


def coco(name, **annotation):
    images = [{"id": 7, "file_name": name, "width": 128, "height": 128}]
    return {"images": images, "annotations": [{"image_id": 7, "bbox": [20, 10, 30, 20], **annotation}]}


def test_each_folder_is_a_type(lesson):
    save(lesson / "bad/burr/d.png", stone(9))
    found = read_lesson(lesson)
    assert sorted(x.defect_type for x in found.test) == ["burr", "crack", "crack", "dent, é"]
    assert len(found.train) == 1 and not found.named


@pytest.mark.parametrize("name", ["crack/a_mask.png", "masks/crack/a.png", "ground_truth/crack/a_mask.png"])
def test_mask_images(lesson, name):
    save(lesson / name, BOX * np.uint8(255))
    np.testing.assert_equal(marked(lesson), {"crack/a.png": BOX})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("crack/a.json", labelme("polygon", CORNERS)),
        ("crack/a.json", labelme("rectangle", [[50, 30], [20, 10]], "an old name.png")),
        ("labels/1.json", labelme("rectangle", CORNERS, "..\\crack\\a.png")),
        ("all.json", coco("crack/a.png")),
        ("all.json", coco("C:\\photos\\crack\\a.png", segmentation=[np.ravel(CORNERS).tolist()], bbox=[])),
        ("crack/_annotations.coco.json", coco("a.png", segmentation={"counts": "x", "size": [128, 128]})),
    ],
)
def test_polygons_and_boxes(lesson, name, content, encoding):
    (lesson / name).parent.mkdir(exist_ok=True)
    (lesson / name).write_text(json.dumps(content), encoding)
    np.testing.assert_equal(marked(lesson), {"crack/a.png": BOX})


@pytest.mark.parametrize("kind", ["circle", "line", "point"])
def test_other_shapes_cover_their_first_point(lesson, kind):
    (lesson / "crack/a.json").write_text(json.dumps(labelme(kind, [[20, 90], [26, 90]])))
    mask = marked(lesson)["crack/a.png"]
    assert mask[90, 20] and mask.sum() < 150


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("crack/a.json", '{"shapes": [', "a.json: cannot be read"),
        ("crack/a.json", '{"shapes": []}', "'imagePath' is missing"),
        ("crack/a.json", json.dumps(labelme("polygon", [[900, 900], [950, 900], [900, 950]])), "outside"),
        ("crack/a.json", json.dumps(labelme("polygon", [[np.nan, 9], *CORNERS])), "not a finite number"),
        ("all.json", json.dumps(coco("a.png")), "'a.png' may be"),
        ("good/a.json", json.dumps(labelme("polygon", CORNERS)), "among the good images"),
    ],
)
def test_a_bad_annotation_is_named(lesson, name, text, message):
    (lesson / name).write_text(text)
    with pytest.raises(UserError, match=message):
        read_lesson(lesson)


def test_an_annotation_without_its_image_is_named(lesson, caplog):
    (lesson / "all.json").write_text(json.dumps(coco("typo.png")))
    assert not marked(lesson) and "typo.png" in caplog.text


@pytest.mark.parametrize("inner", ["", "gear"])
def test_the_folder_may_be_named_like_defects(tmp_path, inner):
    for number, name in enumerate(["good", "crack"]):
        save(tmp_path / "rejects" / inner / name / "a.png", stone(number))
    found = read_lesson(tmp_path / "rejects")
    assert len(found.train) == 1 and [x.defect_type for x in found.test] == ["crack"]


def test_a_lesson_needs_both_kinds_of_image(lesson):
    with pytest.raises(UserError, match="has no folder good/"):
        read_lesson(lesson / "crack")
    with pytest.raises(UserError, match="found no defects"):
        read_lesson({"good": [stone(0)]})
