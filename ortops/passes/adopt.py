"""The pass for attention that is fused already: ONNX Runtime's nodes move to our domain."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from ortops._report import BlockReport
from ortops._runtime.schemas import OVERRIDDEN, our_schema
from ortops.passes.graph.flow import OURS, STOCK, scopes

# The inputs that both domains have. A later ONNX Runtime's would be misread as ours.
_SHARED_INPUTS = 17


def adopt_nodes(model: ir.Model, domain: str) -> tuple[list[BlockReport], bool]:
    """A report for each fused attention node, and whether any was changed."""
    reports, changed = [], False
    for node in _fused_nodes(model):
        name = node.name or node.outputs[0].name or node.op_type
        if node.domain == domain and (domain == OURS or node.op_type in OVERRIDDEN):
            reports.append(BlockReport(name, True, notes=("already fused",)))
        elif reason := _obstacle(node):
            reports.append(BlockReport(name, False, reason=reason))
        else:
            node.domain, changed = OURS, True
            model.opset_imports.setdefault(OURS, 1)
            reports.append(BlockReport(name, True, notes=(f"moved from {STOCK}",)))
    return reports, changed


def has_cache(model: ir.Model) -> bool:
    return any(map(_pasts, _fused_nodes(model)))


def adopted_growing_reason(model: ir.Model, blocks: Sequence[BlockReport]) -> str | None:
    """Why past and present cannot share a buffer, in a model that came fused."""
    nodes = _fused_nodes(model)
    if not all(block.fused for block in blocks):
        return "some of its attention is not fused"
    if any(node.graph is not model.graph for node in nodes):
        return "its attention is inside a branch"
    if (verdict := model.metadata_props.get("ortops.in_place")) is not None:
        return None if verdict == "1" else "it was written for one"
    # Even a read of the shape counts: in place, it would give the capacity for the length.
    for past in (past for node in nodes for past in _pasts(node)):
        for other in filter(None, (past.producer(), *past.consumers())):
            if other not in nodes:
                return f"its cache is also used outside the fused nodes, by {other.op_type}"
    return None


def _fused_nodes(model: ir.Model) -> list[ir.Node]:
    nodes = (node for graph, _ in scopes(model.graph) for node in graph)
    return [n for n in nodes if n.domain in (OURS, STOCK) and n.op_type.endswith("Attention")]


def _pasts(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs[3:5] if value is not None]


def _obstacle(node: ir.Node) -> str | None:
    if node.domain == OURS:
        return f"it is an {OURS} node already; fuse the original export instead"
    if node.op_type not in OVERRIDDEN:
        return f"it is a {STOCK} {node.op_type} node; fuse the export from before that fusion"
    if unknown := sorted(set(node.attributes) - our_schema(node.op_type).attributes):
        return f"{OURS} lacks its attribute {unknown[0]}"
    if any(value is not None for value in node.inputs[_SHARED_INPUTS:]):
        return f"it has an input that {OURS} lacks"
    return None
