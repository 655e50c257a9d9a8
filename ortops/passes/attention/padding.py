"""Who reads the results at padded positions, which differ between exporters and our node."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from ortops.passes.analysis.shapes import Dim, ShapeAnalysis
from ortops.passes.attention.anchors import Anchor
from ortops.passes.graph.flow import (
    PROJECTIONS,
    attribute,
    contents_read,
    operands,
    unprojected,
    upstream,
)

_SWEEPS = frozenset(
    {
        *("AveragePool", "Conv", "ConvTranspose", "GRU", "LSTM", "MaxPool", "RNN"),
        *("CausalConvWithState", "GatedDeltaNet"),
    }
)
_QUANTIZERS = frozenset({"DynamicQuantizeLinear", "DynamicQuantizeMatMul"})


def with_padding_read(
    analysis: ShapeAnalysis, anchors: Sequence[Anchor], mask: ir.Value
) -> set[Anchor]:
    """The blocks whose padded positions reach real ones, through attention or any other layer."""
    flow, derived = analysis.flow, {mask}
    for node in flow.nodes:
        varying = [value for value in contents_read(node) if flow.sources(value)]
        if varying and derived.issuperset(varying) and node.op_type not in PROJECTIONS:
            derived.update(node.outputs)
    masked = {a.mixers[0]: a for a in anchors if derived.intersection(unprojected(a.modified))}

    def unmasked(node: ir.Node) -> list[ir.Value]:
        """The values whose padded positions reach the node's outputs."""
        if node in masked:
            return [masked[node].query]
        values = [value for value in contents_read(node) if flow.sources(value)]
        zeroes = node.op_type in ("Mul", "Where") and not derived.isdisjoint(values)
        return [] if zeroes else values

    mixed = [operands(node)[0] for node in flow.graph if _mixes_tokens(analysis, node)]
    mixed += [anchor.value for anchor in anchors if anchor.mixers[0] not in masked]
    reached = set(upstream(mixed, unmasked))
    return {anchor for anchor in anchors if anchor.output in reached}


def quantizer_notes(analysis: ShapeAnalysis) -> list[str]:
    quantizes = any(node.op_type in _QUANTIZERS for node in analysis.flow.graph)
    note = (
        "Activations are quantized with one scale for the whole step, padding included, "
        "so a padded batch may round differently."
    )
    return [note] if quantizes and analysis.interface.mask is not None else []


def _mixes_tokens(analysis: ShapeAnalysis, node: ir.Node) -> bool:
    kind, values = node.op_type, operands(node)
    sums = kind == "CumSum" or kind.startswith(("Reduce", "Global"))
    if not (sums or kind in _SWEEPS) or not analysis.is_activation(values[0]):
        return False
    if kind in _SWEEPS:
        return set(attribute(node, "kernel_shape", [0])) != {1}
    before, after = (analysis.dims(value) or () for value in (values[0], node.outputs[0]))
    if kind == "CumSum":
        axis = analysis.scalar(values[1])
        return axis is not None and bool(before) and _counts_tokens(before[int(axis)])
    per_token = [any(map(_counts_tokens, dims)) for dims in (before, after)]
    return per_token == [True, False] and analysis.dtype(values[0]).is_floating_point()


def _counts_tokens(dim: Dim) -> bool:
    return "new" in dim.factors or "other" in dim.factors
