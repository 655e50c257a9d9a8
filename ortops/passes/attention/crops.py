"""Removes the crop in `table[:total][position_ids]`, which older exports use for rotary tables.

It changes no result, and it would tie the graph to the total length.
"""

from __future__ import annotations

import onnx_ir as ir

from ortops.passes.analysis.shapes import Dim, ShapeAnalysis
from ortops.passes.graph.flow import attribute, operands, redirect

_TOTAL, _ZERO = Dim(1, ("total",), 0), Dim(0, (), 0)


def remove_table_crops(analysis: ShapeAnalysis) -> None:
    for node in analysis.flow.graph:
        if node.op_type != "Slice" or not analysis.flow.is_constant(table := operands(node)[0]):
            continue
        start, end = map(analysis.elements, operands(node)[1:3])
        cropped = node.outputs[0]
        if (start, end) == ((_ZERO,), (_TOTAL,)) and (views := _looked_up(analysis, cropped)):
            for view in views:
                view.shape = None
            redirect(cropped, table)


def _looked_up(analysis: ShapeAnalysis, value: ir.Value) -> list[ir.Value]:
    """The value and its views, if they are only ever indexed along the axis that was cropped."""
    if value.is_graph_output():
        return []

    def is_cropped(axis: int) -> bool:
        shapes = ((probe.abstract(value).shape, probe.sizes.total) for probe in analysis.near)
        return all(shape and shape[axis] == total for shape, total in shapes)

    views = [value]
    for node, index in value.uses():
        if index == 0 and node.op_type == "Gather" and is_cropped(attribute(node, "axis", 0)):
            # Positions count from the start. A constant index may count from the end.
            ids = analysis.dims(operands(node)[1]) or ()
            if any("new" in dim.factors for dim in ids):
                continue
        passes = node.op_type in ("Cast", "Identity", "Squeeze")
        if not (passes and (further := _looked_up(analysis, node.outputs[0]))):
            return []
        views += further
    return views
