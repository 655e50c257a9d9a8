"""Who reads the results at padded positions, which differ between exporters and our node."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from ortops.passes.analysis.shapes import ShapeAnalysis
from ortops.passes.attention.anchors import Anchor
from ortops.passes.graph.flow import attribute, contents_read, operands, unprojected, upstream

_SWEEPS = frozenset({"AveragePool", "Conv", "ConvTranspose", "GRU", "LSTM", "MaxPool", "RNN"})
_QUANTIZERS = frozenset({"DynamicQuantizeLinear", "DynamicQuantizeMatMul"})


def with_padding_read(analysis: ShapeAnalysis, anchors: Sequence[Anchor]) -> set[Anchor]:
    """The blocks whose padded positions reach real ones, through attention or any other layer."""
    if (mask := analysis.interface.mask) is None:
        return set()

    def unmasked(node: ir.Node) -> list[ir.Value]:
        values = [value for value in contents_read(node) if analysis.flow.sources(value)]
        masks = (
            value for value in values if analysis.flow.sources(value) == analysis.flow.sources(mask)
        )
        zeroes = node.op_type in ("Mul", "Where") and any(masks)
        return [] if zeroes else values

    mixed = [operands(node)[0] for node in analysis.flow.graph if _mixes_tokens(analysis, node)]
    reached = set(upstream(mixed, unmasked))
    last = max(
        (i for i, anchor in enumerate(anchors) if _sees_padding(analysis, anchor)), default=0
    )
    return {*anchors[:last], *(a for a in anchors if a.mixers[0].outputs[0] in reached)}


def quantizer_notes(analysis: ShapeAnalysis) -> list[str]:
    quantizes = any(node.op_type in _QUANTIZERS for node in analysis.flow.graph)
    note = (
        "Activations are quantized with one scale for the whole step, padding included, "
        "so a padded batch may round differently."
    )
    return [note] if quantizes and analysis.interface.mask is not None else []


def _sees_padding(analysis: ShapeAnalysis, anchor: Anchor) -> bool:
    """Whether the block attends to the model's tokens with no regard to its attention mask."""
    own = analysis.flow.sources(anchor.value) & analysis.flow.sources(analysis.interface.tokens)
    return bool(own) and analysis.interface.mask not in unprojected(anchor.modified)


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
        return axis is not None and bool(before) and "new" in before[int(axis)].factors
    per_token = [any("new" in dim.factors for dim in dims) for dims in (before, after)]
    return per_token == [True, False] and analysis.dtype(values[0]).is_floating_point()
