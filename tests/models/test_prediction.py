import numpy as np

from anomaly_jax.models.prediction import Prediction, Region, drop_small_regions, segment

# A glaring defect with a wide fringe, and a faint one.
MAP = np.array([[1, 2.5, 2.5, 12, 9, 2.5, 1, 3, 1]], np.float32)


def test_a_glaring_defect_is_outlined_without_its_fringe():
    assert np.flatnonzero(segment(MAP, 2)).tolist() == [3, 4, 7]


def test_regions_come_worst_first():
    verdict = Prediction(12.0, 2.2, 2.0, "a", MAP.shape, MAP)
    assert verdict.regions == [Region((3, 0, 5, 1), 2, 12.0), Region((7, 0, 8, 1), 1, 3.0)]


def test_small_regions_go_with_their_fringe():
    frame = np.pad(MAP, ((0, 5), (0, 0)))
    assert np.flatnonzero(drop_small_regions(frame, 2, min_area=2) > 2).tolist() == [1, 2, 3, 4, 5]
    assert drop_small_regions(frame, 2, min_area=3).max() < 2


def test_small_regions_all_over_the_image_stay():
    speckled = np.tile(np.array([[9, 1], [1, 1]], np.float32), (8, 8))
    assert drop_small_regions(speckled, 2, min_area=3).max() == 9
