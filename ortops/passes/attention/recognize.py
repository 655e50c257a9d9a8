"""Puts the findings about one anchor together as descriptions of its block."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ortops.passes.analysis.evaluator import FLOATS
from ortops.passes.analysis.interface import appended, cached_input, uncast
from ortops.passes.analysis.shapes import ShapeAnalysis
from ortops.passes.attention.anchors import Anchor, operand_views
from ortops.passes.attention.block import Block, Cache, OperandView
from ortops.passes.attention.masks import MaskNamer
from ortops.passes.attention.operands import views_downstream, views_upstream, without_repeats
from ortops.passes.attention.rotary import same_rotary
from ortops.passes.attention.scores import scoring
from ortops.passes.graph.flow import Unproven, attribute, operand, operands


@dataclass(frozen=True)
class _Source:
    """The views of K or V. Behind a cache they hold the new tokens, and `scale` comes after it."""

    views: list[OperandView]
    cache: Cache | None = None
    scale: float = 1.0


def describe(
    analysis: ShapeAnalysis, masks: MaskNamer, anchor: Anchor, taken: set[ir.Value], extended: bool
) -> list[Block]:
    """Descriptions of the block, the one that absorbs most first.

    `taken` are the pasts that another node appends to already. `extended` allows what only the
    ortops operator can absorb.
    """
    query, key, value, output = operand_views(analysis, anchor)
    scores = scoring(analysis, anchor, query.heads, query.head_size)
    visibility, bias = masks.resolve(scores.terms, scores.causal)
    all_terms = (*scores.terms, *scores.zeroed)
    if scores.zeroed and masks.resolve(all_terms, scores.causal) != (visibility, bias):
        raise Unproven("it clears probabilities that its mask does not hide")
    needs = [query.value, *(term.value for term in bias)]
    keys, values = _sources(
        analysis, anchor, without_repeats(key), without_repeats(value), taken, needs
    )
    caches = (keys.cache, values.cache) if keys.cache and values.cache else None
    read_only = caches is None and analysis.main.sizes.past > 0
    borrowed = read_only and _past_of(analysis, keys.views[-1].value) in taken
    queries, outputs = views_upstream(analysis, query), views_downstream(analysis, output)
    dtype = analysis.dtype(caches[0].past if caches else values.views[-1].value)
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
    key_views = [view for view in keys.views if view.scale == 1 or not caches]
    value_views = [view for view in values.views if view.scale == 1]
    blocks = []
    for rich in (True, False) if extended and (borrowed or not read_only) else (False,):
        for q_views, k_views, v_views in _agreeing(
            analysis, queries, key_views, value_views, rich, borrowed
        ):
            packed = _packed(analysis, q_views, k_views, v_views, dtype) if rich else None
            gate = _gate(analysis, q_views, outputs, dtype) if rich and not packed else None
            q, k, v = packed or (
                gate[0] if gate else _best(analysis, q_views, dtype),
                _best(analysis, k_views, dtype, read_only),
                _best(analysis, v_views, dtype, read_only),
            )
            if q and k and v:
                output = gate[1] if gate else next(view for view in reversed(outputs) if view.order)
                scale = scores.scale * q.scale * k.scale * keys.scale
                blocks.append(common(q, k, v, output, scale, packed=bool(packed), gated=bool(gate)))
                break
    if not blocks:
        raise Unproven("its Q, K and V do not come as plain heads of one type")
    return blocks


def _sources(
    analysis: ShapeAnalysis,
    anchor: Anchor,
    key: OperandView,
    value: OperandView,
    taken: set[ir.Value],
    needs: Sequence[ir.Value],
) -> tuple[_Source, _Source]:
    """`needs` are the node's other operands, which cannot wait for a cache that it appends to."""
    node = anchor.node
    if anchor.is_standard and (past_key := operand(node, 4)) and (past_value := operand(node, 5)):
        outputs = [output if output.name else None for output in node.outputs] + [None] * 2
        return (
            _Source(views_upstream(analysis, key), Cache(past_key, outputs[1])),
            _Source(views_upstream(analysis, value, False), Cache(past_value, outputs[2])),
        )
    if key.index_bhsd.shape[2] != analysis.main.sizes.total:
        raise Unproven("its keys are not the sequence's past and new tokens")
    keys = _Source(views_upstream(analysis, key, arithmetic=not analysis.main.sizes.past))
    values = _Source(views_upstream(analysis, value, arithmetic=False))
    new_keys, new_values = (_behind_cache(analysis, s.views[-1], s is keys) for s in (keys, values))
    if not (new_keys and new_keys.cache and new_values and new_values.cache):
        return keys, values
    needs = [*needs, new_keys.views[0].value, new_values.views[0].value]
    if any(
        analysis.flow.between(s.views[-1].value, need) for s in (keys, values) for need in needs
    ):
        return keys, values
    pasts = {new_keys.cache.past, new_values.cache.past}
    alike = new_keys.views[0].heads == new_values.views[0].heads and new_values.scale == 1
    if alike and len(pasts - taken) == 2 and len(set(map(analysis.dtype, pasts))) == 1:
        return new_keys, new_values
    return keys, values


def _past_of(analysis: ShapeAnalysis, value: ir.Value) -> ir.Value | None:
    node = value.producer()
    return cached_input(analysis.flow, node) if node and node.op_type == "Concat" else None


