"""Merges the Q, K and V projections of an attention node into one product, for its packed input.

The weights stay as they are stored: ONNX Runtime folds their `Concat` when it loads the model.
"""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from ortops.passes.analysis.contrib import READ_ONLY
from ortops.passes.graph.builder import Builder
from ortops.passes.graph.flow import OURS, operand, remove_dead_code
from ortops.passes.outcome import Outcome


@dataclass(frozen=True)
class Projection:
    source: ir.Value
    weight: ir.Value
    width: int
    bias: ir.Value | None
    flattened: bool  # to (tokens, width)


class PackQkvPass(ir.passes.InPlacePass):
    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        op, count = Builder(model), 0
        for node in model.graph:
            if node.domain == OURS and node.op_type in ("GroupQueryAttention", "PagedAttention"):
                count += _pack(op, node)
        op.commit(model.graph)
        remove_dead_code(model.graph)
        self.outcome.packed_projections = count
        return ir.passes.PassResult(model, modified=count > 0)


def _pack(op: Builder, node: ir.Node) -> bool:
    if operand(node, READ_ONLY) is not None:  # such a node takes no packed input
        return False
    parts = [part for index in range(3) if (part := _projection(operand(node, index)))]
    forms = {(part.source, part.bias is None, part.flattened) for part in parts}
    # A packed input has values as wide as its keys, unless a cache says otherwise.
    if len(parts) < 3 or len(forms) > 1 or parts[1].width != parts[2].width:
        return False
    packed = op("MatMul", parts[0].source, op("Concat", *(part.weight for part in parts), axis=1))
    if parts[0].bias is not None:
        packed = op("Add", packed, op("Concat", *(part.bias for part in parts), axis=0))
    if parts[0].flattened:
        packed = op("Reshape", packed, [-1, sum(part.width for part in parts)])
    for index, value in enumerate((packed, None, None)):
        node.replace_input_with(index, value)
    return True


def _projection(value: ir.Value | None) -> Projection | None:
    """`value` as a product with a fixed matrix, which nothing else reads on the way."""
    target = bias = None
    if reshape := _sole_producer(value, "Reshape"):
        value, target = reshape.inputs
    if add := _sole_producer(value, "Add"):
        value, bias = add.inputs[:: 1 if _fixed(add.inputs[0]) is None else -1]
    if (product := _sole_producer(value, "MatMul")) is None:
        return None
    source, weight = product.inputs
    if source is None or weight is None or len(shape := _fixed_shape(weight)) != 2:
        return None
    if add and _fixed_shape(bias) != shape[1:]:
        return None
    if reshape and ((sizes := _fixed(target)) is None or list(sizes.numpy()) != [-1, shape[1]]):
        return None
    return Projection(source, weight, shape[1], bias, reshape is not None)


def _sole_producer(value: ir.Value | None, op_type: str) -> ir.Node | None:
    if value is None or len(value.uses()) != 1 or value.is_graph_output():
        return None
    node = value.producer()
    return node if node is not None and (node.domain, node.op_type) == ("", op_type) else None


def _fixed(value: ir.Value | None) -> ir.TensorProtocol | None:
    """An initializer that is also an input may be replaced in any run."""
    if value is None or value.is_graph_input():
        return None
    return ir.convenience.get_const_tensor(value)


def _fixed_shape(value: ir.Value | None) -> tuple[int, ...]:
    return () if (tensor := _fixed(value)) is None else tuple(tensor.shape.numpy())
