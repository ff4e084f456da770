"""Self-attention, in the form that each backend runs fastest."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from anomaly_jax.ops.precision import contract

_FEW_TOKENS = 128
"""Up to this many tokens, the attention weights of all heads together fit a CPU's cache."""


def self_attention(qkv: Float[Array, "n t 3 heads d"], *, dtype: str) -> Float[Array, "n t heads d"]:
    """Scaled dot-product attention of every token to every token.

    Args:
        qkv: the query, the key and the value of each token and head.
        dtype: the precision of the products.

    Returns:
        The weighted mean of the values, in float32.
    """
    n, tokens, _, count, width = qkv.shape
    on_cpu = jax.default_backend() == "cpu"
    # On a CPU, rounding the weights costs more than the faster product saves.
    weights_dtype = "float32" if on_cpu else dtype

    def attend(head: Float[Array, "3 t d"]) -> Float[Array, "t d"]:
        queries, keys, values = head[0], head[1], head[2]
        logits = contract("qd,kd->qk", queries * width**-0.5, keys, dtype)
        weights = jnp.exp(logits - logits.max(axis=-1, keepdims=True))
        return contract("qk,kd->qd", weights, values, weights_dtype) / weights.sum(axis=-1, keepdims=True)

    heads = qkv.transpose(0, 3, 2, 1, 4).reshape(n * count, 3, tokens, width)
    one_at_a_time = on_cpu and tokens > _FEW_TOKENS
    mixed = jax.lax.map(attend, heads) if one_at_a_time else jax.vmap(attend)(heads)
    return mixed.reshape(n, count, tokens, width).transpose(0, 2, 1, 3)