def _behind_cache(analysis: ShapeAnalysis, view: OperandView, arithmetic: bool) -> _Source | None:
    """The new tokens' views, if `view` is a past with them appended."""
    node, shape = view.value.producer(), analysis.main.shape(view.value)
    if node is None or node.op_type != "Concat" or len(parts := appended(analysis.flow, node)) != 2:
        return None
    past, sizes = cached_input(analysis.flow, node), analysis.main.sizes
    if uncast(past) not in analysis.interface.pasts:
        return None
    for reader in analysis.flow.readers[view.value]:
        if reader.op_type == "Slice" and analysis.dims(reader.outputs[0]) is None:
            raise Unproven("the export crops its cache to a window")
    by_head = shape == view.index_bhsd.shape and view.has_order("bhsd")
    if not by_head or attribute(node, "axis") % 4 != 2:
        return None
    index = np.arange(view.size // sizes.total * sizes.new).reshape(*shape[:2], sizes.new, -1)
    views = views_upstream(analysis, OperandView(parts[1], index, index.size), arithmetic)
    return _Source([t for t in views if t.heads == view.heads], Cache(past, view.value), view.scale)


def _agreeing(
    analysis: ShapeAnalysis,
    queries: Sequence[OperandView],
    keys: Sequence[OperandView],
    values: Sequence[OperandView],
    rich: bool,
    borrowed: bool,
) -> Iterator[tuple[list[OperandView], list[OperandView], list[OperandView]]]:
    """The views that one node can serve: it turns Q and K alike, and K and V have equal heads.

    Keys `borrowed` from another layer's cache are turned already.
    """
    q_turn, k_turn = queries[-1].rotary, keys[-1].rotary
    shared = rich and q_turn and (borrowed or (k_turn and same_rotary(analysis, q_turn, k_turn)))
    for turning in (True, False) if shared else (False,):
        q_views, k_views = (
            [view for view in views if bool(view.rotary) == turned and (rich or not view.norm)]
            for views, turned in ((queries, turning), (keys, turning and not borrowed))
        )
        for heads in sorted({view.heads for view in k_views} & {view.heads for view in values}):
            yield (
                [view for view in q_views if view.heads == queries[0].heads],
                [view for view in k_views if view.heads == heads],
                [view for view in values if view.heads == heads],
            )


def _best(
    analysis: ShapeAnalysis, views: Sequence[OperandView], dtype: ir.DataType, by_head: bool = False
) -> OperandView | None:
    """The view that absorbs most, and then needs the fewest nodes to suit the operator."""
    order = "bhsd" if by_head else "bshd"

    def merit(view: OperandView) -> tuple[bool, ...]:
        ready = view.has_order(order)
        return (
            view.norm is not None,
            ready,
            ready and len(analysis.main.shape(view.value)) == 3 + by_head,
        )

    usable = [
        view for view in reversed(views) if analysis.dtype(view.value) == dtype and view.order
    ]
    return max(usable, key=merit, default=None)


def _side_by_side(views: Sequence[OperandView], axis: int) -> bool:
    """Whether their tensor holds just these views, joined along heads or channels."""
    if len({(*t.index_bhsd.shape[:axis], *t.index_bhsd.shape[axis + 1 :]) for t in views}) > 1:
        return False
    joined = np.concatenate([view.index_bhsd for view in views], axis)
    return replace(views[0], index_bhsd=joined).has_order("bshd")


def _packed(
    analysis: ShapeAnalysis,
    queries: Sequence[OperandView],
    keys: Sequence[OperandView],
    values: Sequence[OperandView],
    dtype: ir.DataType,
) -> tuple[OperandView, OperandView, OperandView] | None:
    key_at, value_at = ({view.value: view for view in views} for views in (keys, values))
    shared = [q for q in queries if q.value in key_at and q.value in value_at]
    for q in sorted(shared, key=lambda view: len(analysis.main.shape(view.value)) != 3):
        triple = q, key_at[q.value], value_at[q.value]
        if analysis.dtype(q.value) == dtype and _side_by_side(triple, axis=1):
            return triple
    return None


def _gate(
    analysis: ShapeAnalysis,
    queries: Sequence[OperandView],
    outputs: Sequence[OperandView],
    dtype: ir.DataType,
) -> tuple[OperandView, OperandView] | None:
    """The views of query and output, if a sigmoid of the query's other half gates the output."""
    output = outputs[-1]
    readers = analysis.flow.readers[output.value]
    if output.value.is_graph_output() or [node.op_type for node in readers] != ["Mul"]:
        return None
    gated, (left, right) = readers[0].outputs[0], operands(readers[0])
    sigmoid = (right if left is output.value else left).producer()
    if (
        sigmoid is None
        or sigmoid.op_type != "Sigmoid"
        or analysis.dims(left) != analysis.dims(right)
    ):
        return None
    gates = views_upstream(analysis, replace(output, value=operands(sigmoid)[0]), arithmetic=False)
    gate_at = {
        view.value: view
        for view in gates
        if view.scale == 1 and analysis.dtype(view.value) == dtype
    }
    for q in sorted(queries, key=lambda view: len(analysis.main.shape(view.value)) != 3):
        if q.value in gate_at and _side_by_side((q, gate_at[q.value]), axis=3):
            return q, views_downstream(analysis, replace(output, value=gated))[-1]
    return None
