"""Turned and mirrored copies are learnt only where the good images show that the part does turn."""

import numpy as np
import pytest

import rdcfa_jax
from rdcfa_jax.closed_form.copies import FLIPS, OBLIQUE, Turn, turned_copies
from tests.support import SMALL_DEFAULT, images_of, scores, spotted


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_flip_moves_pixels_and_changes_none(dtype):
    pixels = np.random.default_rng(0).integers(256, size=(5, 8, 1)).astype(dtype)
    for turn, expected in zip(FLIPS, [pixels[::-1, ::-1], pixels[:, ::-1], pixels[::-1]], strict=True):
        np.testing.assert_array_equal(turn(pixels), expected)


def test_only_the_normal_turns_are_copied_and_each_photo_has_its_share():
    mirror = Turn(0, mirrored=True)
    assert turned_copies(3, [], 100) == []
    assert turned_copies(3, [mirror], 100) == [(0, mirror), (1, mirror), (2, mirror)]
    assert len(set(turned_copies(3, FLIPS, 100))) == 9
    free = turned_copies(4, [Turn(180), *OBLIQUE], 20)
    assert np.bincount([copy.source for copy in free]).tolist() == [5] * 4
    assert not any(copy.change.mirrored for copy in free)
    assert np.diff(sorted(copy.change.degrees for copy in free)).max() < 35


def marked(image):
    """No turn or mirror of this part looks like it."""
    image = spotted(spotted(image, 60, 100, 40, 20), 60, 140, 16, 20)
    return spotted(image, 150, 60, 30, 255)


def fit(images, views):
    return rdcfa_jax.fit(images, **SMALL_DEFAULT | {"view.turned_views": views, "view.jitter": 0})


@pytest.mark.slow
def test_a_part_that_turns_is_learnt_at_new_angles(parts):
    plates = list(map(marked, images_of(parts.train, "plate")))
    angles = np.random.default_rng(0).uniform(0, 360, 14)
    turned = [Turn(angle)(plate) for angle, plate in zip(angles, plates, strict=False)]
    raw = [
        np.mean(scores(model, turned[6:])) * model.calibrations["part"].scale
        for model in (fit(turned[:6], 0), fit(turned[:6], 48))
    ]
    assert raw[1] < 0.95 * raw[0]


def test_a_part_that_never_turns_still_alarms_when_it_does(parts):
    *plates, new = map(marked, images_of(parts.train, "plate")[:7])
    model = fit(plates, 48)
    assert all(verdict.terms["patch"] > verdict.threshold for verdict in model.predict(x(new) for x in FLIPS))
