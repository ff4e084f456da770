import numpy as np
import pytest

from anomaly_jax.models.calibration import Calibration
from anomaly_jax.station.drift import DriftMonitor


def monitor_and_draw(seed, deviation):
    """The calibration's scores are 2% too high, as cross-fitted ones are. One part in 30 is defective."""
    random = np.random.default_rng(seed)
    good = 1.02 * random.lognormal(0, deviation, 100)
    calibration = Calibration.fit(good, good, 0.02, robust=True)

    def draw(count):
        defects = np.where(random.random(count) < 1 / 30, random.uniform(1.1, 2, count), 1)
        return (defects * random.lognormal(0, deviation, count) / calibration.scale).tolist()

    return DriftMonitor(calibration), draw


def alarms(monitor, scores):
    """The index of each part at which an alarm starts."""
    states = [False]
    for score in scores:
        monitor.add(score)
        states.append(bool(monitor.direction))
    return np.flatnonzero(np.diff(np.array(states, int)) > 0)


@pytest.mark.parametrize("deviation", [0.03, 0.06, 0.1])
def test_it_alarms_at_most_once_in_ten_thousand_parts_without_a_shift(deviation):
    runs = (monitor_and_draw(seed, deviation) for seed in range(10))
    assert sum(len(alarms(monitor, draw(10_000))) for monitor, draw in runs) <= 10


@pytest.mark.parametrize("deviation", [0.03, 0.06, 0.1])
@pytest.mark.parametrize(("factor", "direction"), [(1.07, "higher"), (1 / 1.07, "lower")])
def test_it_alarms_within_a_hundred_parts_of_a_shift(deviation, factor, direction):
    noticed = 0
    for seed in range(20):
        monitor, draw = monitor_and_draw(seed, deviation)
        alarms(monitor, draw(300))
        alarms(monitor, [factor * score for score in draw(100)])
        noticed += monitor.direction == direction
        alarms(monitor, draw(200))
        assert not monitor.direction
    assert noticed >= 19
