"""The outputs of a paged model that have a row for each token, such as its logits."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from ortops.passes.analysis.shapes import ShapeAnalysis
from ortops.passes.attention.extent import INT32
from ortops.passes.graph.flow import PROJECTIONS, RESHAPES, Unproven, contents_read
from ortops.passes.paged.packing import BATCH, NEW, Packing

_ELEMENTWISE = frozenset({"Add", "Cast", "Div", "Identity", "Mul", "Sub", "Tanh"})


def token_outputs(analysis: ShapeAnalysis, caches: Collection[ir.Value]) -> list[ir.Value]:
    """The graph's outputs other than its caches, logits first."""

    def is_cache(value: ir.Value) -> bool:
        node = value.producer()
        copied = contents_read(node)[:1] if node and node.op_type in RESHAPES else []
        return value in caches or any(map(is_cache, copied))

    outputs = [value for value in analysis.flow.graph.outputs if not is_cache(value)]
    for value in outputs:
        analysis.require_shape(value)
        dims = analysis.dims(value) or ()
        if dims[:2] != (BATCH, NEW) or any(dim.factors for dim in dims[2:]):
            raise Unproven(
                f"its output '{value.name}' does not have a row for each token; if it is the state "
                "of a kind of layer that has no packed form, packing would mix its sequences"
            )
    return sorted(outputs, key=lambda value: value.name != "logits")


def pack_output(packing: Packing, dense: ir.Value, value: ir.Value, last_only: bool) -> ir.Value:
    """An output without its batch axis, and with `last_only` for each sequence's last token."""
    analysis, op = packing.analysis, packing.op
    if last_only:
        last = op("Sub", packing.ends, op.constant(1, INT32))
        if (head := _lm_head(analysis, dense)) is None:
            value = op("Gather", value, last, axis=1)
        else:
            head.replace_input_with(0, op("Gather", head.inputs[0], last, axis=1))
    rest = analysis.main.shape(dense)[2:]
    result = op.node("Reshape", [value, [-1, *rest]], {}).outputs[0]
    result.dtype = analysis.dtype(dense)
    result.shape = ir.Shape(["batch_size" if last_only else "num_tokens", *rest])
    return result


def _lm_head(analysis: ShapeAnalysis, logits: ir.Value) -> ir.Node | None:
    """The projection onto the vocabulary, if only arithmetic that nothing else reads follows it."""
    value, passed = logits, []
    while (node := value.producer()) and len(analysis.flow.readers[value]) == (value is not logits):
        passed.append(value)
        varying = [v for v in contents_read(node) if not analysis.flow.is_constant(v)]
        if len(varying) != 1 or (value is not logits and value.is_graph_output()):
            break
        if node.op_type in PROJECTIONS and varying[0] is node.inputs[0]:
            for shortened in passed:
                shortened.shape = None
            return node
        if node.op_type not in _ELEMENTWISE:
            break
        value = varying[0]
    return None
