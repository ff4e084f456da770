"""Teaching a model defects that it misses."""

import json
import shutil
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest

import rdcfa_jax
from anomaly_jax.data.dataset import Dataset, Sample
from rdcfa_jax.main import main
from rdcfa_jax.taught import fitting
from rdcfa_jax.taught.head import Examples, GoodPatches
from tests.support import command_runner, images_of, metrics_in, rows_in, save, scores, served, spotted

PLACES = [(70, 90), (170, 150), (90, 170), (160, 75), (60, 140), (180, 110)]


def scratched(image, place, depth=40):
    image, steps = image.copy(), np.arange(-12, 12)
    for width in (0, 1):
        image[place[0] + steps, place[1] + steps + width] -= depth
    return image


def stained(image, place):
    image = image.copy()
    image[np.hypot(*(np.indices(image.shape[:2]) - np.reshape(place, (2, 1, 1)))) < 7] += 40
    return image


@pytest.fixture(scope="module")
def gears(parts):
    """Good gears that the model has not seen."""
    return images_of(parts.test, "gear")


@pytest.fixture(scope="module")
def good(parts):
    return images_of(parts.train, "gear")


@pytest.fixture(scope="module")
def examples(gears):
    return {
        name: [draw(*pair) for pair in zip(gears, PLACES, strict=True)]
        for name, draw in (("=scratch", scratched), ("<b>stain", stained))
    }


