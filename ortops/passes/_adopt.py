"""The pass for attention that is fused already: ONNX Runtime's nodes move to our domain."""

from __future__ import annotations

import onnx_ir as ir

from ortops._report import BlockReport
from ortops._schemas import OVERRIDDEN, our_schema
from ortops.passes._graph import OURS, STOCK, scopes

# The inputs that both domains have. A later ONNX Runtime's would be misread as ours.
_SHARED_INPUTS = 17


def adopt_nodes(model: ir.Model, domain: str) -> tuple[list[BlockReport], bool]:
    """A report for each fused attention node, and whether any was changed."""
    reports, changed = [], False
    for graph, _ in scopes(model.graph):
        for node in graph:
            if node.domain not in (OURS, STOCK) or not node.op_type.endswith("Attention"):
                continue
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
