import numpy as np
import pytest

from anomaly_jax.errors import UserError
from anomaly_jax.models.calibration import Calibration
from anomaly_jax.models.trade_off import Labelled, before_and_after, best_threshold, trade_off_table

SCORES = Labelled(good=[1, 2, 3, 4, 5, 6, 7, 8, 11, 13], defective=[6.5, 10, 12, 14])


def test_the_best_threshold_lies_in_the_gap():
    assert best_threshold(Labelled([1, 2, 3], [5, 6])) == 4
    assert best_threshold(Labelled([1, 2, 3, 9], [5, 6, 7])) == 4


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({"max_false_alarms": 0.05}, 13.5),
        ({"max_false_alarms": 0.1}, 11.5),
        ({"max_false_alarms": 0.3}, 9),
        ({"min_recall": 0.5}, 11.5),
        ({"min_recall": 1}, 6.25),
        ({"min_recall": 0.75, "max_false_alarms": 0.2}, 9),
    ],
)
def test_a_limit_decides_the_threshold(limits, expected):
    assert best_threshold(SCORES, **limits) == expected


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"min_recall": 1, "max_false_alarms": 0.1}, "costs 40.0% false alarms"),
        ({"min_recall": 95}, "such as 0.95"),
        ({"max_false_alarms": 2}, "such as 0.02"),
    ],
)
def test_limits_that_cannot_be_met(limits, message):
    with pytest.raises(UserError, match=message):
        best_threshold(SCORES, **limits)


def test_the_table_marks_the_chosen_threshold():
    [chosen] = [line for line in trade_off_table(SCORES, 9.0).splitlines() if "chosen" in line]
    assert chosen.split() == ["9.000", "20.0%", "(2", "of", "10)", "75.0%", "(3", "of", "4)", "<-", "chosen"]


def test_before_and_after():
    before = Calibration(1, SCORES.good, SCORES.good, 12.5, 1, None)
    after = before.at_threshold(9)
    assert before_and_after(before, after, Labelled(defective=SCORES.defective)) == (
        "false alarms 10.0% (1 of 10) -> 20.0% (2 of 10); recall 25.0% (1 of 4) -> 75.0% (3 of 4)"
    )
    assert "recall is unknown" in before_and_after(None, after, Labelled())


@pytest.mark.parametrize("rate", [0.02, 0.1])
def test_a_taught_term_and_the_others_hold_the_rate_together(rate):
    random, got = np.random.default_rng(0), []
    for _ in range(100):
        others, taught = random.lognormal(0, 0.1, 1400), np.exp(random.exponential(0.05, 1400))
        own = Calibration(1, others[:400], others[:400], 1, 1, None, taught_scores=list(taught[:400]))
        got.append(np.mean(np.maximum(others, taught)[400:] > own.at_rate(rate).threshold))
    assert 0.4 * rate < np.mean(got) < 1.1 * rate
