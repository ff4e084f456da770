import jax
import numpy as np
import pytest

from anomaly_jax.parallel import devices


@pytest.mark.parametrize("count", [1, 3])
def test_map_batched_gives_a_tree_for_each_item_whether_traced_or_not(count):
    function = jax.tree_util.Partial(lambda x: {"double": 2 * x, "sum": x.sum()})
    items = [np.full(2, index, np.float32) for index in range(count)]
    results = devices.map_batched(function, items)
    traced = jax.jit(lambda items: devices.map_batched(function, items))(items)
    assert not devices.is_traced(results)
    for found in (results, jax.device_get(traced)):
        np.testing.assert_equal(found, [function(item) for item in items])
