import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from anomaly_jax.models.events import FramePrediction, events
from anomaly_jax.models.video_calibration import (
    VideoCalibration,
    count_events,
    count_independent,
    suspect_frames,
)


def footage(seconds, seed):
    """Scores at 10 frames a second, which stay alike for some seconds."""
    noise = ndimage.gaussian_filter1d(np.random.default_rng(seed).normal(size=10 * seconds), 15, mode="wrap")
    return np.arange(10 * seconds) / 10, np.exp(5 * noise)


def calibrated(seconds, seed=0):
    return VideoCalibration.of_footage(*footage(seconds, seed), 0.02)


@pytest.mark.parametrize("seconds", [30, 300, 3000])
def test_the_rate_holds_however_short_the_footage_is(seconds):
    _, later = footage(20_000, 99)
    calibrations = [calibrated(seconds, seed) for seed in range(20)]
    rates = [np.mean(later > own.threshold * own.scale) for own in calibrations]
    assert 0.002 < np.mean(rates) < 0.025
    assert np.mean(rates) < np.mean([own.supported_rate for own in calibrations])


def test_a_higher_frame_rate_adds_no_independent_frames():
    seconds, scores = footage(600, 0)
    count = count_independent(seconds, scores)
    assert count == count_independent(np.arange(3 * len(scores)) / 30, scores.repeat(3)) and count < 300


def test_it_says_how_much_more_to_record_and_how_many_events_to_expect():
    assert "Record at least" in calibrated(30).describe() and "Record" not in calibrated(3000).describe()
    calibration, (seconds, later) = calibrated(3000), footage(36_000, 1)
    an_hour = count_events(seconds, later > calibration.threshold * calibration.scale) / 10
    assert calibration.events_an_hour == pytest.approx(an_hour, rel=0.5)
    assert calibration.at_rate(0.1).events_an_hour > 2 * calibration.events_an_hour


def test_a_single_outlier_is_suspect_but_one_that_recurs_is_normal():
    scores = np.ones(4000)
    scores[1000:1200] = 5
    assert np.flatnonzero(suspect_frames(scores)).tolist() == list(range(985, 1215))
    scores[np.arange(4000) % 900 < 10] = 5
    assert not suspect_frames(scores).any()


@given(st.lists(st.integers(1, 40), min_size=2, max_size=12))
def test_calibration_counts_the_events_that_a_user_gets(lengths):
    alarms = (np.arange(len(lengths)) % 2 == 1).repeat(lengths)
    seconds = np.arange(len(alarms)) / 8
    verdicts = (
        FramePrediction(2.0 * alarm, 1, 1, "a", (1, 1), np.full((1, 1), 2.0), frame=frame, seconds=frame / 8)
        for frame, alarm in enumerate(alarms)
    )
    assert count_events(seconds, alarms) == len(list(events(verdicts)))
