"""The report, in a browser."""

import shlex
import shutil
from dataclasses import replace
from itertools import cycle

import numpy as np

import rdcfa_jax
from anomaly_jax.report.gallery import Gallery, section_of
from anomaly_jax.report.page import Report
from anomaly_jax.report.rows import row_of
from anomaly_jax.report.score_histogram import ScoreHistogram
from rdcfa_jax.main import main
from tests.support import images_of, metrics_in, rows_in, save, write_video


def shown(page, *names):
    return [int(page.inner_text(f"#{name}")) for name in names]


def test_the_slider_shows_what_calibrating_to_its_threshold_would_do(page, default_run, default_model, parts):
    def errors(model, name=None):
        samples = [sample for sample in parts.test if name in (None, sample.class_name)]
        pairs = [
            (v.anomalous, s.anomalous)
            for v, s in zip(model.stream(s.image for s in samples), samples, strict=True)
        ]
        return [pairs.count((True, False)), pairs.count((False, True))]

    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((default_run / "report.html").as_uri())
    assert all(url.startswith(default_run.as_uri()) for url in requests)
    assert shown(page, "false-alarms", "misses") == errors(default_model)
    assert page.locator("#histogram rect.good").count() and page.locator("#roc polyline").count()
    seen = set()
    last = int(page.get_attribute("#slider", "max"))
    for share, name in ((0.075, None), (0.75, None), (0.6, "plate")):
        page.select_option("#class", name or "All classes")
        page.fill("#slider", str(int(share * last)))
        threshold = page.input_value("#threshold")
        expected = errors(default_model.calibrate(threshold=threshold), name)
        assert shown(page, "false-alarms", "misses") == expected
        page.select_option("#filter", "Wrong verdicts")
        assert f"of {sum(expected)}," in page.inner_text("#listed") or not sum(expected)
        seen.add(tuple(expected))
    page.click("#reset")
    assert len(seen) > 1 and shown(page, "false-alarms", "misses") == errors(default_model, "plate")


def test_predicts_page_counts_the_verdicts(page, published_run, parts_folder, tmp_path):
    assert (
        main(["predict", f"--model={published_run}/model", f"--out={tmp_path}", f"{parts_folder}/gear/test"])
        == 0
    )
    alarms = (tmp_path / "predictions.csv").read_text().count(",true,")
    page.goto((tmp_path / "report.html").as_uri())
    assert shown(page, "anomalous", "good") == [alarms, 12 - alarms] and not page.is_visible("#roc")
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 100)")


def test_it_stays_small_and_exact_with_ten_thousand_images(page, default_run, parts, tmp_path):
    model, random = rdcfa_jax.load(default_run / "model"), np.random.default_rng(0)
    names = ["</script><b>x", "__proto__", *"abcdefghijklm"]
    gallery, histogram, rows, misses = Gallery(), ScoreHistogram(), [], 0
    verdicts = zip(model.stream(sample.image for sample in parts.test), parts.test, strict=True)
    for number, (verdict, sample) in zip(range(10_000), cycle(verdicts), strict=False):
        verdict = replace(
            verdict,
            score=verdict.score * random.lognormal(0, 0.3),
            class_name=names[number % 15],
            threshold=model.calibrations["gear"].threshold,
        )
        gallery.add(section_of(sample.anomalous, verdict.anomalous), verdict, sample.image, *sample.masks)
        histogram.add(verdict.class_name, verdict.score, verdict.anomalous, sample.anomalous)
        misses += sample.anomalous and not verdict.anomalous
        rows.append(row_of(replace(verdict, path=f"line/{number}.png"), "", "flaw" * sample.anomalous))
    calibrations = dict.fromkeys(names, model.calibrations["gear"])
    Report(calibrations, gallery.figures(), histogram, rows=rows).write(tmp_path)
    assert (tmp_path / "report.html").stat().st_size < 4e6
    page.goto((tmp_path / "report.html").as_uri())
    assert shown(page, "misses") == [misses] and "</script><b>x" in page.inner_text("#verdicts")
    page.select_option("#filter", "False alarms")
    worst = [
        float(x.split("score ")[1].split(",")[0])
        for x in page.locator("#list p span:not(.quiet)").all_inner_texts()
    ]
    assert len(worst) == 12 and worst == sorted(worst, reverse=True)
    page.fill("#search", "9876.PNG")
    assert "line/9876.png" in page.inner_text("#list") and page.locator("#list article").count() == 1


