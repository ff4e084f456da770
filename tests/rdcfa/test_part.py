"""Specks beside the part pass, and everything else that is wrong still alarms."""

import numpy as np
import pytest

import rdcfa_jax
from anomaly_jax.data.images import read_image
from rdcfa_jax.part import find_part, fit_part_finder, without_specks

BELT, PART = np.eye(8, dtype=np.float32)[:2]


def grid(*boxes, seed=0):
    """Features of a belt, with the part's features in each box of (top, left, height, width)."""
    features = np.tile(BELT, (32, 32, 1))
    for top, left, height, width in boxes:
        features[top : top + height, left : left + width] = PART
    return features + np.random.default_rng(seed).normal(0, 0.03, features.shape).astype(np.float32)


@pytest.fixture(scope="module")
def found():
    finder = fit_part_finder(np.stack([grid((10, 10, 10, 10), seed=seed) for seed in range(8)]))
    return lambda *boxes: np.asarray(find_part(finder, grid(*boxes), shape=(32, 32), margin=1).counts) > 0.5


def test_the_part_is_found_with_its_margin_and_without_a_speck(found):
    expected = np.zeros((32, 32), bool)
    expected[9:21, 9:21] = True
    np.testing.assert_array_equal(found((10, 10, 10, 10), (2, 28, 2, 2)), expected)


@pytest.mark.parametrize(
    ("boxes", "place"),
    [
        ([(20, 20, 10, 10)], (28, 28)),
        ([(10, 10, 10, 10), (2, 2, 3, 3)], (3, 3)),
        ([(10, 10, 10, 10), (14, 20, 1, 7)], (14, 26)),
        ([(10, 10, 10, 6)], (14, 19)),
        ([], (0, 31)),
    ],
    ids=["moved", "a loose piece", "a thin burr", "a piece is missing", "no part"],
)
def test_what_counts(found, boxes, place):
    assert found(*boxes)[place]


def test_a_texture_is_all_part():
    assert fit_part_finder(np.random.default_rng(0).normal(1, 1, (8, 32, 32, 8))) is None


def test_beside_the_part_a_narrow_peak_is_cut_and_a_wide_one_stays():
    scores, part = np.ones((16, 16), np.float32), np.zeros((16, 16), np.float32)
    scores[:3, :3], scores[1, 14], scores[8:16, 1:9], part[:4, 12:] = 5, 4, 3, 1
    expected = scores.copy()
    expected[:3, :3] = 1
    np.testing.assert_array_equal(without_specks(scores, part), expected)


@pytest.mark.parametrize("counts", [False, True])
@pytest.mark.slow
def test_a_crumb_beside_a_capsule_passes_unless_the_background_counts(mvtec, counts):
    train = sorted(mvtec.glob("capsule/train/good/*"))[:20]
    model = rdcfa_jax.fit(train, config="fast", background={"counts": counts})
    good = np.stack([read_image(path) for path in sorted(mvtec.glob("capsule/test/good/*"))[:8]])
    crumbs = good[[not verdict.anomalous for verdict in model.predict(good)]]
    crumbs[:, 60:67, 100:107] = 40, 30, 20
    empty, *verdicts = model.predict([np.resize(good[0, :40], good[0].shape), *crumbs])
    assert len(verdicts) > 4 and all(verdict.anomalous == counts for verdict in verdicts)
    assert empty.anomalous and (empty.part is None) == counts


def test_a_piece_that_the_zoom_has_squeezed_is_no_speck():
    finder = fit_part_finder(np.stack([grid((10, 10, 10, 10), seed=seed) for seed in range(8)]))
    image = grid((10, 10, 10, 10), (2, 28, 1, 2))
    plain, squeezed = (find_part(finder, image, shape=(32, 32), margin=1, areas=x) for x in (1.0, 3.3))
    assert (plain.counts[2, 28], squeezed.counts[2, 28]) == (0, 1) and plain.share == 100 / 32**2
