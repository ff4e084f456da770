"""The report, in a browser."""

from dataclasses import replace
from itertools import cycle

import numpy as np

import rdcfa_jax
from anomaly_jax.report.gallery import Gallery, section_of
from anomaly_jax.report.page import Report
from anomaly_jax.report.score_histogram import ScoreHistogram
from rdcfa_jax.main import main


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
    assert len(requests) == 1 and shown(page, "false-alarms", "misses") == errors(default_model)
    assert page.locator("#histogram rect.good").count() and page.locator("#roc polyline").count()
    seen = set()
    for position, name in ((150, None), (1500, None), (1500, "plate")):
        page.select_option("#class", name or "All classes")
        page.fill("#slider", str(position))
        threshold = page.inner_text("#threshold")
        assert shown(page, "false-alarms", "misses") == errors(
            default_model.calibrate(threshold=threshold), name
        )
        assert f"--threshold {threshold} " in page.inner_text("#advice")
        seen.add(tuple(shown(page, "false-alarms", "misses")))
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
    gallery, histogram, misses = Gallery(), ScoreHistogram(), 0
    verdicts = zip(model.stream(sample.image for sample in parts.test), parts.test, strict=True)
    for number, (verdict, sample) in zip(range(10_000), cycle(verdicts), strict=False):
        verdict = replace(
            verdict, score=verdict.score * random.lognormal(0, 0.3), class_name=names[number % 15]
        )
        gallery.add(section_of(sample.anomalous, verdict.anomalous), verdict, sample.image, *sample.masks)
        histogram.add(verdict.class_name, verdict.score, verdict.anomalous, sample.anomalous)
        misses += sample.anomalous and not verdict.anomalous
    Report(model.calibrations, gallery.figures(), histogram).write(tmp_path)
    assert (tmp_path / "report.html").stat().st_size < 4e6
    page.goto((tmp_path / "report.html").as_uri())
    assert shown(page, "misses") == [misses] and "</script><b>x" in page.inner_text("#verdicts")
    worst = page.locator("h2:has-text('Worst false alarms') ~ article p").all_inner_texts()[:30]
    ratios = [
        np.divide(*map(float, text.replace(",", "").split("score ")[1].split()[:3:2])) for text in worst
    ]
    assert np.diff(ratios).max() < 0.01
