import numpy as np
import pytest
from ml_collections import ConfigDict

from anomaly_jax.models.maps import follow_edges, scored_map

HALVES = np.broadcast_to((np.arange(16) < 8)[:, None], (16, 16, 3)).astype(np.float32)


def test_no_value_crosses_an_edge_or_comes_from_outside_the_image():
    values = 1 + 4 * HALVES[..., 0]
    np.testing.assert_allclose(follow_edges(values, HALVES, 3), values, rtol=1e-6)


def test_a_slope_steepens_at_an_edge_and_the_score_stays():
    config = ConfigDict(dict(zoom=4, sigma=0.0, top_pixels=4, sharpen=0, edge_radius=3))
    patches = np.tile(np.float32([4, 3, 2, 1]), (4, 1))
    plain, guided = (scored_map(patches, config, 1.0, view=view) for view in (None, HALVES))
    steps = [float(x.values[5, 7] - x.values[5, 8]) for x in (plain, guided)]
    assert steps[1] > 2 * steps[0] and guided.score == pytest.approx(plain.score)
