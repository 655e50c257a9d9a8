"""Turns `table[past:total]` into a look-up by position.

A slice needs its bounds on the host, which rules out CUDA graphs, and packed tokens have none.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from ortops.passes.analysis.shapes import Dim, ShapeAnalysis
from ortops.passes.attention.emit import Rewrite
from ortops.passes.attention.step import Step
from ortops.passes.graph.flow import contents_read, operand, operands, redirect, upstream

_NEW, _ZERO, _ONE = Dim(1, ("new",), 0), Dim(0, (), 0), Dim(0, (), 1)


class Lookup(NamedTuple):
    table: ir.Value
    result: ir.Value
    axis: int
    start: Dim


def find_lookups(analysis: ShapeAnalysis, rewrites: Sequence[Rewrite]) -> list[Lookup]:
    """The slices that the graph will still compute once the rewrites are wired in."""
    replaced = {rewrite.block.output.value: rewrite.output for rewrite in rewrites}

    def follow(node: ir.Node) -> list[ir.Value]:
        return [replaced[v] for v in node.outputs if v in replaced] or contents_read(node)

    live = set(upstream(analysis.flow.graph.outputs, follow))
    slices = (n for n in analysis.flow.graph if n.op_type == "Slice" and n.outputs[0] in live)
    return [lookup for node in slices if (lookup := _as_lookup(analysis, node))]


def _as_lookup(analysis: ShapeAnalysis, node: ir.Node) -> Lookup | None:
    table, result = operands(node)[0], node.outputs[0]
    if analysis.is_activation(table) or result.is_graph_output():
        return None
    start, axes, steps = (
        (default,) if (given := operand(node, place)) is None else analysis.elements(given)
        for place, default in ((1, _ZERO), (3, _ZERO), (4, _ONE))
    )
    before, after = analysis.dims(table), analysis.dims(result)
    if not (start and axes and before and after) or (len(start), steps) != (1, (_ONE,)):
        return None
    axis, first = axes[0].offset, start[0]
    if first == Dim(-1, ("new",), 0) and before[axis][:2] == (1, ("total",)):
        first = Dim(1, ("past",), before[axis].offset)
    follows_past = first[:2] == (1, ("past",)) and first.offset >= 0 and not axes[0].factors
    return Lookup(table, result, axis, first) if follows_past and after[axis] == _NEW else None


def emit_lookups(step: Step, lookups: Sequence[Lookup], in_place: bool) -> set[ir.Node]:
    """Replace the slices, and return the nodes that took their place."""
    nodes = set()
    for table, result, axis, start in reversed(lookups):  # one may be another's table
        node = step.op.node("Gather", [table, step.positions(start, in_place)], {"axis": axis})
        redirect(result, node.outputs[0])
        nodes.add(node)
    return nodes
