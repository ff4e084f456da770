import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from sklearn.metrics import average_precision_score, roc_auc_score

from anomaly_jax.evaluation.metrics import PixelMetrics, alarm_rates, image_metrics


def pixel_metrics(maps, masks):
    metrics = PixelMetrics()
    for values, mask in zip(maps, masks, strict=True):
        metrics.add(values, mask)
    return metrics.compute()


def brute_force_aupro(maps, masks):
    regions = []
    for values, mask in zip(maps, masks, strict=True):
        labels, count = ndimage.label(mask, np.ones((3, 3)))
        regions += [values[labels == i + 1] for i in range(count)]
    cuts = [np.inf, *np.unique(maps)[::-1]]
    rates = [(maps[~masks] >= cut).mean() for cut in cuts]
    overlaps = [np.mean([(region >= cut).mean() for region in regions]) for cut in cuts]
    return np.interp((np.arange(30000) + 0.5) / 100000, rates, overlaps).mean()


@given(seed=st.integers(0, 999), levels=st.sampled_from([1, 2, 5, 1000]))
def test_image_metrics_equal_scikit_learn(seed, levels):
    random = np.random.default_rng(seed)
    scores, labels = random.integers(levels, size=30), random.permutation(30) < random.integers(1, 30)
    expected = {
        "image_auroc": roc_auc_score(labels, scores),
        "image_ap": average_precision_score(labels, scores),
    }
    assert image_metrics(scores, labels) == pytest.approx(expected)


@given(seed=st.integers(0, 999), levels=st.sampled_from([1, 2, 7, 60]))
def test_pixel_metrics_equal_their_definitions(seed, levels):
    random = np.random.default_rng(seed)
    masks = random.random((3, 12, 12)) < np.array([0, 0.1, 0.3])[:, None, None]
    maps = (random.integers(levels, size=masks.shape) + masks * (levels // 3) - 3).astype("f4")
    result = pixel_metrics(maps, masks)
    assert result["pixel_auroc"] == pytest.approx(roc_auc_score(masks.ravel(), maps.ravel()))
    assert result["pixel_ap"] == pytest.approx(average_precision_score(masks.ravel(), maps.ravel()))
    assert result["aupro"] == pytest.approx(brute_force_aupro(maps, masks), abs=1e-4)


def test_binning_loses_nothing_on_continuous_maps():
    random = np.random.default_rng(0)
    masks = random.random((4, 128, 128)) < 0.02
    maps = random.normal(1 + 0.2 * masks, 0.1).astype("f4")
    result = pixel_metrics(maps, masks)
    assert result["pixel_auroc"] == pytest.approx(roc_auc_score(masks.ravel(), maps.ravel()), abs=1e-5)
    assert result["pixel_ap"] == pytest.approx(average_precision_score(masks.ravel(), maps.ravel()), abs=3e-4)


def test_undefined_metrics_are_left_out():
    good = np.zeros(4, bool)
    assert image_metrics(np.arange(4), good) == {}
    assert pixel_metrics([np.ones((2, 2))], [good.reshape(2, 2)]) == {}
    assert alarm_rates(np.arange(4) > 2, good) == {"false_alarm_rate": 0.25}
