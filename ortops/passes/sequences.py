"""Respells `SplitToSequence` and `SequenceAt` as slices, since probes know only tensors."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ortops.passes.analysis.probe import literal
from ortops.passes.graph.builder import Builder
from ortops.passes.graph.files import read_tensor
from ortops.passes.graph.flow import (
    attribute,
    operand,
    operands,
    redirect,
    remove_dead_code,
    scopes,
)


class SliceSequencesPass(ir.passes.InPlacePass):
    def call(self, model: ir.Model) -> ir.passes.PassResult:
        modified = False
        for graph, _ in scopes(model.graph):
            picks = [node for node in graph if (node.op_type, node.domain) == ("SequenceAt", "")]
            if not picks:
                continue
            op = Builder(model)
            for node in picks:
                if not node.outputs[0].is_graph_output() and (part := _part(op, node)):
                    redirect(node.outputs[0], part)
                    modified = True
            op.commit(graph)
            remove_dead_code(model.graph)
        return ir.passes.PassResult(model, modified)


def _part(op: Builder, pick: ir.Node) -> ir.Value | None:
    sequence, position = operands(pick)
    split, place = sequence.producer(), _constant(position)
    if split is None or split.op_type != "SplitToSequence" or place is None or place < 0:
        return None
    whole, axis, index = operands(split)[0], attribute(split, "axis", 0), place.item()
    if (given := operand(split, 1)) is None and not attribute(split, "keepdims", 1):
        return op("Gather", whole, index, axis=axis)
    if (lengths := np.array(1) if given is None else _constant(given)) is None:
        return None
    ends = np.cumsum([0, *(lengths if lengths.ndim else [lengths] * (index + 1))]).tolist()
    return op("Slice", whole, ends[index : index + 1], ends[index + 1 : index + 2], [axis])


def _constant(value: ir.Value) -> np.ndarray | None:
    tensor = literal(value)
    return None if tensor is None else read_tensor(tensor)
