"""Where Pillow, PyAV and OpenCV behave otherwise than a caller would assume."""

import av
import numpy as np
import pytest
from PIL import Image, ImageOps

from anomaly_jax.config import load_config
from anomaly_jax.data.images import read_image
from anomaly_jax.data.layout.listing import images_in
from anomaly_jax.data.tiling import InputSpec
from anomaly_jax.data.video.frames import read_frames
from anomaly_jax.errors import UnreadableImage
from cman_jax.video.motion import CELL, Motion
from tests.support import save, steps_of, street, write_video

GREY = street(0, 1)[0]


@pytest.mark.parametrize("suffix", ["png", "tiff", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_orientation_is_applied_once(tmp_path, suffix, orientation):
    image = Image.fromarray(GREY)
    image.getexif()[0x0112] = orientation
    image.save(path := tmp_path / f"a.{suffix}", exif=image.getexif(), lossless=True)
    np.testing.assert_array_equal(read_image(path)[..., 0], ImageOps.exif_transpose(image))


def test_cmyk_is_read_as_colour(tmp_path):
    Image.fromarray(GREY).convert("CMYK").save(tmp_path / "a.tiff")
    np.testing.assert_array_equal(read_image(tmp_path / "a.tiff"), np.dstack([GREY] * 3))


def test_postscript_is_never_handed_to_ghostscript(tmp_path):
    with pytest.raises(UnreadableImage, match="not in a format"):
        read_image(save(tmp_path / "a.png", GREY, format="EPS"))


def test_a_phones_photo_is_named_rather_than_passed_over(tmp_path):
    (tmp_path / "IMG_1.HEIC").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    with pytest.raises(UnreadableImage, match=r"IMG_1\.HEIC"):
        read_image(*images_in(tmp_path))


@pytest.mark.parametrize("pixels", ["gray12le", "gray16le"])
def test_a_deep_video_has_the_values_of_its_frames(tmp_path, pixels):
    frames = street(0, 3).astype(np.uint16) * 16
    decoded = np.stack(list(read_frames(write_video(tmp_path / "a.mkv", frames, pixels=pixels))))
    np.testing.assert_array_equal(decoded[..., 0], frames)


def test_a_title_that_is_not_utf_8(tmp_path):
    with av.open(tmp_path / "a.avi", "w") as container:
        container.metadata["title"] = "Hof sud"
        stream = container.add_stream("ffv1", 10, width=128, height=96, pix_fmt="gray")
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(GREY, "gray")), *stream.encode()])
    (tmp_path / "a.avi").write_bytes((tmp_path / "a.avi").read_bytes().replace(b"Hof sud", b"Hof s\xfcd"))
    np.testing.assert_array_equal(next(read_frames(tmp_path / "a.avi"))[..., 0], GREY)


@pytest.mark.parametrize("pixels", ["yuv420p", "yuvj420p"])
def test_limited_and_full_range_give_the_same_greys(tmp_path, pixels):
    ramp = np.tile(np.arange(256, dtype=np.uint8), (2, 32, 1))
    frame = next(read_frames(write_video(tmp_path / "a.mp4", ramp, "h264", pixels, crf="0")))
    np.testing.assert_allclose(frame[..., 1], ramp[0].astype(int), atol=3)


@pytest.mark.parametrize("aspect", [0.01, 1, 100])
def test_the_smallest_views_are_not_too_small_for_the_flow(aspect):
    """OpenCV's DIS crashes on an image with too few rows for its pyramid."""
    windows = list(
        Motion(load_config("cman_video"), InputSpec.fit(64, [aspect], CELL, None))(
            steps_of(street(0, 6)[..., None])
        )
    )
    assert len(windows) == 2 and np.isfinite(windows[0].samples).all()
