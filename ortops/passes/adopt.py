"""The pass for attention that is fused already: ONNX Runtime's nodes move to our domain."""

from __future__ import annotations

import onnx_ir as ir

from ortops._report import BlockReport
from ortops._runtime.schemas import OVERRIDDEN
from ortops.passes.graph.flow import OURS, STOCK, label, scopes
from ortops.passes.outcome import IN_PLACE, Outcome

# The inputs that both domains have. A later ONNX Runtime's would be misread as ours.
_SHARED_INPUTS = 17


class AdoptNodesPass(ir.passes.InPlacePass):
    """Reports each attention node that the model came with, and moves those that we can run."""

    def __init__(self, domain: str, outcome: Outcome) -> None:
        self.domain, self.outcome = domain, outcome

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        everything = (node for graph, _ in scopes(model.graph) for node in graph)
        nodes = list(filter(_is_fused_attention, everything))
        domains = [node.domain for node in nodes]
        reports = [self._adopt(node) for node in nodes]
        self.outcome.blocks += reports
        if any(report.fused for report in reports):
            whole = all(report.fused for report in reports)
            reason = (
                _growing_reason(model, nodes) if whole else "some of its attention is not fused"
            )
            self.outcome.settle_cache(reason, has_cache=any(map(_pasts, nodes)))
        if moved := domains != [node.domain for node in nodes]:
            model.opset_imports.setdefault(OURS, 1)
        return ir.passes.PassResult(model, moved)

    def _adopt(self, node: ir.Node) -> BlockReport:
        if node.domain == self.domain and (node.domain == OURS or node.op_type in OVERRIDDEN):
            return BlockReport(label(node), True, notes=("already fused",))
        if reason := _obstacle(node):
            return BlockReport(label(node), False, reason=reason)
        node.domain = OURS
        return BlockReport(label(node), True, notes=(f"moved from {STOCK}",))


def _is_fused_attention(node: ir.Node) -> bool:
    """MultiHeadAttention is not one of these: it is recognised and checked like any block."""
    is_attention = node.domain in (OURS, STOCK) and node.op_type.endswith("Attention")
    return is_attention and node.op_type != "MultiHeadAttention"


def _obstacle(node: ir.Node) -> str | None:
    if node.domain == OURS:
        return f"it is an {OURS} node already; fuse the original export instead"
    if node.op_type not in OVERRIDDEN:
        return f"it is a {STOCK} {node.op_type} node; fuse the export from before that fusion"
    if any(value is not None for value in node.inputs[_SHARED_INPUTS:]):
        return f"it has an input that {OURS} lacks"
    return None


def _pasts(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs[3:5] if value is not None]


def _growing_reason(model: ir.Model, nodes: list[ir.Node]) -> str | None:
    """Why past and present cannot share a buffer, in a model that came fused."""
    if any(node.graph is not model.graph for node in nodes):
        return "its attention is inside a branch"
    if (verdict := model.metadata_props.get(IN_PLACE)) is not None:
        return None if verdict == "1" else "it was written for one"
    # Even a read of the shape counts: in place, it would give the capacity for the length.
    for past in (past for node in nodes for past in _pasts(node)):
        for other in filter(None, (past.producer(), *past.consumers())):
            if other not in nodes:
                return f"its cache is also used outside the fused nodes, by {other.op_type}"
    return None
