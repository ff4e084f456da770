"""What is hidden under alpha has no effect, in photos and in masks."""

import numpy as np
import pytest
from PIL import Image

from anomaly_jax.data.ignore_masks import read_ignore_masks
from anomaly_jax.data.images import read_image, read_mask
from anomaly_jax.errors import UnreadableImage
from tests.support import save

PHOTO = np.random.default_rng(0).integers(256, size=(40, 60, 3), dtype=np.uint8)
AREA = np.pad(np.ones((10, 20), bool), ((5, 25), (10, 30)))


def both_readings(source):
    return read_mask(source), read_ignore_masks(source, ["part"])["part"]


@pytest.mark.parametrize("channels", [1, 3])
def test_erased_pixels_are_black(tmp_path, channels):
    colour = PHOTO[..., :channels]
    erased = np.dstack([colour, ~AREA * np.uint8(255)])
    files = [save(tmp_path / f"a.{suffix}", erased) for suffix in ("png", "tiff")]
    for source in (erased, erased / 255, Image.fromarray(erased), *files):
        assert (read_image(source) == colour * ~AREA[..., None]).all()


def test_half_transparent_is_half_as_bright():
    assert read_image(np.array([[[200, 255], [200, 128]]], np.uint8)).ravel().tolist() == [200, 100]


@pytest.mark.parametrize(("dtype", "key"), [(np.uint8, 200), (np.uint16, 4000)])
def test_a_value_that_a_png_declares_transparent(tmp_path, dtype, key):
    path = save(tmp_path / "a.png", np.where(AREA, key, 7).astype(dtype), transparency=key)
    np.testing.assert_array_equal(read_image(path)[..., 0], 7 * ~AREA)


def test_a_constant_fourth_channel_hides_nothing_unless_it_is_zero():
    deep = PHOTO * np.uint16(16)
    np.testing.assert_array_equal(read_image(np.dstack([deep, np.full(AREA.shape, 4095, np.uint16)])), deep)
    with pytest.raises(UnreadableImage, match=r"wholly transparent.*padding"):
        read_image(np.dstack([PHOTO, np.zeros(AREA.shape, np.uint8)]))


@pytest.mark.parametrize("hidden", [0, 255, PHOTO])
@pytest.mark.parametrize("paint", [(0, 0, 0, 255), (255, 255, 255, 255), (255, 0, 0, 80)])
@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_a_mask_on_a_transparent_layer(tmp_path, hidden, paint, mode):
    layer = np.zeros((*AREA.shape, 4), np.uint8)
    layer[..., :3], layer[AREA] = hidden, paint
    Image.fromarray(layer).convert(mode).save(tmp_path / "a.png")
    for mask in both_readings(tmp_path / "a.png"):
        np.testing.assert_array_equal(mask, AREA)


def test_a_mask_with_a_transparent_palette_entry(tmp_path):
    image = Image.fromarray(AREA.astype(np.uint8))
    image.putpalette([255, 255, 255, 0, 0, 0])
    image.save(tmp_path / "a.png", transparency=0)
    for mask in both_readings(tmp_path / "a.png"):
        np.testing.assert_array_equal(mask, AREA)


@pytest.mark.parametrize("corner", [0, 255])
def test_white_on_black_with_an_alpha_channel(corner):
    drawing = np.dstack([AREA, np.ones_like(AREA)]) * np.uint8(255)
    drawing[-4:, -4:, 1] = corner
    for mask in both_readings(drawing):
        np.testing.assert_array_equal(mask, AREA)


def test_an_empty_layer_marks_nothing():
    assert not np.any(both_readings(np.dstack([PHOTO, np.zeros(AREA.shape, np.uint8)])))
