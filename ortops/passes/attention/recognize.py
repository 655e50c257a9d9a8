"""Puts the findings about one anchor together as descriptions of its block."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ortops.passes.analysis.evaluator import FLOATS
from ortops.passes.analysis.interface import appended, cached_input, uncast
from ortops.passes.analysis.shapes import Lab
from ortops.passes.attention.anchors import Anchor, operand_taps
from ortops.passes.attention.block import Block, Cache, Tap
from ortops.passes.attention.masks import MaskNamer
from ortops.passes.attention.operands import taps_downstream, taps_upstream, without_repeats
from ortops.passes.attention.rotary import same_rotary
from ortops.passes.attention.scores import scoring
from ortops.passes.graph.flow import Unproven, attribute, operand, operands


@dataclass(frozen=True)
class _Source:
    """The taps of K or V. Behind a cache they hold the new tokens, and `scale` comes after it."""

    taps: list[Tap]
    cache: Cache | None = None
    scale: float = 1.0


def describe(
    lab: Lab, masks: MaskNamer, anchor: Anchor, taken: set[ir.Value], extended: bool
) -> list[Block]:
    """Descriptions of the block, the one that absorbs most first.

    `taken` are the pasts that another node appends to already. `extended` allows what only the
    ortops operator can absorb.
    """
    query, key, value, output = operand_taps(lab, anchor)
    scores = scoring(lab, anchor, query.heads, query.head_size)
    visibility, bias = masks.resolve(scores.terms, scores.causal)
    all_terms = (*scores.terms, *scores.zeroed)
    if scores.zeroed and masks.resolve(all_terms, scores.causal) != (visibility, bias):
        raise Unproven("it clears probabilities that its mask does not hide")
    needs = [query.value, *(term.value for term in bias)]
    keys, values = _sources(lab, anchor, without_repeats(key), without_repeats(value), taken, needs)
    caches = (keys.cache, values.cache) if keys.cache and values.cache else None
    read_only = caches is None and lab.main.sizes.past > 0
    borrowed = read_only and _past_of(lab, keys.taps[-1].value) in taken
    queries, outputs = taps_upstream(lab, query), taps_downstream(lab, output)
    dtype = lab.dtype(caches[0].past if caches else values.taps[-1].value)
    if dtype not in FLOATS:
        raise Unproven(f"it computes in {dtype}")

    common = functools.partial(
        Block,
        dtype=dtype,
        caches=caches,
        read_only=read_only,
        softcap=scores.softcap,
        sinks=scores.sinks,
        visibility=visibility,
        bias=bias,
    )
    key_taps = [tap for tap in keys.taps if tap.scale == 1 or not caches]
    value_taps = [tap for tap in values.taps if tap.scale == 1]
    blocks = []
    for rich in (True, False) if extended and (borrowed or not read_only) else (False,):
        for q_taps, k_taps, v_taps in _agreeing(lab, queries, key_taps, value_taps, rich, borrowed):
            packed = _packed(lab, q_taps, k_taps, v_taps, dtype) if rich else None
            gate = _gate(lab, q_taps, outputs, dtype) if rich and not packed else None
            q, k, v = packed or (
                gate[0] if gate else _best(lab, q_taps, dtype),
                _best(lab, k_taps, dtype, read_only),
                _best(lab, v_taps, dtype, read_only),
            )
            if q and k and v:
                output = gate[1] if gate else next(tap for tap in reversed(outputs) if tap.order)
                scale = scores.scale * q.scale * k.scale * keys.scale
                blocks.append(common(q, k, v, output, scale, packed=bool(packed), gated=bool(gate)))
                break
    if not blocks:
        raise Unproven("its Q, K and V do not come as plain heads of one type")
    return blocks


def _sources(
    lab: Lab, anchor: Anchor, key: Tap, value: Tap, taken: set[ir.Value], needs: Sequence[ir.Value]
) -> tuple[_Source, _Source]:
    """`needs` are the node's other operands, which cannot wait for a cache that it appends to."""
    node = anchor.node
    if anchor.is_standard and (past_key := operand(node, 4)) and (past_value := operand(node, 5)):
        outputs = [output if output.name else None for output in node.outputs] + [None] * 2
        return (
            _Source(taps_upstream(lab, key), Cache(past_key, outputs[1])),
            _Source(taps_upstream(lab, value, False), Cache(past_value, outputs[2])),
        )
    if key.index_bhsd.shape[2] != lab.main.sizes.total:
        raise Unproven("its keys are not the sequence's past and new tokens")
    keys = _Source(taps_upstream(lab, key, arithmetic=not lab.main.sizes.past))
    values = _Source(taps_upstream(lab, value, arithmetic=False))
    new_keys, new_values = (_behind_cache(lab, s.taps[-1], s is keys) for s in (keys, values))
    if not (new_keys and new_keys.cache and new_values and new_values.cache):
        return keys, values
    needs = [*needs, new_keys.taps[0].value, new_values.taps[0].value]
    if any(lab.flow.between(s.taps[-1].value, need) for s in (keys, values) for need in needs):
        return keys, values
    pasts = {new_keys.cache.past, new_values.cache.past}
    alike = new_keys.taps[0].heads == new_values.taps[0].heads and new_values.scale == 1
    if alike and len(pasts - taken) == 2 and len(set(map(lab.dtype, pasts))) == 1:
        return new_keys, new_values
    return keys, values


