import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from anomaly_jax.data.tiling import InputSpec, TileLayout
from anomaly_jax.data.zoom import Window


def window(top, left=0.25):
    return Window(*np.float32([(top, left), (0.25, 0.5), (2, 1.5)]))


def ramps(height, width):
    """Each pixel holds its own position, as shares of the frame."""
    return (np.indices((height, width), np.float32).transpose(1, 2, 0) + 0.5) / np.float32([height, width])


def test_the_window_gets_its_share_and_nothing_is_cropped():
    zoomed = np.asarray(window(0.375).zoomed(ramps(128, 96), (64, 64)))
    # Half of the rows show a quarter of the frame, and three quarters of the columns show half of it.
    centres = (np.arange(64) + 0.5) / 64
    rows = np.interp(centres, [0, 0.25, 0.75, 1], [0, 0.375, 0.625, 1])
    columns = np.interp(centres, [0, 0.125, 0.875, 1], [0, 0.25, 0.75, 1])
    np.testing.assert_allclose(zoomed[:, 0, 0], rows, atol=0.002)
    np.testing.assert_allclose(zoomed[0, :, 1], columns, atol=0.002)


@given(st.floats(0, 0.75), st.floats(0, 0.5))
def test_a_map_is_restored_to_the_frames_own_pixels(top, left):
    frame, own = ramps(128, 96), window(top, left)
    zoomed = own.zoomed(frame, (64, 64))
    for axis in (0, 1):
        np.testing.assert_allclose(own.restored(zoomed[..., axis]), frame[..., axis], atol=0.012)


@pytest.mark.parametrize("tiles", [(1, 1), (2, 3)])
def test_the_mask_is_painted_before_the_zoom(tiles):
    pixels, mask = np.zeros((200, 200, 3), np.uint8), np.zeros((20, 20), bool)
    pixels[:50], mask[:5] = 255, True
    layout = TileLayout(tiles, mask, np.zeros(3, np.float32), window(0.375))
    assert np.abs(InputSpec(64, 64, 4).cut(pixels, layout)).max() < 1e-6
