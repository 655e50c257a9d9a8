"""Chooses among the views of Q, K and V those from which one node absorbs most."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ortops.passes.analysis.shapes import ShapeAnalysis
from ortops.passes.attention.block import (
    OperandView,
)
from ortops.passes.attention.extent import shows_token_count
from ortops.passes.attention.operands import views_downstream, views_upstream
from ortops.passes.attention.rotary import same_rotary
from ortops.passes.graph.flow import operands


def come_by_head(*sides: Sequence[OperandView]) -> bool:
    """Whether K and V are never laid out token by token, as when they come from a cache."""
    return not all(any(view.has_order("bshd") for view in views) for views in sides)


def agreeing(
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


def usable(
    analysis: ShapeAnalysis, views: Sequence[OperandView], dtype: ir.DataType
) -> list[OperandView]:
    return [v for v in views if analysis.dtype(v.value) == dtype and shows_token_count(analysis, v)]


def best(
    analysis: ShapeAnalysis, views: Sequence[OperandView], by_head: bool = False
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

    return max((view for view in reversed(views) if view.order), key=merit, default=None)


def _side_by_side(views: Sequence[OperandView], axis: int) -> bool:
    """Whether their tensor holds just these views, joined along heads or channels."""
    if len({(*t.index_bhsd.shape[:axis], *t.index_bhsd.shape[axis + 1 :]) for t in views}) > 1:
        return False
    joined = np.concatenate([view.index_bhsd for view in views], axis)
    return replace(views[0], index_bhsd=joined).has_order("bshd")


def find_packed(
    analysis: ShapeAnalysis,
    queries: Sequence[OperandView],
    keys: Sequence[OperandView],
    values: Sequence[OperandView],
) -> tuple[OperandView, OperandView, OperandView] | None:
    key_at, value_at = ({view.value: view for view in views} for views in (keys, values))
    shared = [q for q in queries if q.value in key_at and q.value in value_at]
    for q in sorted(shared, key=lambda view: len(analysis.main.shape(view.value)) != 3):
        triple = q, key_at[q.value], value_at[q.value]
        if _side_by_side(triple, axis=1):
            return triple
    return None


def find_gate(
    analysis: ShapeAnalysis,
    queries: Sequence[OperandView],
    outputs: Sequence[OperandView],
    dtype: ir.DataType,
) -> tuple[OperandView, OperandView] | None:
    """The views of query and output, if a sigmoid of the query's other half gates the output."""
    if not outputs:
        return None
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
