import pickle

import numpy as np
import pytest
from sklearn.base import clone, is_outlier_detector
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import cman_jax
from cman_jax import baselines
from cman_jax.subspace import Subspace
from tests.support import scores


@pytest.fixture(scope="module")
def model(ring):
    return cman_jax.fit(ring(2000, 0), false_alarm_rate=0.05)


def test_it_finds_the_hole_that_a_gaussian_misses(model, ring):
    good, hole = ring(2000, 1), ring(100, 2, radius=0)
    assert np.mean([verdict.anomalous for verdict in model.predict(hole)]) > 0.95
    assert 0.015 < np.mean([verdict.anomalous for verdict in model.predict(good)]) < 0.09
    assert baselines.gaussian(good, hole).mean() < baselines.gaussian(good, good).mean()


def test_the_terms_add_up_and_the_map_shares_out_the_first(model, ring):
    [verdict] = model.predict(ring(1, 3)[0] + np.eye(6)[4])
    assert list(verdict.terms) == ["reconstruction", "density"]
    assert verdict.score == pytest.approx(sum(verdict.terms.values()))
    assert verdict.anomaly_map.sum() == pytest.approx(verdict.terms["reconstruction"], rel=1e-4)
    assert verdict.anomaly_map.argmax() == 4 and verdict.reconstruction.shape == (6,)


def test_a_score_ignores_its_batch_and_survives_saving(model, ring, tmp_path):
    vectors = ring(70, 4)
    model.save(tmp_path)
    together = scores(model, vectors)
    assert scores(cman_jax.load(tmp_path), vectors) == together
    assert [scores(model, row)[0] for row in vectors] == pytest.approx(together, rel=0.01)


@pytest.mark.parametrize(
    ("vectors", "cause"),
    [(np.zeros((2, 5)), r"\(n, 6\)"), ([[0] * 6, [np.nan] * 6], "vector 1"), (["a.png"], "feature vectors")],
)
def test_bad_vectors_are_refused(model, vectors, cause):
    with pytest.raises(cman_jax.UserError, match=cause):
        model.predict(vectors)


def test_copies_do_not_count():
    with pytest.raises(cman_jax.UserError, match="at least 4 different"):
        cman_jax.fit([[1.0, 2.0, 3.0]] * 50)


def test_it_works_in_a_pipeline(ring):
    pipeline = make_pipeline(StandardScaler(), cman_jax.CMAN(false_alarm_rate=0.05))
    with pytest.raises(NotFittedError):
        pipeline[-1].predict(ring(1, 0))
    fitted, vectors = clone(pipeline).fit(ring(2000, 0)), np.concatenate([ring(50, 1), ring(50, 2, radius=3)])
    labels = fitted.predict(vectors)
    assert is_outlier_detector(fitted) and (labels[50:] == -1).all() and labels[:50].mean() > 0.6
    assert ((fitted.decision_function(vectors) < 0) == (labels == -1)).all()
    assert (pickle.loads(pickle.dumps(fitted)).score_samples(vectors) == fitted.score_samples(vectors)).all()


@pytest.mark.slow
def test_it_passes_the_checks_of_scikit_learn():
    changes = {
        "num_epochs": 2,
        "autoencoder": {"hidden": 8, "code": 4},
        "memory.slots": 4,
        "precision": "float32",
    }
    results = check_estimator(cman_jax.CMAN(0.1, changes=changes), on_fail=None)
    assert not [
        (result["check_name"], result["exception"]) for result in results if result["status"] == "failed"
    ]


def test_the_error_is_a_mahalanobis_distance():
    random = np.random.default_rng(0)
    good = (random.standard_normal((500, 5)) * [9, 7, 5, 0.1, 0.1]).astype(np.float32)
    subspace = Subspace.fit(good, rank=3, seed=0).weighted(good, np.zeros((500, 3)), shrinkage=0.01)
    covariance, errors = np.cov(good.T, bias=True), random.standard_normal((9, 5))
    precision = np.linalg.inv(covariance + 0.01 * np.trace(covariance) / 5 * np.eye(5))
    np.testing.assert_allclose(subspace.weighted_error(errors), errors @ precision, atol=0.02)
