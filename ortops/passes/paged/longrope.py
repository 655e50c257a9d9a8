"""A rotary scaling that switches with the length, as longrope does.

A dense graph compares the step's largest position with a threshold, and picks one set of factors
for the whole batch. A paged one computes both sets, and each token takes that of its own sequence.
"""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from ortops.passes.analysis.shapes import ShapeAnalysis
from ortops.passes.graph.builder import Builder
from ortops.passes.graph.copying import copy_dependents
from ortops.passes.graph.flow import RESHAPES, Unproven, contents_read, operands

_COMPARISONS = frozenset({"Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
_BOOL = ir.DataType.BOOL


@dataclass(frozen=True)
class LengthSwitch:
    positions: ir.Value  # the graph input that is reduced
    largest: ir.Value
    comparison: list[ir.Node]  # from `largest` to the one condition that depends on it
    branch: list[ir.Node]  # from the condition to the first values with a row for each token

    def emit(self, analysis: ShapeAnalysis, op: Builder, last_position: ir.Value) -> None:
        """Switch for each token, by the last position of its sequence."""
        graph, condition = analysis.flow.graph, self.comparison[-1].outputs[0]
        by_token = {self.largest: op.cast(last_position, analysis.dtype(self.largest))}
        copies = copy_dependents(self.comparison, by_token)
        when_true, when_false = ({condition: op.constant(x, _BOOL)} for x in (True, False))
        for values in (when_true, when_false):
            copies += copy_dependents(self.branch, values)
        for number, node in enumerate(copies):
            node.name = f"{self.largest.name}/switch_{number}"
            for index, value in enumerate(node.outputs):
                value.name, value.shape = f"{node.name}_{index}", None
        graph.extend(copies)
        for value in (value for node in self.branch for value in node.outputs):
            if (axis := _token_axis(analysis, value)) is not None:
                shape = [-1] + [1] * (len(analysis.main.shape(value)) - axis - 1)
                chosen = op("Reshape", by_token[condition], shape)
                value.replace_all_uses_with(
                    op("Where", chosen, when_true[value], when_false[value])
                )


def find_switch(analysis: ShapeAnalysis, node: ir.Node) -> LengthSwitch | None:
    """The switch that starts at `node`, if it compares the largest of an input with a constant."""
    if node.op_type != "ReduceMax" or analysis.dims(largest := node.outputs[0]) is None:
        return None
    flow, positions = analysis.flow, operands(node)[0]
    while (move := positions.producer()) and move.op_type in RESHAPES:
        positions = operands(move)[0]
    if not positions.is_graph_input() or set(analysis.main.shape(largest)) - {1}:
        return None
    comparison, value = [], largest
    while analysis.dtype(value) != _BOOL:
        reader, *others = flow.readers[value] or [node]
        constant = all(v is value or flow.is_constant(v) for v in contents_read(reader))
        if others or not constant or reader.op_type not in {"Add", "Cast", "Sub", *_COMPARISONS}:
            return None
        comparison.append(reader)
        value = reader.outputs[0]
    if not comparison or set(analysis.main.shape(value)) - {1}:
        return None
    return LengthSwitch(positions, largest, comparison, _branch(analysis, value))


def _branch(analysis: ShapeAnalysis, condition: ir.Value) -> list[ir.Node]:
    shared, nodes = {condition}, []
    for node in analysis.flow.nodes:
        if not shared.isdisjoint(contents_read(node)):
            if any(map(analysis.is_activation, contents_read(node))):
                raise Unproven(
                    f"{node.op_type} '{node.name}' depends on the step's largest position"
                )
            nodes.append(node)
            shared.update(value for value in node.outputs if _token_axis(analysis, value) is None)
    return nodes


def _token_axis(analysis: ShapeAnalysis, value: ir.Value) -> int | None:
    dims = analysis.dims(value) or ()
    return next((axis for axis, dim in enumerate(dims) if "new" in dim.factors), None)
