import numpy as np
import pytest
from PIL import Image

from anomaly_jax.data.images import read_image, read_mask, resize_image, white_level
from anomaly_jax.errors import UnreadableImage
from tests.support import save

GREY = np.random.default_rng(0).integers(256, size=(20, 30), dtype=np.uint8)


def seen(source, white=None):
    return resize_image(read_image(source), 16, 16, white)


@pytest.mark.parametrize("suffix", ["png", "bmp", "tiff", "webp"])
@pytest.mark.parametrize("mode", ["L", "P", "RGB", "RGBA"])
def test_every_lossless_form_gives_the_same_pixels(tmp_path, suffix, mode):
    image = Image.fromarray(GREY).convert(mode)
    image.save(path := tmp_path / f"a.{suffix}", lossless=True)
    np.testing.assert_array_equal(seen(path), seen(GREY))
    np.testing.assert_array_equal(seen(image), seen(GREY))


@pytest.mark.parametrize(
    "array", [GREY[..., None], GREY / 255, GREY.astype(">u2") * 257, np.dstack([GREY] * 3)]
)
def test_arrays(array):
    np.testing.assert_array_equal(seen(array), seen(GREY))


@pytest.mark.parametrize("suffix", ["png", "tiff", "pgm"])
def test_twelve_bits_keep_their_contrast_and_never_saturate(tmp_path, suffix):
    smooth = np.tile(np.linspace(0, 4095, 16).astype(np.uint16), (16, 1))
    path = save(tmp_path / f"a.{suffix}", smooth)
    np.testing.assert_allclose(seen(path, white_level(3000))[..., 0], smooth / 4095, atol=1e-6)
    assert seen(path, white=1023).max() > 4


def test_exif_orientation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = save(tmp_path / "a.jpg", np.rot90(GREY), exif=exif, quality=100)
    np.testing.assert_allclose(read_image(path)[..., 0], GREY.astype(int), atol=3)


@pytest.mark.parametrize(("value", "suffix"), [(1, "png"), (240, "bmp"), (255, "png"), (255, "jpg")])
def test_masks(tmp_path, value, suffix):
    mask = np.pad(np.ones((9, 9), bool), 5)
    np.testing.assert_array_equal(read_mask(save(tmp_path / f"m.{suffix}", mask * np.uint8(value))), mask)


@pytest.mark.parametrize("keep", [0, 0.5])
@pytest.mark.parametrize("suffix", ["png", "jpg", "bmp", "tiff"])
def test_a_cut_file_is_named(tmp_path, suffix, keep):
    path = save(tmp_path / f"cut.{suffix}", GREY)
    path.write_bytes(path.read_bytes()[: int(keep * path.stat().st_size)])
    with pytest.raises(UnreadableImage, match=f"cut.{suffix}"):
        read_image(path)


@pytest.mark.parametrize(
    "array", [GREY * 1.0, GREY * np.nan, np.zeros((3, 20, 30), "u1"), GREY[0], GREY[:0], None]
)
def test_ambiguous_arrays_are_refused(array):
    with pytest.raises(UnreadableImage):
        read_image(array)


def test_pages_that_would_go_uninspected_are_refused(tmp_path):
    path = save(tmp_path / "a.tiff", GREY, save_all=True, append_images=[Image.fromarray(GREY)])
    with pytest.raises(UnreadableImage, match="several frames"):
        read_image(path)
