"""The operators without a cache: RaggedAttention and MergeAttention."""

from typing import Any

import numpy as np

from ortops.reference._attention import Array, Attention, join_heads, split_heads


def ragged_attention(
    *,
    query: Array,
    key: Array,
    value: Array,
    cumulative_query_length: Array,
    cumulative_key_length: Array,
    query_starts: Array | None = None,
    **shared: Any,
) -> dict[str, Array]:
    """Return `output` and `lse`."""
    op = Attention(**shared)
    q = op.round(split_heads(query, op.num_heads))
    k, v = split_heads(key, op.kv_num_heads), split_heads(value, op.kv_num_heads)
    output, lse = np.zeros((*q.shape[:2], v.shape[-1])), np.zeros(q.shape[:2])
    for b in range(len(cumulative_query_length) - 1):
        own = slice(*cumulative_query_length[b : b + 2])
        rows = slice(*cumulative_key_length[b : b + 2])
        queries, keys = len(q[own]), len(k[rows])
        start = keys - queries if query_starts is None else query_starts[b]
        visible = op.visible(start + np.arange(queries), np.arange(keys))
        result = op.attend(q[own], k[rows], v[rows], visible)
        output[own], lse[own] = result.output, result.lse
    return {"output": join_heads(output), "lse": lse}


def merge_attention(
    *, output_a: Array, lse_a: Array, output_b: Array, lse_b: Array
) -> dict[str, Array]:
    """Return `output` and `lse` over the keys of both parts."""
    lse = np.logaddexp(lse_a.astype(np.float64), lse_b.astype(np.float64))

    def share(output: Array, part: Array) -> Array:
        weight = np.exp(part - np.where(np.isneginf(lse), 0, lse))
        heads = split_heads(output.astype(np.float64), lse.shape[-1])
        return join_heads(np.where(np.isneginf(part)[..., None], 0, heads) * weight[..., None])

    return {"output": share(output_a, lse_a) + share(output_b, lse_b), "lse": lse}