def _past_of(lab: Lab, value: ir.Value) -> ir.Value | None:
    node = value.producer()
    return cached_input(lab.flow, node) if node and node.op_type == "Concat" else None


def _behind_cache(lab: Lab, tap: Tap, arithmetic: bool) -> _Source | None:
    """The new tokens' taps, if `tap` is a past with them appended."""
    node, shape = tap.value.producer(), lab.main.shape(tap.value)
    if node is None or node.op_type != "Concat" or len(parts := appended(lab.flow, node)) != 2:
        return None
    past, sizes = cached_input(lab.flow, node), lab.main.sizes
    if uncast(past) not in lab.interface.pasts:
        return None
    for reader in lab.flow.readers[tap.value]:
        if reader.op_type == "Slice" and lab.dims(reader.outputs[0]) is None:
            raise Unproven("the export crops its cache to a window")
    by_head = shape == tap.index_bhsd.shape and tap.has_order("bhsd")
    if not by_head or attribute(node, "axis") % 4 != 2:
        return None
    index = np.arange(tap.size // sizes.total * sizes.new).reshape(*shape[:2], sizes.new, -1)
    taps = taps_upstream(lab, Tap(parts[1], index, index.size), arithmetic)
    return _Source([t for t in taps if t.heads == tap.heads], Cache(past, tap.value), tap.scale)


def _agreeing(
    lab: Lab,
    queries: Sequence[Tap],
    keys: Sequence[Tap],
    values: Sequence[Tap],
    rich: bool,
    borrowed: bool,
) -> Iterator[tuple[list[Tap], list[Tap], list[Tap]]]:
    """The taps that one node can serve: it turns Q and K alike, and K and V have equal heads.

    Keys `borrowed` from another layer's cache are turned already.
    """
    q_turn, k_turn = queries[-1].rotary, keys[-1].rotary
    shared = rich and q_turn and (borrowed or (k_turn and same_rotary(lab, q_turn, k_turn)))
    for turning in (True, False) if shared else (False,):
        q_taps, k_taps = (
            [tap for tap in taps if bool(tap.rotary) == turned and (rich or not tap.norm)]
            for taps, turned in ((queries, turning), (keys, turning and not borrowed))
        )
        for heads in sorted({tap.heads for tap in k_taps} & {tap.heads for tap in values}):
            yield (
                [tap for tap in q_taps if tap.heads == queries[0].heads],
                [tap for tap in k_taps if tap.heads == heads],
                [tap for tap in values if tap.heads == heads],
            )


def _best(lab: Lab, taps: Sequence[Tap], dtype: ir.DataType, by_head: bool = False) -> Tap | None:
    """The tap that absorbs most, and then needs the fewest nodes to suit the operator."""
    order = "bhsd" if by_head else "bshd"

    def merit(tap: Tap) -> tuple[bool, ...]:
        ready = tap.has_order(order)
        return tap.norm is not None, ready, ready and len(lab.main.shape(tap.value)) == 3 + by_head

    usable = [tap for tap in reversed(taps) if lab.dtype(tap.value) == dtype and tap.order]
    return max(usable, key=merit, default=None)


def _side_by_side(taps: Sequence[Tap], axis: int) -> bool:
    """Whether their tensor holds just these taps, joined along heads or channels."""
    if len({(*t.index_bhsd.shape[:axis], *t.index_bhsd.shape[axis + 1 :]) for t in taps}) > 1:
        return False
    joined = np.concatenate([tap.index_bhsd for tap in taps], axis)
    return replace(taps[0], index_bhsd=joined).has_order("bshd")


def _packed(
    lab: Lab, queries: Sequence[Tap], keys: Sequence[Tap], values: Sequence[Tap], dtype: ir.DataType
) -> tuple[Tap, Tap, Tap] | None:
    key_at, value_at = ({tap.value: tap for tap in taps} for taps in (keys, values))
    shared = [q for q in queries if q.value in key_at and q.value in value_at]
    for q in sorted(shared, key=lambda tap: len(lab.main.shape(tap.value)) != 3):
        triple = q, key_at[q.value], value_at[q.value]
        if lab.dtype(q.value) == dtype and _side_by_side(triple, axis=1):
            return triple
    return None


def _gate(
    lab: Lab, queries: Sequence[Tap], outputs: Sequence[Tap], dtype: ir.DataType
) -> tuple[Tap, Tap] | None:
    """The taps of query and output, if a sigmoid of the query's other half gates the output."""
    output = outputs[-1]
    readers = lab.flow.readers[output.value]
    if output.value.is_graph_output() or [node.op_type for node in readers] != ["Mul"]:
        return None
    gated, (left, right) = readers[0].outputs[0], operands(readers[0])
    sigmoid = (right if left is output.value else left).producer()
    if sigmoid is None or sigmoid.op_type != "Sigmoid" or lab.dims(left) != lab.dims(right):
        return None
    gates = taps_upstream(lab, replace(output, value=operands(sigmoid)[0]), arithmetic=False)
    gate_at = {tap.value: tap for tap in gates if tap.scale == 1 and lab.dtype(tap.value) == dtype}
    for q in sorted(queries, key=lambda tap: len(lab.main.shape(tap.value)) != 3):
        if q.value in gate_at and _side_by_side((q, gate_at[q.value]), axis=3):
            return q, taps_downstream(lab, replace(output, value=gated))[-1]
    return None
