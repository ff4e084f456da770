import numpy as np
import pytest

from anomaly_jax.data.images import resize_image
from anomaly_jax.data.tiling import InputSpec, TileLayout, count_tiles


@pytest.mark.parametrize(
    ("size", "tiles"),
    [((1024, 1024), (1, 1)), ((3000, 4000), (3, 4)), ((2000, 8000), (2, 7)), ((200, 5000), (1, 4))],
)
def test_count_tiles(size, tiles):
    assert count_tiles(size, 1280) == tiles
    assert count_tiles(size, 0) == (1, 1)


def test_view_keeps_its_area_in_any_shape():
    assert InputSpec.fit(128, [1, 4, 9], 16, None) == InputSpec(64, 256, 16)


@pytest.mark.parametrize("tiles", [(1, 1), (1, 3), (3, 2)])
def test_joined_tiles_are_the_whole_image(tiles):
    input_spec = InputSpec(64, 96, 8)
    pixels = np.random.default_rng(0).integers(256, size=(200, 300, 3), dtype=np.uint8)
    joined = input_spec.join([tile[::8, ::8] for tile in input_spec.cut(pixels, TileLayout(tiles))], tiles)
    whole = resize_image(pixels, 8 * joined.shape[0], 8 * joined.shape[1])
    np.testing.assert_array_equal(joined, whole[::8, ::8])
