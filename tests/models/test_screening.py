"""Outliers, rare variants and near-copies among the training images."""

import numpy as np
import pytest

from anomaly_jax.data.dataset_stats import dataset_stats
from anomaly_jax.data.sources import read_dataset
from anomaly_jax.errors import UserError
from anomaly_jax.models.screening import screen
from tests.support import images_of, shots, stone

RANDOM = np.random.default_rng(0)
SCORES, EMBEDDINGS = RANDOM.lognormal(0, 0.05, 40), RANDOM.normal(size=(40, 32))


def changed(values, rows, new):
    values = values.copy()
    values[rows] = new
    return values


def found(images):
    return dataset_stats(read_dataset(images).train).classes["part"]


def test_clean_scores_have_no_outlier():
    screening = screen(SCORES, np.arange(40), EMBEDDINGS)
    assert not screening.outlier.any() and screening.calibrates.all()


def test_outliers_leave_the_model_and_the_calibration():
    screening = screen(changed(SCORES, [3, 9], [1.5, 8]), np.arange(40), EMBEDDINGS)
    assert (
        np.flatnonzero(screening.outlier).tolist() == np.flatnonzero(~screening.calibrates).tolist() == [3, 9]
    )


def test_odd_images_that_resemble_each_other_stay_but_cannot_switch_detection_off():
    embeddings = changed(EMBEDDINGS, [3, 4, 5], EMBEDDINGS[3:6] + 3)
    screening = screen(changed(SCORES, [3, 4, 5], [1.3, 1.3, 4]), np.arange(40), embeddings)
    assert not screening.outlier.any() and np.flatnonzero(~screening.calibrates).tolist() == [5]


def test_near_copies_calibrate_once_and_leave_together():
    screening = screen(changed(SCORES, [2], 3), np.arange(40) // 2, EMBEDDINGS)
    assert np.flatnonzero(screening.outlier).tolist() == [2, 3] and screening.calibrates.sum() == 19


@pytest.mark.parametrize(("parts", "each"), [(6, 4), (5, 12), (12, 2)])
@pytest.mark.parametrize("shift", [0, 2])
def test_shots_of_one_part_are_one_group(parts, each, shift):
    images = [
        shot for seed in range(parts) for shot in shots(stone(seed), min(each, 8 if shift else 99), shift)
    ]
    order = np.random.default_rng(0).permutation(len(images))
    groups, truth = found([images[i] for i in order]).groups, order // (len(images) // parts)
    np.testing.assert_array_equal(groups[:, None] == groups, truth[:, None] == truth)


def test_different_parts_and_variants_are_not_grouped(parts):
    gears, plates = (images_of(parts.train, name) for name in ("gear", "plate"))
    for images in (
        [stone(seed) for seed in range(20)],
        gears + plates,
        gears + plates[:4],
        [*gears, stone(0)],
    ):
        assert found(images).groups.tolist() == list(range(len(images)))


def test_too_few_parts_are_refused_however_many_shots_there_are():
    images = [shot for seed in range(3) for shot in shots(stone(seed), 10)]
    with pytest.raises(UserError, match="at least 4 different good images, and has 3; the others are almost"):
        dataset_stats(read_dataset(images).train).require(4)


def test_shots_of_a_single_part_are_noticed():
    assert found(shots(stone(0), 12)).one_part and not found([stone(seed) for seed in range(12)]).one_part


def test_blank_frames_are_set_aside_even_if_there_are_several():
    dark = [shots(np.full((128, 128), level, np.uint8), 1)[0] for level in (0, 20, 250)]
    images = found([*(stone(seed) for seed in range(9)), *dark])
    assert [sample.image is frame for sample, frame in zip(images.blank, dark, strict=True)] == [True] * 3
