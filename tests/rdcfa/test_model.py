"""What a user of the Python interface can rely on, for both recipes."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import rdcfa_jax
from anomaly_jax.data.dataset import Dataset, Sample
from tests.support import SMALL_PUBLISHED, images_of, scores


def test_finds_the_defects_and_the_classes(any_run, any_model, parts):
    metrics = json.loads((any_run / "metrics.json").read_text())
    assert list(metrics["classes"]) == ["gear", "plate"]
    assert min(metrics["mean"]["image_auroc"], metrics["mean"]["pixel_auroc"]) > 0.9
    assert metrics["mean"]["false_alarm_rate"] <= 1 / 6
    verdicts = any_model.predict([sample.image for sample in parts.test])
    assert [v.class_name for v in verdicts] == [sample.class_name for sample in parts.test]
    assert all(v.anomalous == (v.score > v.threshold) == v.mask.any() == bool(v.regions) for v in verdicts)


def test_maps_lie_on_the_images_own_pixels(any_model, parts):
    sample = next(s for s in parts.test[7:] if s.anomalous)
    [verdict] = any_model.predict([Image.fromarray(sample.image).resize((401, 333))])
    assert verdict.anomaly_map.shape == verdict.mask.shape == (333, 401)
    centre = np.argwhere(sample.read_mask()).mean(axis=0) / 256 * (333, 401)
    left, top, right, bottom = verdict.regions[0].box
    assert top < centre[0] < bottom and left < centre[1] < right
    assert sum(region.area for region in verdict.regions) == verdict.mask.sum()


def test_the_nearest_example_lives_in_the_run(any_run, any_model, parts, tmp_path):
    image = images_of(parts.train, "plate")[3]
    [verdict] = any_model.predict([image])
    assert verdict.nearest_normal.is_relative_to(any_run)
    assert np.abs(np.asarray(Image.open(verdict.nearest_normal), float) - image).mean() < 2.5
    shutil.copytree(any_run / "model", tmp_path / "model")
    assert rdcfa_jax.load(tmp_path / "model").predict([image])[0].nearest_normal is None


def test_ignored_regions_raise_no_alarm(any_model, parts):
    image, ignored = parts.test[0].image.copy(), np.zeros((256, 256), bool)
    image[60:80, 110:130], ignored[40:100, 90:150] = (255, 0, 255), True
    plain, masked, elsewhere = (
        any_model.predict([image], ignore_mask=m)[0] for m in (None, ignored, ignored[::-1])
    )
    assert plain.anomalous and elsewhere.anomalous and masked.score < 1 + 0.3 * (plain.score - 1)
    assert not (masked.mask & ignored).any()


def test_small_regions_raise_no_alarm(any_model, parts):
    image = images_of(parts.test, anomalous=True)[1]
    area = max(region.area for region in any_model.predict([image])[0].regions)
    kept, dropped = (any_model.predict([image], min_defect_area=area * share)[0] for share in (0.8, 1.2))
    assert kept.anomalous and not dropped.anomalous and not dropped.regions


def test_calibrate_changes_thresholds_and_nothing_else(any_model, parts, parts_folder):
    images, labels = [s.image for s in parts.test], [s.anomalous for s in parts.test]
    before = any_model.predict(images)
    lenient, chosen, fitted = (
        any_model.calibrate(**how).predict(images)
        for how in ({"false_alarm_rate": 0.4}, {"threshold": 7}, {"data": parts_folder})
    )
    assert [v.score for v in lenient] == [v.score for v in fitted] == [v.score for v in before]
    assert lenient[0].threshold < before[0].threshold and {v.threshold for v in chosen} == {7}
    assert np.mean([v.anomalous == label for v, label in zip(fitted, labels, strict=True)]) > 0.9
    with pytest.raises(rdcfa_jax.UserError, match="exactly one"):
        any_model.calibrate()


def test_test_data_influences_nothing(published_run, parts, tmp_path):
    shuffled = [Sample(s.image, s.class_name, not s.anomalous) for s in parts.test[:3]]
    rdcfa_jax.fit(Dataset(parts.train, shuffled), config="demo", workdir=tmp_path, **SMALL_PUBLISHED)
    assert (tmp_path / "model/model.json").read_text() == (published_run / "model/model.json").read_text()


def test_labels_must_match_the_images(parts):
    with pytest.raises(rdcfa_jax.UserError, match="48 images but 2 class labels"):
        rdcfa_jax.fit(images_of(parts.train), ["a", "b"])


def test_with_a_smallest_defect_calibrating_still_changes_no_score(any_model, parts):
    images = [sample.image for sample in parts.test[:12]]
    expected = scores(any_model, images, min_defect_area=1500)
    for threshold in (1.01, 2.5):
        assert scores(any_model.calibrate(threshold=threshold), images, min_defect_area=1500) == expected


@pytest.mark.parametrize("area", [np.nan, -1, np.inf, 60_000])
def test_a_smallest_defect_that_would_pass_everything_is_refused(default_model, parts, area):
    with pytest.raises(rdcfa_jax.UserError, match="min_defect_area"):
        default_model.predict([parts.test[0].image], min_defect_area=area)


def test_a_black_frame_is_no_small_defect(default_model):
    assert default_model.predict([np.zeros((256, 256), np.uint8)], min_defect_area=13_000)[0].anomalous
