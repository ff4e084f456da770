"""The ways in which users draw an ignore mask."""

import logging

import numpy as np
import pytest
from scipy import ndimage

from anomaly_jax.data import ignore_masks
from anomaly_jax.errors import UserError
from tests.support import save

AREA = np.pad(np.ones((60, 100), bool), ((20, 120), (30, 170)))
WHITE, RED = (255, 255, 255), (237, 28, 36)


def read(source, **options):
    return ignore_masks.read_ignore_masks(source, ["part"], **options)["part"]


def photo(paint=None, background=None):
    """With a glint, and a large highlight that fades."""
    y, x = np.mgrid[:200, :300]
    light = 90 + 230 * np.exp(-((y - 140) ** 2 + (x - 220) ** 2) / 2000)
    pixels = (light[..., None] + np.random.default_rng(0).normal(0, 3, (200, 300, 3))).clip(0, 255)
    pixels[150:152, 40:60] = 255
    if background:
        pixels[np.pad(np.zeros((180, 280), bool), 10, constant_values=True)] = background
    if paint:
        pixels[AREA] = paint
    return pixels.astype(np.uint8)


@pytest.fixture
def logged(caplog, monkeypatch):
    """The command line stops the package's log from reaching pytest, and does not undo that."""
    monkeypatch.setattr(ignore_masks.log, "handlers", [caplog.handler])
    monkeypatch.setattr(ignore_masks.log, "propagate", False)
    caplog.set_level(logging.INFO, ignore_masks.log.name)
    return lambda level: [record.getMessage() for record in caplog.records if record.levelname == level]


@pytest.mark.parametrize(
    ("white", "suffix"),
    [
        (True, "png"),
        *((np.uint8(x), s) for x in (1, 240, 255) for s in ("png", "jpg") if (x, s) != (1, "jpg")),
    ]
    + [(np.uint16(x), "png") for x in (1, 4095, 65535)],
)
def test_white_on_black(tmp_path, logged, white, suffix):
    np.testing.assert_array_equal(read(save(tmp_path / f"a.{suffix}", AREA * white)), AREA)
    assert "ignores 10.0% of the frame" in logged("INFO")[0] and not logged("WARNING")


@pytest.mark.parametrize("blur", [0.7, 3])
def test_soft_edges(blur):
    assert (read(ndimage.gaussian_filter(AREA * 1.0, blur).clip(0, 1)) != AREA).mean() < 0.002


@pytest.mark.parametrize("other", [(128, 128, 128), RED])
def test_only_white_counts(other):
    drawing = np.dstack([AREA * np.uint8(255)] * 3)
    drawing[120:180, 150:280] = other
    np.testing.assert_array_equal(read(drawing), AREA)


def test_white_paint_on_a_photo_counts_and_its_highlights_do_not(tmp_path, logged):
    path = save(tmp_path / "a.png", photo(WHITE))
    for _ in range(3):
        np.testing.assert_array_equal(read(path), AREA)
    [warning] = logged("WARNING")
    assert "10.0%" in warning
    assert (read(save(tmp_path / "a.jpg", photo(WHITE))) != AREA).mean() < 0.01


def test_white_paint_on_a_photo_with_an_erased_part():
    alpha = np.full(AREA.shape, 255, np.uint8)
    alpha[100:] = 0
    np.testing.assert_array_equal(read(np.dstack([photo(WHITE), alpha])), AREA)


@pytest.mark.parametrize(
    "pixels",
    [
        photo(),
        photo(RED),
        photo(RED, background=WHITE),
        np.where(AREA[..., None], RED, 0).astype(np.uint8),
        np.where(AREA[..., None], RED, 255).astype(np.uint8),
    ],
)
def test_without_white_paint_it_is_refused(tmp_path, pixels):
    with pytest.raises(UserError, match=r"a\.png: .*white on black"):
        read(save(tmp_path / "a.png", pixels))


@pytest.mark.parametrize(("kept", "share"), [(0, "100.0%"), (6, "97.0%")])
def test_nearly_everything_is_refused(kept, share):
    mask = np.ones(AREA.shape, bool)
    mask[:kept] = False
    with pytest.raises(UserError, match=f"would ignore {share}"):
        read(mask)


def test_an_empty_mask_and_one_of_another_shape_get_a_warning(tmp_path, logged):
    assert not read(save(tmp_path / "empty.png")).any()
    read(save(tmp_path / "fits.png", AREA), sizes={"part": (400, 600)})
    read(save(tmp_path / "turned.png", AREA), sizes={"part": (600, 400)})
    empty, turned = logged("WARNING")
    assert "empty.png: marks nothing" in empty and "turned.png: is 300×200" in turned
