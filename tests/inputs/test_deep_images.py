"""Colour of more than 8 bits, the forms of TIFF, and files that are not images."""

import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from anomaly_jax.data.images import Encoded, read_image, resize_image
from anomaly_jax.errors import UnreadableImage
from tests.support import save, street, write_video
from tests.tiffs import MIN_IS_WHITE, PLANAR, REDUCED, write_tiff

NOISE = np.random.default_rng(0).integers(2**16, size=(40, 60, 3), dtype=np.uint16)
GREY = street(0, 1)[0]
SUFFIXES = ["png", "tiff", "ppm", "jp2"]


def write_colour(path, pixels):
    lossless = [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000] if path.suffix == ".jp2" else []
    assert cv2.imwrite(str(path), np.dstack([pixels[..., 2::-1], pixels[..., 3:]]), lossless)
    return path


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("bits", [12, 14, 16])
def test_colour_keeps_every_bit(tmp_path, suffix, bits):
    path = write_colour(tmp_path / f"a.{suffix}", pixels := NOISE >> (16 - bits))
    with Image.open(path) as opened:
        for source in (path, Encoded("upload", lambda: io.BytesIO(path.read_bytes())), opened, opened):
            np.testing.assert_array_equal(read_image(source), pixels, strict=True)


def test_a_model_of_8_bits_sees_the_top_8_of_16(tmp_path):
    deep = read_image(write_colour(tmp_path / "a.png", NOISE))
    top = (NOISE >> 8).astype(np.uint8)
    np.testing.assert_allclose(resize_image(deep, 40, 60), resize_image(top, 40, 60), atol=1.01 / 255)


def test_a_declared_depth_is_scaled_alike_in_grey_and_colour(tmp_path):
    pixels = (NOISE >> 4).astype(">u2")
    (tmp_path / "a.ppm").write_bytes(b"P6 60 40 4095\n" + pixels.tobytes())
    (tmp_path / "a.pgm").write_bytes(b"P5 60 40 4095\n" + pixels[..., 0].tobytes())
    red, grey = read_image(tmp_path / "a.ppm")[..., :1], read_image(tmp_path / "a.pgm")
    np.testing.assert_allclose(red.astype(int), grey.astype(int), atol=1)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_cut_file_of_deep_colour_is_named(tmp_path, suffix):
    path = write_colour(tmp_path / f"cut.{suffix}", NOISE)
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(UnreadableImage, match=f"cut.{suffix}"):
        read_image(path)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_deep_colour_is_turned_upright(tmp_path, orientation):
    red = Image.fromarray(NOISE[..., 0])
    red.getexif()[0x0112] = orientation
    chunk = b"eXIf" + red.getexif().tobytes().removeprefix(b"Exif\0\0")
    chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    png = write_colour(tmp_path / "a.png", NOISE)
    png.write_bytes(png.read_bytes()[:33] + chunk + png.read_bytes()[33:])
    for path in (png, write_tiff(tmp_path / "a.tif", (NOISE, {274: orientation}))):
        np.testing.assert_array_equal(read_image(path)[..., 0], ImageOps.exif_transpose(red))


@pytest.mark.parametrize("suffix", ["png", "tiff"])
def test_deep_colour_with_transparency(tmp_path, suffix):
    alpha = np.where(np.tri(40, 60), 65535, 0).astype(np.uint16)
    path = write_colour(tmp_path / f"a.{suffix}", np.dstack([NOISE, alpha]))
    np.testing.assert_array_equal(read_image(path), NOISE * (alpha[..., None] > 0))


def test_where_only_8_bits_can_be_read_they_must_hold_the_picture(tmp_path):
    np.testing.assert_array_equal(read_image(write_tiff(tmp_path / "a.tif", (NOISE, PLANAR))), NOISE >> 8)
    planar = write_tiff(tmp_path / "a.tif", (NOISE >> 2, PLANAR))
    for path in (planar, save(tmp_path / "a.sgi", (NOISE >> 12).astype(np.uint8), bpc=2)):
        with pytest.raises(UnreadableImage, match="16 bits of colour"):
            read_image(path)


@pytest.mark.parametrize("tags", [REDUCED, {}])
@pytest.mark.parametrize("place", [0, 1, 2])
@pytest.mark.parametrize("main", [GREY, GREY * np.uint16(16), np.dstack([GREY * np.uint16(64)] * 3)])
def test_thumbnails_are_passed_over(tmp_path, tags, place, main):
    pages = [(np.asarray(Image.fromarray(GREY).reduce(factor)), tags) for factor in (2, 4)]
    pages.insert(place, (main, {}))
    np.testing.assert_array_equal(read_image(write_tiff(tmp_path / "a.tif", *pages)), np.atleast_3d(main))


def test_a_smaller_page_of_something_else_is_no_thumbnail(tmp_path):
    with pytest.raises(UnreadableImage, match="several frames"):
        read_image(write_tiff(tmp_path / "a.tif", (GREY, {}), (NOISE[..., 0], {})))


@pytest.mark.parametrize("order", "<>")
def test_min_is_white_is_inverted_at_any_depth(tmp_path, order):
    for stored, white in ((GREY, 255), (NOISE[..., 0], 65535)):
        path = write_tiff(tmp_path / "a.tif", (stored, MIN_IS_WHITE), order=order)
        np.testing.assert_array_equal(read_image(path)[..., 0], white - stored)


def test_signed_values_are_kept_or_refused_but_never_shifted(tmp_path):
    signed = (NOISE[..., 0] >> 4).astype(np.int16)
    for source in (signed, write_tiff(tmp_path / "a.tif", (signed, {}))):
        np.testing.assert_array_equal(read_image(source)[..., 0], NOISE[..., 0] >> 4, strict=True)
    with pytest.raises(UnreadableImage, match=r"a\.tif.*negative values.*fixed offset"):
        read_image(write_tiff(tmp_path / "a.tif", (signed - 2048, {})))


@pytest.mark.parametrize("name", ["a.dng", "a.NEF", "a.cr2", "a.arw", "a.dcm", "a.exr", "a.heic"])
def test_an_unsupported_format_is_named_even_if_its_preview_opens(tmp_path, name):
    with pytest.raises(UnreadableImage, match="not supported; convert it to PNG or TIFF"):
        read_image(write_tiff(tmp_path / name, (GREY, {})))


@pytest.mark.parametrize("tags", [{50706: [1, 4]}, REDUCED | {330: 8}])
def test_a_raw_file_under_another_name(tmp_path, tags):
    with pytest.raises(UnreadableImage, match="only its preview"):
        read_image(write_tiff(tmp_path / "a.tif", (GREY, tags)))


def test_a_video_is_not_called_damaged(tmp_path):
    with pytest.raises(UnreadableImage, match=r"a\.mkv.*is a video.*trained on video"):
        read_image(write_video(tmp_path / "a.mkv", street(0, 2)))