def test_from_the_slider_through_calibrate_to_evaluate(page, default_run, parts, tmp_path):
    """On good/ and bad/, which hold both of the model's classes."""
    for number, sample in enumerate(parts.test):
        save(
            tmp_path
            / f"data/{('good', 'bad/hole', 'bad/=stain')[sample.anomalous * (1 + number % 2)]}/{number}.png",
            sample.image,
        )
    model = shutil.copytree(default_run / "model", tmp_path / "my line's/model")

    def evaluate(folder, out):
        assert (
            main(["evaluate", f"--model={folder}", f"--data={tmp_path}/data", f"--out={tmp_path / out}"]) == 0
        )
        page.goto((tmp_path / out / "report.html").as_uri())
        return rows_in(tmp_path / out, "evaluation.csv")

    rows = evaluate(model, "before")
    assert len(rows) == 24 and {row["label"] for row in rows} == {"good", "hole", "'=stain"}
    assert metrics_in(tmp_path / "before")["classes"].keys() == {"gear", "plate"}
    assert rdcfa_jax.load(model).id in page.inner_text(
        "#about"
    ) and "No nearest good example" in page.inner_text("body")
    page.select_option("#class", "gear")
    defects = [float(x["score"]) for x in rows if x["class"] == "gear" and x["label"] != "good"]
    page.fill("#threshold", f"{np.median(defects):.2f}")
    page.keyboard.press("Enter")
    page.select_option("#class", "plate")
    page.focus("#slider")
    page.keyboard.press("ArrowRight")
    first = float(page.input_value("#threshold"))
    page.keyboard.press("ArrowRight")
    assert round(float(page.input_value("#threshold")) - first, 3) == 0.01
    page.select_option("#class", "All classes")
    promised, words = shown(page, "false-alarms", "misses"), shlex.split(page.inner_text("#advice code"))
    page.select_option("#filter", "Misses")
    assert page.locator("#list .alarm:text('Missed defect')").count() == promised[1] >= 2
    assert words[:3] == ["python", "-m", "rdcfa_jax.main"] and main(words[3:]) == 0
    rows = evaluate(words[-1].removeprefix("--out="), "after")
    assert [sum(x["outcome"] == name for x in rows) for name in ("false alarm", "miss")] == promised
    holes = [x["outcome"] == "found" for x in rows if (x["class"], x["label"]) == ("gear", "hole")]
    assert metrics_in(tmp_path / "after")["recall_by_type"]["gear"]["hole"] == np.mean(holes)


def test_every_reject_can_be_stepped_through_and_enlarged(page, default_run, parts_folder, tmp_path):
    inputs = [str(parts_folder / name / "test") for name in ("gear", "plate")]
    assert main(["predict", f"--model={default_run}/model", f"--out={tmp_path}/out", *inputs, inputs[0]]) == 0
    rejects = [row["path"] for row in rows_in(tmp_path / "out") if row["anomalous"] == "true"]
    page.goto((tmp_path / "out/report.html").as_uri())
    assert f"Showing 12 of {len(rejects)}" in page.inner_text("#listed")
    page.click("#list button")
    seen = []
    for _ in rejects:
        page.wait_for_selector("#viewer rect", state="attached")
        seen.append(page.inner_text("#viewer-lines div"))
        page.keyboard.press("ArrowRight")
    assert sorted(seen) == sorted(rejects)
    page.select_option("#viewer-zoom", "Original pixels")
    page.wait_for_function("document.querySelector('#viewer .photo').width === 256")
    assert page.is_visible("#viewer .heat")
    page.uncheck("#viewer-heat")
    assert not page.is_visible("#viewer .heat")

    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(shutil.copy(tmp_path / "out/report.html", tmp_path / "mailed.html").as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.locator("#histogram text").first.bounding_box()["height"] > 10
    page.click("#list button")
    page.wait_for_selector("#viewer :text('only while this page lies in its folder')")
    assert page.locator("#viewer figure").count() >= 3


def test_predict_takes_the_frames_of_a_video(default_run, parts, tmp_path):
    frames = np.stack([*images_of(parts.test, "gear")[:2], images_of(parts.test, "gear", True)[1]])[..., 1]
    video, still = write_video(tmp_path / "line.mkv", frames), save(tmp_path / "still.png", frames[2])
    assert (
        main(["predict", f"--model={default_run}/model", f"--out={tmp_path}/out", str(video), str(still)])
        == 0
    )
    rows = rows_in(tmp_path / "out")
    assert [(x["path"], x["frame"]) for x in rows] == [*((str(video), x) for x in "012"), (str(still), "")]
    assert rows[2]["score"] == rows[3]["score"] != rows[1]["score"]
