import numpy as np
import pytest

from anomaly_jax.ops import coreset

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.normal(size=(20, 300, 4)).astype("f4")
IMAGES[3, 7] = 9


def gaps(points, centres):
    return ((points.reshape(-1, 1, 4) - centres) ** 2).sum(-1).min(1)


@pytest.mark.parametrize("pool", [10**9, 30000])
def test_covers_far_better_than_chance_and_keeps_the_owners(monkeypatch, pool):
    monkeypatch.setattr(coreset, "_POOL_BYTES", pool)
    points, owners, radius = coreset.greedy_coreset(enumerate(IMAGES), 600, 0, "float32")
    assert len(np.unique(points, axis=0)) == 600
    assert all((IMAGES[owner] == point).all(-1).any() for point, owner in zip(points, owners, strict=True))
    assert gaps(IMAGES, points).max() < gaps(IMAGES[4:], IMAGES[:2].reshape(-1, 4)).max() / 2
    assert gaps(IMAGES, points).max() == pytest.approx(radius, rel=1e-3 if pool > 10**6 else 1)


def test_takes_everything_when_there_is_room():
    assert len(coreset.greedy_coreset(enumerate(IMAGES[:2]), 1000, 0, "float32").points) == 600


def test_adds_only_what_known_points_leave_uncovered():
    known = coreset.greedy_coreset(enumerate(IMAGES[4:]), 600, 0, "float32")
    new = coreset.greedy_coreset([(3, IMAGES[3])], 600, 0, "float32", known)
    assert len(new.points) < 300
    assert gaps(IMAGES[3], np.concatenate([known.points, new.points])).max() <= known.radius
