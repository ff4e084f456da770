import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anomaly_jax.errors import UserError
from anomaly_jax.models.calibration import Calibration, threshold_for
from anomaly_jax.models.screening import screen


@pytest.mark.parametrize(
    ("count", "rate", "rank"), [(49, 0.02, 49), (98, 0.02, 98), (99, 0.02, 98), (19, 0.5, 10)]
)
def test_threshold_is_the_conformal_rank(count, rate, rank):
    assert threshold_for(range(count, 0, -1), rate) == rank


@pytest.mark.parametrize(
    ("count", "low", "high"), [(8, 0.005, 0.035), (49, 0.015, 0.025), (199, 0.015, 0.025)]
)
def test_fresh_good_images_alarm_at_about_the_rate(count, low, high):
    draws = np.random.default_rng(0).gamma(9, size=(600, count + 300))
    realised = np.mean([(row[count:] > threshold_for(row[:count], 0.02)).mean() for row in draws])
    assert low < realised < high


def test_few_images_stay_conservative_and_report_their_rate():
    calibration = Calibration.fit([2.0, 4.0, 4.4], [1.0, 2.0, 3.0], rate=0.02)
    assert calibration.scale == 4 and calibration.threshold > 1.1
    assert calibration.supported_rate == 0.25
    assert "25.0%" in calibration.describe() and "needs 49" in calibration.describe()


def test_another_rate_and_back():
    scores = np.arange(1.0, 100)
    calibration = Calibration.fit(scores, scores / 2, rate=0.02)
    assert calibration.at_rate(0.1).threshold == pytest.approx(90 / 50)
    assert calibration.at_threshold(3.0).pixel_threshold == pytest.approx(1.5)
    assert calibration.at_threshold(3.0).at_rate(0.02) == calibration


@pytest.mark.parametrize("scores", [[0, 0, 0], [1, np.nan, 2]])
def test_a_collapsed_model_is_refused(scores):
    with pytest.raises(UserError, match="collapsed"):
        Calibration.fit(scores, scores, 0.02)


@pytest.mark.parametrize("value", [0, -1, np.nan, np.inf])
def test_nonsense_is_refused(value):
    calibration = Calibration.fit([1, 2], [1, 2], 0.02)
    for change in (calibration.at_rate, calibration.at_threshold):
        with pytest.raises(UserError):
            change(value)


@settings(max_examples=100)
@given(
    st.lists(st.tuples(st.sampled_from([1.0, 1.2, 1.21, 3.0]), st.integers(2, 97)), min_size=1), st.booleans()
)
def test_a_higher_rate_never_raises_the_threshold(runs, robust):
    scores = [score for score, count in runs for _ in range(count)]
    calibration = Calibration.fit(scores, scores, 0.02, robust=robust)
    thresholds = [
        calibration.at_rate(rate).threshold for rate in (1e-4, 1e-3, 0.01, 0.02, 0.05, 0.2, 0.3, 0.9)
    ]
    assert thresholds == sorted(thresholds, reverse=True)


def test_ties_do_not_lift_the_threshold_past_the_other_scores():
    scores = 97 * [1.0] + 3 * [1.2]
    assert [Calibration.fit(scores, scores, rate).threshold for rate in (0.02, 0.05)] == [1.2, 1.2]


def test_a_rate_that_the_images_cannot_support_is_called_an_estimate():
    scores = np.arange(1.0, 113)
    assert (
        "needs 999, so the threshold is only an estimate" in Calibration.fit(scores, scores, 0.001).describe()
    )


@pytest.mark.parametrize("count", [24, 60, 200])
def test_a_robust_threshold_keeps_its_rate_and_ignores_a_few_faint_defects(count):
    draws = np.random.default_rng(0).lognormal(0, 0.1, size=(300, count + 500))
    clean, dirty = (
        np.array([threshold_for([*row[:count], *defects], 0.02, robust=True) for row in draws])
        for defects in ([], [1.45] * (count // 20))
    )
    assert 0.01 < (draws[:, count:] > clean[:, None]).mean() < 0.03
    assert np.median(dirty / clean) < 1.06


@pytest.mark.parametrize(("odd", "margin"), [([1.3] * 3, 1.04), ([1.3], 1), ([3.0] * 3, 1)])
def test_only_many_outliers_that_may_be_good_parts_give_the_threshold_a_margin(odd, margin):
    good = np.random.default_rng(0).lognormal(0, 0.05, 200)
    screened = screen(np.append(good, odd), np.arange(200 + len(odd)))
    assert screened.outlier.tolist() == [False] * 200 + [True] * len(odd)
    actual = Calibration.fit(good, good, 0.02, close_outliers=screened.close.sum())
    assert actual.threshold == pytest.approx(margin * Calibration.fit(good, good, 0.02).threshold)
    assert ("4% higher" in actual.describe()) == (margin > 1)


@pytest.mark.parametrize(("count", "rate"), [(30, 0.05), (90, 0.02), (140, 0.02), (38, 0.1)])
def test_a_robust_threshold_does_not_waste_the_rate_on_rounding_its_rank(count, rate):
    draws = np.random.default_rng(0).lognormal(0, 0.1, size=(500, count + 500))
    got = np.mean([(row[count:] > threshold_for(row[:count], rate, robust=True)).mean() for row in draws])
    assert 0.9 * rate < got < 1.3 * rate


def test_a_few_scores_that_hardly_vary_do_not_give_a_hair_trigger():
    assert 1.06 < threshold_for(np.linspace(0.98, 1.02, 24), 0.02, robust=True) < 1.08