@pytest.fixture(scope="module")
def lesson(good, examples, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lesson")
    for name, images in {"good": good, **{name: some[:3] for name, some in examples.items()}}.items():
        for number, image in enumerate(images):
            save(folder / name / f"{number}.png", image)
    return folder


@pytest.fixture(scope="module")
def taught_folder(default_run, lesson, tmp_path_factory):
    out = tmp_path_factory.mktemp("taught") / "model"
    assert main(["teach", f"--model={default_run}/model", f"--data={lesson}", f"--out={out}"]) == 0
    return out


@pytest.fixture(scope="module")
def taught(taught_folder):
    return rdcfa_jax.load(taught_folder)


def test_the_regression_is_kernel_ridge_regression():
    """With orthogonal patches, each weight is its target divided by 1 plus its ridge."""
    patches = np.eye(5, dtype=np.float32)
    examples = Examples(
        patches[:4], np.array([0, 0, 0, 1]), np.zeros(4, bool), np.array([0, 1]), np.ones(2), np.arange(2)
    )
    regression = fitting.Regression.solve(examples, GoodPatches(patches[4:], np.ones(1)))
    ridge = fitting.RIDGE
    expected = [*[[1 / (1 + ridge), 0]] * 3, [0, 1 / (1 + ridge / 3)], [0, 0]]
    np.testing.assert_allclose(regression.weights, expected, atol=1e-6)
    without = fitting.Regression.solve(examples, regression.good, without=1)
    np.testing.assert_allclose(
        without.evidence(patches).sum(axis=1), [*[1 / (1 + ridge)] * 3, 0, 0], atol=1e-6
    )


def test_it_finds_and_names_other_defects_of_the_taught_types(taught, default_model, examples, gears):
    for name, images in examples.items():
        for before, after, (y, x) in zip(
            default_model.predict(images[3:]), taught.predict(images[3:]), PLACES[3:], strict=True
        ):
            left, top, right, bottom = after.regions[0].box
            assert after.terms["taught"] > after.threshold and after.score >= before.score
            assert after.defect_type == after.regions[0].defect_type == name
            assert top <= y < bottom and left <= x < right
    before, after = ([v.defect_type for v in model.predict(gears)] for model in (default_model, taught))
    assert after.count("") >= before.count("") - 1 > 2


def test_it_keeps_finding_what_it_was_never_shown(taught, default_model, parts):
    defects = images_of(parts.test, "gear", anomalous=True)
    before, after = (sum(v.anomalous for v in model.predict(defects)) for model in (default_model, taught))
    assert after >= before
    [verdict] = taught.predict(np.zeros((256, 256, 3), np.uint8))
    assert verdict.anomalous and verdict.defect_type == "unknown"


def test_other_classes_stay_as_they_were(taught, default_model, parts):
    plates = images_of(parts.test, "plate") + images_of(parts.test, "plate", anomalous=True)
    assert scores(taught, plates) == scores(default_model, plates)
    assert taught.calibrations["plate"].threshold == default_model.calibrations["plate"].threshold
    assert taught.predict(plates[-1])[0].defect_type == "unknown"


def test_one_marked_example_makes_a_missed_defect_alarm(default_model, good, gears):
    def faint(index):
        return scratched(gears[index], PLACES[index], depth=4)

    mask = (faint(0) != gears[0]).any(axis=-1)
    example = Sample(faint(0), "gear", True, (mask,), "faint")
    model = default_model.teach(Dataset([Sample(x, "gear") for x in good], [example]))
    others = [faint(index) for index in range(1, 6)]
    before, after = (sum(v.anomalous for v in m.predict(others)) for m in (default_model, model))
    assert after > before and model.predict(faint(0))[0].defect_type == "faint"


def test_the_page_shows_what_was_taken_for_each_defect(taught_folder):
    page = taught_folder.with_name("model-taught.html").read_text()
    assert page.count("<figcaption>Taken for the defect") == 6 and "&lt;b&gt;stain" in page
    assert "<b>stain" not in page


def test_teaching_again_adds_to_it_without_the_old_photos(default_model, good, examples):
    good = good[:10]
    first = default_model.teach({"scratch": examples["=scratch"][:2], "good": good})
    second = first.teach({"stain": examples["<b>stain"][:2], "good": good})
    new = [images[4] for images in examples.values()]
    assert [verdict.defect_type for verdict in second.predict(new)] == ["scratch", "stain"]
    corrected = second.teach({"crack": examples["=scratch"][:2], "good": good})
    assert corrected.defect_types == ["crack", "stain"]
    assert len(corrected.calibrations["gear"].example_scores) == 4


def test_a_good_image_among_the_defects_is_named_and_left_out(default_model, good, gears, examples, caplog):
    plain = gears[3 + np.argmin(scores(default_model, gears[3:]))]
    model = default_model.teach({"scratch": [*examples["=scratch"][:3], plain, good[0]], "good": good[:12]})
    assert "index 3: it looks like a good image" in caplog.text and "index 4: the same image" in caplog.text
    assert len(model.taught_on) == 3 and not model.predict(plain)[0].anomalous


def test_the_history_names_each_change(taught, default_model, gears, tmp_path):
    model = taught.extend(gears[0]).calibrate(false_alarm_rate=0.1, class_name="gear")
    model.save(tmp_path)
    history = rdcfa_jax.load(tmp_path).history
    assert [change.action for change in history] == ["train", "teach", "extend", "calibrate"]
    assert [change.parent for change in history] == [None, *(change.id for change in history[:-1])]
    assert history[0].id == default_model.id and history[-1].id == model.id
    assert len({change.id for change in history}) == 4
    assert [change.added for change in history[1:3]] == ["gear: 3 <b>stain, 3 =scratch", "gear: 1 good image"]
    assert model.defect_types == taught.defect_types
    assert model.calibrations["plate"] == taught.calibrations["plate"]


def test_extend_mends_a_false_alarm_of_the_taught_term(taught, examples):
    alarm = examples["<b>stain"][5]
    model = taught.extend(alarm)
    assert taught.predict(alarm)[0].anomalous and not model.predict(alarm)[0].anomalous
    assert all(v.defect_type == "=scratch" for v in model.predict(examples["=scratch"]))


def test_an_update_that_lets_a_taught_defect_pass_is_refused(taught_folder, lesson, tmp_path, capsys):
    cli = command_runner(main, capsys)
    shutil.copy(lesson / "=scratch/0.png", save(tmp_path / "alarms/0.png"))
    for verb, *options in (("calibrate", "--threshold=99"), ("extend", "--data", tmp_path / "alarms")):
        command = verb, "--model", taught_folder, *options, "--out", tmp_path / verb
        status, [error] = cli(*command)
        assert (
            status == 1 and "taught defects of 'gear' would pass" in error and not (tmp_path / verb).exists()
        )
        assert main([*map(str, command), "--allow-misses"]) == 0
        assert "; recall 100.0% (6 of 6) -> " in capsys.readouterr().out


def test_evaluate_leaves_the_examples_out(taught_folder, lesson, examples, tmp_path, capsys):
    data = shutil.copytree(lesson, tmp_path / "gear")
    save(data / "=scratch/new.png", examples["=scratch"][4])
    assert main(["evaluate", f"--model={taught_folder}", f"--data={data}", f"--out={tmp_path}/out"]) == 0
    assert "6 defects were taught" in capsys.readouterr().out
    assert metrics_in(tmp_path / "out")["mean"]["recall"] == 1


def test_the_type_reaches_the_table_the_report_and_the_server(taught, taught_folder, lesson, tmp_path):
    image = lesson / "=scratch/1.png"
    assert main(["predict", f"--model={taught_folder}", f"--out={tmp_path}", str(image)]) == 0
    [row] = rows_in(tmp_path)
    assert row["defect_type"] == "'=scratch" and json.loads(row["regions"])[0]["defect_type"] == "=scratch"
    assert float(row["taught"]) > 1 and '"defect_type":"=scratch"' in (tmp_path / "report.html").read_text()
    with served(taught) as client:
        answer = client.post("/predict", files={"file": image.read_bytes()}).json()
    assert answer["defect_type"] == answer["regions"][0]["defect_type"] == "=scratch"


def test_the_type_reaches_the_onnx_file(taught, examples, gears, parts, tmp_path):
    taught.export(tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    metadata = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    assert metadata["model_id"] == taught.id
    plate = images_of(parts.test, "plate", anomalous=True)[0]
    for image in (*(images[3] for images in examples.values()), gears[0], plate):
        score, index, cells = session.run(["score", "defect_type", "type_map"], {"image": image})
        [verdict] = taught.predict(image)
        assert score == pytest.approx(verdict.score, rel=0.03)
        name = metadata["defect_types"][index] if index >= 0 else "unknown" * verdict.anomalous
        assert name == verdict.defect_type and cells[PLACES[3][0] // 4, PLACES[3][1] // 4] == index


def test_an_ignore_mask_hides_a_taught_defect_too(taught, examples):
    (y, x), image = PLACES[3], examples["=scratch"][3]
    [verdict] = taught.predict(image, ignore_mask=spotted(np.zeros((256, 256), np.uint8), y - 40, x - 40, 80))
    assert verdict.terms["taught"] < verdict.threshold


def test_what_cannot_be_taught(default_model, published_run, good, examples):
    defects = examples["=scratch"][:1]
    with pytest.raises(rdcfa_jax.UserError, match="cannot be taught"):
        rdcfa_jax.load(published_run / "model").teach({"crack": defects, "good": good})
    with pytest.raises(rdcfa_jax.UserError, match="needs at least 8 different images in good/"):
        default_model.teach({"crack": defects, "good": good[:3]})
    lesson = Dataset([Sample(x, "gear") for x in good], [Sample(defects[0], "gear", True)])
    with pytest.raises(rdcfa_jax.UserError, match="'gaer' is not a class"):
        default_model.teach(replace(lesson, test=[replace(lesson.test[0], class_name="gaer")]))


def test_calibrate_takes_a_threshold_for_each_class(default_run, tmp_path, capsys):
    cli, command = command_runner(main, capsys), ("calibrate", "--model", default_run / "model", "--out")
    assert cli(*command, tmp_path / "a", "--threshold=gear=1.5", "--threshold", "plate=2") == (0, [])
    assert [x.threshold for x in rdcfa_jax.load(tmp_path / "a").calibrations.values()] == [1.5, 2]
    assert "'gaer' is not a class" in cli(*command, tmp_path / "b", "--threshold=2", "--class=gaer")[1][0]
    assert "needs labelled data" in cli(*command, tmp_path / "b", "--threshold=2", "--min-recall=1")[1][0]
