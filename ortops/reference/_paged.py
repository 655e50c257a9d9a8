"""PagedAttention and its gradient: packed tokens, and a cache in blocks that a table maps."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ortops.reference import _fp8
from ortops.reference._attention import Array, Attention, join_heads, split_heads
from ortops.reference._formats import Format, Grouped, Scaled, Unquantized, divide, saturate


@dataclass
class _Pool:
    """One cache and its group parameters, under the names of their outputs."""

    format: Format
    tensors: dict[str, Array]

    def write(self, slots: Array, rows: Array) -> None:
        for tensor, new in zip(self.tensors.values(), self.format.encode(rows), strict=True):
            kept = (slots >= 0) & (slots < len(by_slot(tensor)))
            by_slot(tensor)[slots[kept]] = new[kept]

    def read(self, slots: Array, op: Attention) -> Array:
        return self.format.decode(tuple(by_slot(t)[slots] for t in self.tensors.values()), op.round)


def _open_pool(name: str, cache: Array, channels: int, side: str, rest: dict[str, Any]) -> _Pool:
    """Take the inputs and attributes of the `side` "k" or "v" out of `rest`."""
    quant_type, scale = rest.pop(f"{side}_quant_type", "NONE"), rest.pop(f"{side}_scale", None)
    codes, group_size = rest.pop(f"{side}_cache_dtype", ""), rest.pop(f"{side}_group_size", 0)
    tensors = {f"{name}_out": cache.copy()}
    if quant_type == "PER_GROUP":
        params = tensors[f"{side}_group_params_out"] = rest.pop(f"{side}_group_params").copy()
        return _Pool(Grouped(codes, group_size, channels, params.dtype), tensors)
    plain = quant_type == "NONE"
    return _Pool(Unquantized(cache.dtype) if plain else Scaled(cache.dtype, scale), tensors)


def paged_attention(
    *,
    query: Array,
    key_cache: Array,
    cumulative_sequence_length: Array,
    past_seqlens: Array,
    block_table: Array,
    key: Array | None = None,
    value: Array | None = None,
    value_cache: Array | None = None,
    slot_mapping: Array | None = None,
    attention_metadata: Array | None = None,
    position_ids: Array | None = None,
    bidirectional_spans: Array | None = None,
    kv_seqlens: Array | None = None,
    q_scale: Array | None = None,
    out_scale: Array | None = None,
    rope_cache: Array | None = None,
    kv_cache_layout: str = "SEPARATE",
    v_head_size: int = 0,
    fp8_compute: int = 0,
    **rest: Any,
) -> dict[str, Array]:
    """Return `output`, `lse`, and `NAME_out` for each cache and group parameter input.

    A float8 query gives a float8 output: codes, not values. With `fp8_compute` every sequence of
    several tokens is rounded, which is the most that a kernel may do.
    """
    del attention_metadata  # a hint, which cannot change the result
    latent = kv_cache_layout == "LATENT"
    heads, kv_heads = rest["num_heads"] * (1 + rest.get("gated_query", 0)), rest["kv_num_heads"]
    packed = key is None and kv_seqlens is None
    size = query.shape[-1] // (heads + 2 * kv_heads * packed)
    v_size = v_head_size or (size if value is None else value.shape[-1] // kv_heads)

    k_scale: Array = rest.get("k_scale", np.ones(1))
    pools = [_open_pool("key_cache", key_cache, size if rope_cache is None else v_size, "k", rest)]
    if value_cache is not None:
        pools.append(_open_pool("value_cache", value_cache, v_size, "v", rest))
    if rope_cache is not None:
        pools.append(_Pool(Unquantized(rope_cache.dtype), {"rope_cache_out": rope_cache.copy()}))
    op = Attention(**rest)
    q, gate, k, v = op.split(query, key, value, packed=packed)
    if q_scale is not None:
        q = op.round(op.round(q) * q_scale)

    starts, counts = cumulative_sequence_length[:-1], np.diff(cumulative_sequence_length)
    owner = np.repeat(np.arange(len(counts)), counts)
    positions = past_seqlens[owner] + np.arange(len(q)) - starts[owner]
    turns = positions if position_ids is None else position_ids
    q = op.prepare_query(q, turns)
    if k is not None:
        k = op.prepare_key(k, turns)
        parts = [k] if v is None else [k, v]
        if rope_cache is not None:
            parts = np.split(k, [v_size], axis=-1)
        if slot_mapping is None:
            slot_mapping = slots_of(block_table, owner, positions, key_cache)
        for pool, rows in zip(pools, parts, strict=True):
            pool.write(slot_mapping, rows)

    in_fp8 = fp8_compute and all(_fp8.is_e4m3(pool.format) for pool in pools)
    # An e4m3 query needs no rounding as long as its codes can meet K's unchanged.
    is_changed = op.do_rotary or op.gated_query or op.q_norm_weight is not None or op.scale < 0
    keeps_codes = query.dtype == _fp8.E4M3 and k_scale.size == 1 and not is_changed

    v_size = v_size if latent else pools[1].read(np.arange(0), op).shape[-1]
    output, lse = np.zeros((len(q), op.num_heads, v_size)), np.zeros(q.shape[:2])
    for b, end in enumerate(past_seqlens + counts if kv_seqlens is None else kv_seqlens):
        own = slice(starts[b], starts[b] + counts[b])
        columns, slots = mapped_keys(block_table, b, end, key_cache)
        parts = [pool.read(slots, op) for pool in pools]
        keys = np.concatenate(parts, axis=-1) if latent else parts[0]
        values = keys[..., :v_size] if latent else parts[1]
        spans = None if bidirectional_spans is None else bidirectional_spans[b]
        visible = op.visible(positions[own], columns, spans)
        rows, own_gate = q[own], None if gate is None else gate[own]
        rounding = _fp8.round_probabilities if in_fp8 and counts[b] > 1 else None
        if rounding and not keeps_codes:
            rows = _fp8.round_query(rows, k_scale, kv_heads)
        result = op.attend(rows, keys, values, visible, gate=own_gate, round_probabilities=rounding)
        output[own], lse[own] = result.output, result.lse

    if query.itemsize == 1:
        output = saturate(output if out_scale is None else divide(output, out_scale), query.dtype)
    caches = {name: tensor for pool in pools for name, tensor in pool.tensors.items()}
    return {"output": join_heads(output), "lse": lse, **caches}


def paged_attention_grad(
    *,
    output_grad: Array,
    query: Array,
    key_cache: Array,
    value_cache: Array,
    cumulative_sequence_length: Array,
    past_seqlens: Array,
    block_table: Array,
    kv_seqlens: Array,
    output: Array,
    lse: Array,
    **shared: Any,
) -> dict[str, Array]:
    """Return `query_grad`, `key_cache_grad` and `value_cache_grad`."""
    op = Attention(**shared)
    q, out, d_out = (op.round(split_heads(x, op.num_heads)) for x in (query, output, output_grad))
    d_q, d_k, d_v = (np.zeros(x.shape) for x in (q, key_cache, value_cache))

    def sum_over_group(weights: Array, x: Array) -> Array:
        """(heads, queries, keys) and (queries, heads, channels) to (keys, kv heads, channels)."""
        per_head = op.round(weights.swapaxes(1, 2) @ x.swapaxes(0, 1))
        summed: Array = op.grouped(per_head).sum(axis=1)
        return summed.swapaxes(0, 1)

    for b, end in enumerate(kv_seqlens):
        own = slice(*cumulative_sequence_length[b : b + 2])
        columns, slots = mapped_keys(block_table, b, end, key_cache)
        k, v = by_slot(key_cache)[slots], by_slot(value_cache)[slots]
        visible = op.visible(past_seqlens[b] + np.arange(len(q[own])), columns)
        x = op.scores(q[own], k, visible)
        p = op.round(np.exp(np.where(visible, x - lse[own].T[..., None], -np.inf)))

        d_weighted = op.round(d_out[own] * op.output_scale)
        d_p = op.product(d_weighted.swapaxes(0, 1), op.per_query_head(v, visible).swapaxes(2, 3))
        d_x = op.round(p * (d_p - np.sum(d_out[own] * out[own], axis=-1).T[..., None]))
        if op.softcap > 0:
            d_x = op.round(d_x * (1 - (x / op.softcap) ** 2))
        d_dots = op.round(d_x * op.scale_for(q))

        d_q[own] = op.product(d_dots, op.per_query_head(k, visible)).swapaxes(0, 1)
        np.add.at(by_slot(d_k), slots, sum_over_group(d_dots, q[own]))
        np.add.at(by_slot(d_v), slots, sum_over_group(p, d_weighted))
    return {
        "query_grad": join_heads(d_q),
        "key_cache_grad": op.round(d_k),
        "value_cache_grad": op.round(d_v),
    }


def by_slot(cache: Array) -> Array:
    """A view with the axes of blocks and rows joined."""
    return cache.reshape(cache.shape[0] * cache.shape[1], *cache.shape[2:])


def slots_of(table: Array, sequences: Array | int, positions: Array, cache: Array) -> Array:
    """The slot of each position, or -1 where its block is not mapped."""
    blocks, block_size = cache.shape[:2]
    block = table[sequences, positions // block_size].astype(np.int64)
    return np.where(
        (block >= 0) & (block < blocks), block * block_size + positions % block_size, -1
    )


def mapped_keys(table: Array, sequence: int, length: int, cache: Array) -> tuple[Array, Array]:
    """The positions below `length` that have a slot, and those slots."""
    slots = slots_of(table, sequence, np.arange(length), cache)
    return np.flatnonzero(slots >= 0), slots[slots >= 0]
