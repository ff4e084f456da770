import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from anomaly_jax.search import nearest, nearest_row

search = jax.jit(nearest, static_argnames=("k", "chunk", "dtype"))


def brute_force(queries, bank):
    return ((queries[:, None].astype(np.float64) - bank) ** 2).sum(-1)


@given(rows=st.integers(6, 400), k=st.integers(1, 6), chunk=st.integers(1, 8), ties=st.booleans())
def test_equals_brute_force_for_any_chunk(rows, k, chunk, ties):
    random = np.random.default_rng(rows)
    queries, bank = (random.normal(size=(n, 3)).round(0 if ties else 6).astype("f4") for n in (7, rows))
    distances, indices = search(queries, bank, k, chunk, dtype="float32")
    dense = brute_force(queries, bank)
    np.testing.assert_allclose(distances, np.sort(dense)[:, :k], atol=1e-4)
    np.testing.assert_allclose(np.take_along_axis(dense, np.asarray(indices), 1), distances, atol=1e-4)
    assert all(len(set(row)) == k for row in indices.tolist())


def test_rounded_products_find_the_neighbour_far_from_the_origin():
    random = np.random.default_rng(0)
    bank = (100 + random.normal(size=(300, 64))).astype("f4")
    queries = bank[:50] + random.normal(0, 0.3, (50, 64)).astype("f4")
    distances, indices = search(queries, bank, 1, None, dtype="bfloat16")
    assert indices[:, 0].tolist() == list(range(50))
    assert (search(bank, bank, 1, None, dtype="bfloat16")[0] >= 0).all()
    np.testing.assert_allclose(distances[:, 0], brute_force(queries, bank).min(1), atol=0.3)


def test_chunks_bound_memory():
    def scratch(chunk):
        lowered = search.lower(jnp.zeros((512, 8)), jnp.zeros((16384, 8)), 3, chunk, dtype="float32")
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert scratch(16) < scratch(512) / 4


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_float32_stays_float32_on_accelerators(platform):
    traced = search.trace(jnp.zeros((4, 8)), jnp.zeros((64, 8)), 3, None, dtype="float32")
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


def test_refuses_more_neighbours_than_rows():
    with pytest.raises(ValueError, match="3 neighbours among 2"):
        nearest(jnp.zeros((1, 2)), jnp.zeros((2, 2)), 3)


def test_nearest_row_skips_rows_that_are_not_allowed():
    bank = np.array([[0.0], [3.0], [6.0]], "f4")
    distances, indices = nearest_row(np.array([[4.0]], "f4"), bank, np.array([True, False, True]), "float32")
    assert (distances.tolist(), indices.tolist()) == ([4.0], [2])
