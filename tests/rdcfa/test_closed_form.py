"""The default recipe's banks against plain NumPy."""

import numpy as np
import pytest

from anomaly_jax.config import load_config
from rdcfa_jax.closed_form.bank import Bank
from rdcfa_jax.closed_form.descriptor import FOLDS
from rdcfa_jax.closed_form.head import ClosedFormHead
from rdcfa_jax.closed_form.state import ClosedFormClass

# Good images vary a hundred times more in the first channel than in the last.
SCALES = np.geomspace(10, 0.1, 8)
GRIDS, FRESH = (np.random.default_rng(0).normal(size=(2, 160, 8, 8, 8)) * SCALES).astype("f4")


def fit(grids, **options):
    settings = {"rows": 1024, "shrinkage": 0.01, "seed": 0, "dtype": "float32"}
    return Bank.fit(lambda: enumerate(grids), None, len(grids), **settings, **options)


@pytest.fixture(scope="module")
def bank():
    return fit(GRIDS)


def score(arrays, grids):
    config = load_config("inspection", {"precision": "float32", "descriptor.damping": 0.0})
    head = ClosedFormHead(config, {"a": ClosedFormClass([arrays], np.zeros((1, 1)))})
    return np.array([head.scorer("a")([grid]).ravel() for grid in grids])


def test_a_score_is_the_distance_to_the_nearest_row(bank):
    arrays = bank.state()
    patches = (FRESH[0].reshape(-1, 8) - arrays.mean) @ arrays.kernel
    expected = np.linalg.norm(patches[:, None] - arrays.rows, axis=-1).min(1)
    np.testing.assert_allclose(score(arrays, FRESH[:1])[0], expected, rtol=1e-3)


def test_the_descriptor_weighs_a_change_by_how_unusual_it_is(bank):
    usual, unusual = score(bank.state(), FRESH[0] + 6 * np.eye(8, dtype="f4")[[0, 7], None, None]).mean(1)
    assert unusual > 3 * usual


def test_no_image_is_scored_against_its_own_patches(bank):
    assert score(bank.state(), GRIDS).min() < 0.01
    assert min(score(bank.without(fold), GRIDS[fold::FOLDS]).min() for fold in range(FOLDS)) > 0.05


def test_cross_fitted_scores_err_only_slightly_high(bank):
    def cross_fitted(bank):
        return np.mean([score(bank.without(fold), GRIDS[fold::FOLDS]).max(1) for fold in range(FOLDS)])

    fresh = score(bank.state(), FRESH).max(1).mean()
    with_holes = Bank(bank.phi, bank.rows, bank.fold_phis, [bank.rows.points[:0]] * FOLDS)
    # A fold's bank has an eighth fewer images, and its rows were picked while the fold was there. That
    # makes scores 0.4% to 4.5% too high, depending on the draw of the images. This draw gives 4.5%.
    assert fresh < cross_fitted(bank) < 1.06 * fresh
    assert cross_fitted(with_holes) > cross_fitted(bank)


def test_a_known_bank_keeps_its_rows_and_covers_new_patches(bank):
    known, new = bank.state(), FRESH[:1] + 3
    grown = fit(new, known=known, cross_fit=False).state()
    np.testing.assert_array_equal(grown.rows[:1024], known.rows)
    assert score(grown, new).max() ** 2 <= known.radius < score(known, new).max() ** 2
