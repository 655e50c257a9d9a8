"""Puts checked rewrites into the graph, and frees it of what the old blocks kept alive."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from ortops.passes.analysis.evaluator import FLOATS
from ortops.passes.analysis.shapes import ShapeAnalysis
from ortops.passes.attention.crops import remove_table_crops
from ortops.passes.attention.emit import Rewrite
from ortops.passes.attention.lookups import find_lookups
from ortops.passes.attention.masks import MaskNamer
from ortops.passes.attention.padding import quantizer_notes
from ortops.passes.attention.sizes import follow_mask, growing_reason, renew_sizes
from ortops.passes.attention.step import Step, build_dims
from ortops.passes.graph.builder import Builder
from ortops.passes.graph.flow import attribute, contents_read, operands, redirect, upstream
from ortops.passes.outcome import Outcome

_NO_CAPTURE = "A CUDA graph cannot capture the model: "


def wire_in(
    masks: MaskNamer,
    step: Step,
    rewrites: Sequence[Rewrite],
    outcome: Outcome,
    whole: bool,
    paged: bool,
) -> None:
    """`whole` says that no block of the graph was left."""
    analysis = masks.analysis
    decoding = [rewrite for rewrite in rewrites if rewrite.block.in_step]
    for note in quantizer_notes(analysis):
        outcome.note(note)
    if any(rewrite.block.visibility.spans for rewrite in rewrites) and not paged:
        outcome.note(f"{_NO_CAPTURE}the host counts the images in its prompt.")
    lookups = find_lookups(analysis, rewrites) if whole and decoding else []
    by_key = [term.value for rewrite in decoding for term in rewrite.block.bias]
    by_key += [lookup.table for lookup in lookups if not analysis.flow.is_constant(lookup.table)]
    distinct = {analysis.identity(value): value for value in by_key}
    wide = bool(distinct) and follow_mask(analysis, distinct.values())
    is_padding = all(masks.hides_padding(rewrite.block) for rewrite in decoding)

    analysis.finish()
    _fix_types(analysis, step.op)
    for rewrite in rewrites:
        for old, new in ((rewrite.block.output.value, rewrite.output), *rewrite.presents.items()):
            redirect(old, new)
        for old, new in rewrite.presents.items():
            if not new.is_graph_output() and (output := _passed_on(analysis, old)):
                redirect(output, new)
    live = set(upstream(analysis.flow.graph.outputs))
    for rewrite in rewrites:
        if not rewrite.block.in_step:
            _renew_shapes(rewrite, live)

    if whole:
        remove_table_crops(analysis)
    reason = "some of its attention is not fused"
    reason_or_none = growing_reason(analysis, rewrites, is_padding) if whole else reason
    outcome.settle_cache(reason_or_none, bool(analysis.interface.pasts))
    in_place = outcome.in_place and not paged
    if decoding and not renew_sizes(analysis, step, decoding, lookups, in_place, wide) and in_place:
        outcome.note(f"{_NO_CAPTURE}a shape outside the fused nodes depends on the cached length.")


def _fix_types(analysis: ShapeAnalysis, op: Builder) -> None:
    """Like a read of its shape, a `CastLike` would keep a replaced tensor alive."""
    for node in analysis.flow.graph:
        like = operands(node)[1] if node.op_type == "CastLike" else None
        if like and analysis.is_activation(like) and analysis.dtype(like) in FLOATS:
            node.replace_input_with(1, op.constant(0, analysis.dtype(like)))


def _passed_on(analysis: ShapeAnalysis, present: ir.Value) -> ir.Value | None:
    """The graph output that is `present` itself, behind nodes that do nothing."""
    for reader in analysis.flow.readers[present]:
        copy = reader.outputs[0]
        same_type = analysis.dtype(copy) == analysis.dtype(present)
        idle = reader.op_type in ("Cast", "Identity") and same_type
        if idle and (output := copy if copy.is_graph_output() else _passed_on(analysis, copy)):
            return output
    return None


def _renew_shapes(rewrite: Rewrite, live: set[ir.Value]) -> None:
    """Answer each `Shape` of a tensor that the block no longer computes from its own lengths."""
    block, analysis, op = rewrite.block, rewrite.analysis, rewrite.extent.op
    order = analysis.flow.order

    def place(value: ir.Value) -> int:
        return order.get(node, -1) if (node := value.producer()) else -1

    dead = upstream([block.output.value], lambda n: (v for v in contents_read(n) if v not in live))
    for value in dead:
        for node in value.consumers():
            if node.op_type != "Shape" or node not in order or not (dims := analysis.dims(value)):
                continue
            dims = dims[attribute(node, "start") : attribute(node, "end")]
            read = [block.query.value] * any(dim.factors for dim in dims)
            read += [block.key.value] * any(dim.counts_past for dim in dims)
            # An operand that comes later might depend on this very shape.
            if all(place(source) < order[node] for source in read):
                redirect(node.outputs[0], op.vector(*build_dims(op, dims, rewrite.extent.size)))
