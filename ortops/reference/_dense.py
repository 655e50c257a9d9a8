"""GroupQueryAttention: a padded batch, with one contiguous cache per row."""

from typing import Any

import numpy as np

from ortops.reference._attention import Array, Attention, join_heads
from ortops.reference._formats import Format, Scaled, Unquantized


def group_query_attention(
    *,
    query: Array,
    seqlens_k: Array | None = None,
    total_sequence_length: Array | int | None = None,
    key: Array | None = None,
    value: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    position_ids: Array | None = None,
    attention_bias: Array | None = None,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    query_seqlens: Array | None = None,
    key_mask: Array | None = None,
    bidirectional_spans: Array | None = None,
    query_starts: Array | None = None,
    causal: int = 1,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    qk_output: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    **shared: Any,
) -> dict[str, Array]:
    """Return `output`, `present_key`, `present_value`, `lse` and, if asked for, `output_qk`."""
    if smooth_softmax == 1 and shared.get("head_sink") is None:
        shared["head_sink"] = np.zeros(shared["num_heads"])
    op = Attention(is_causal=causal, **shared)
    read_only = query_starts is not None
    q, gate, k, v = op.split(query, key, value, packed=key is None and not read_only)
    if read_only:  # K and V become a past to which nothing is appended
        if k is not None and v is not None:
            past_key, past_value = k.swapaxes(1, 2), v.swapaxes(1, 2)
        k = v = q[:, :0]
    assert k is not None and v is not None, "key and value come as a pair"
    batch, width, heads, _ = q.shape
    if seqlens_k is None or total_sequence_length is None:  # every key
        total = k.shape[1] if past_key is None else past_key.shape[2]
        ends = np.full(batch, total)
    else:
        total = int(np.asarray(total_sequence_length).item())
        ends = seqlens_k.reshape(-1).astype(np.int64) + 1
    counts = query_seqlens
    if counts is None:  # a row shorter than the step is a first prompt, padded on the right
        counts = np.full(batch, width) if read_only else np.minimum(ends, width)
    starts = ends - counts if query_starts is None else np.broadcast_to(query_starts, batch)

    def open_cache(
        past: Array | None, new: Array, quant_type: str, scale: Array | None
    ) -> tuple[Format, Array]:
        """The format, and the present cache as (batch, rows, kv heads, channels)."""
        storage: Format = Unquantized(query.dtype)
        if quant_type != "NONE" and scale is not None:
            codes = np.dtype(np.uint8 if kv_cache_bit_width == 4 else np.int8)
            storage = Scaled(codes if past is None else past.dtype, scale)
        old = storage.encode(new[:, :0])[0] if past is None else past.swapaxes(1, 2)
        room = 0 if sliding_window_cache else max(total - old.shape[1], 0)
        return storage, np.concatenate([old, np.zeros((batch, room, *old.shape[2:]), old.dtype)], 1)

    k_format, k_cache = open_cache(past_key, k, k_quant_type, k_scale)
    v_format, v_cache = open_cache(past_value, v, v_quant_type, v_scale)

    def held(length: int) -> int:
        return rows_held(length, k_cache.shape[1], op.local_window_size)

    def append(cache: Array, storage: Format, new: Array, end: int) -> Array:
        """Add `new` to one row's cache, and return the values that this step can attend to."""
        if read_only:
            return storage.decode((cache[:end],), op.round)
        rows = np.concatenate([cache[: held(end - len(new))], storage.encode(new)[0]])
        cache[: held(end)] = rows[len(rows) - held(end) :]
        return storage.decode((rows,), op.round)

    value_size = v_format.decode((v_cache[:, :0],), op.round).shape[-1]
    output = np.zeros((batch, width, heads, value_size))
    lse = np.full((batch, width, heads), -np.inf)
    output_qk = np.zeros((batch, heads, width, total if qk_output else 0))
    for b, (count, end) in enumerate(zip(counts.tolist(), ends.tolist(), strict=True)):
        positions = starts[b] + np.arange(count)
        turns = positions if position_ids is None else position_ids[..., b, :count]
        new_k = op.prepare_key(k[b, :count], turns) if k.shape[1] else k[b]
        keys = append(k_cache[b], k_format, new_k, end)
        values = append(v_cache[b], v_format, v[b, :count], end)

        columns = slice(end - len(keys), end)
        spans = None if bidirectional_spans is None else bidirectional_spans[b]
        visible = op.visible(positions, np.arange(end)[columns], spans)
        if key_mask is not None:
            visible &= key_mask[b, columns]
        bias = None
        if attention_bias is not None:
            bias = attention_bias[b % len(attention_bias), :, :count, columns]
        queries = op.prepare_query(q[b, :count], turns)
        row_gate = None if gate is None else gate[b, :count]
        result = op.attend(queries, keys, values, visible, bias, row_gate)

        output[b, :count], lse[b, :count] = result.output, result.lse
        if qk_output:
            matrix = result.scores if qk_output == 1 else result.probabilities
            output_qk[b, :, :count, columns] = np.where(visible, matrix, 0)

    return {
        "output": join_heads(output),
        "present_key": np.ascontiguousarray(k_cache.swapaxes(1, 2)),
        "present_value": np.ascontiguousarray(v_cache.swapaxes(1, 2)),
        "lse": lse,
    } | ({"output_qk": output_qk} if qk_output else {})


def rows_held(length: int, capacity: int, window: int) -> int:
    """How many of `length` tokens a cache holds. Only a window-sized one is ever outgrown."""
    if length <= capacity:
        return length
    return window + (length - capacity - 1) % (capacity - window + 1)
