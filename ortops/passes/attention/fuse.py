"""The pass that replaces each attention block of a model with one GroupQueryAttention node."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import onnx_ir as ir

from ortops._errors import one_line
from ortops._report import BlockReport
from ortops.passes.analysis.interface import readings
from ortops.passes.analysis.shapes import ShapeAnalysis
from ortops.passes.attention import stock
from ortops.passes.attention.anchors import Anchor, find_anchor
from ortops.passes.attention.crops import remove_table_crops
from ortops.passes.attention.emit import Emitter, Rewrite
from ortops.passes.attention.lookups import find_lookups
from ortops.passes.attention.masks import MaskNamer
from ortops.passes.attention.padding import quantizer_notes, with_padding_read
from ortops.passes.attention.recognize import describe
from ortops.passes.attention.sizes import fix_types, follow_mask, growing_reason, renew_sizes
from ortops.passes.attention.step import Step
from ortops.passes.attention.verify import Checker
from ortops.passes.graph.builder import Builder
from ortops.passes.graph.flow import (
    STOCK,
    Flow,
    Unproven,
    operands,
    redirect,
    remove_dead_code,
    scopes,
)
from ortops.passes.outcome import Outcome

_ANCHORS = ("Softmax", "Attention")
_OLDEST_OPSET = 11
_MAX_PATCHES = 1024  # a block of a fixed size can only be checked at that size


class FuseAttentionPass(ir.passes.InPlacePass):
    def __init__(
        self, domain: str, outcome: Outcome, progress: Callable[[int, int], None], paged: bool
    ) -> None:
        self.domain, self.outcome, self.progress, self.paged = domain, outcome, progress, paged

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        modified = _fuse_attention(model, self.domain, self.outcome, self.progress, self.paged)
        return ir.passes.PassResult(model, modified)


def _fuse_attention(
    model: ir.Model,
    domain: str,
    outcome: Outcome,
    progress: Callable[[int, int], None],
    paged: bool,
) -> bool:
    """Fuse what can be proven. In a `paged` model, padding and the past's capacity are no issue."""
    modified = False
    candidates = [
        (graph, parents)
        for graph, parents in scopes(model.graph)
        if any(node.op_type in _ANCHORS for node in graph)
    ]
    for graph, parents in candidates:
        flow = Flow(model, graph, parents)
        anchors = [anchor for node in graph if (anchor := find_anchor(flow, node))]
        if not anchors:
            continue
        try:
            analysis = _analyse(flow, anchors, parents)
        except Unproven as reason:
            outcome.blocks += [_left(anchor, reason) for anchor in anchors]
            continue
        step = Step(Builder(model), analysis.interface)
        exposed = set() if paged else with_padding_read(analysis, anchors)
        rewrites = _rewrite_all(analysis, step, anchors, exposed, domain, outcome, progress)
        if rewrites:
            modified = True
            _apply(
                analysis, step, rewrites, outcome, not paged, whole=len(rewrites) == len(anchors)
            )
        # Even with nothing to keep: the nodes that were tried have to let go of their inputs.
        step.op.commit(graph)
        remove_dead_code(model.graph)
    if modified:
        model.opset_imports.setdefault(domain, 1)
    return modified


def _analyse(flow: Flow, anchors: Sequence[Anchor], parents: Sequence[ir.Node]) -> ShapeAnalysis:
    if loops := [node.op_type for node in parents if node.op_type != "If"]:
        raise Unproven(f"it is inside a {loops[0]}")
    if (opset := flow.model.opset_imports[""]) < _OLDEST_OPSET:
        raise Unproven(f"opset {opset} is too old; export with opset 14 or newer")
    first = anchors[0]
    interfaces = readings(flow, operands(first.scorers[0])[0], first.value, first.modified)
    landmarks = [anchor.mixers[0].outputs[0] for anchor in anchors]
    analysis = ShapeAnalysis(flow, interfaces, landmarks)
    if (count := _patch_count(analysis, first)) is None:
        return analysis
    static = analysis.interface.static | {"new": count}
    return ShapeAnalysis(flow, [replace(analysis.interface, static=static)], landmarks)


def _patch_count(analysis: ShapeAnalysis, anchor: Anchor) -> int | None:
    """How many tokens an encoder cuts from an input of a fixed size, such as an image."""
    interface = analysis.interface
    if "new" not in interface.static or interface.pasts or interface.mask:
        return None
    keys, axis = (anchor.value, -2) if anchor.is_standard else (anchor.scorers[0].outputs[0], -1)
    dims = analysis.dims(keys)
    if not dims or dims[axis].factors or not 0 < (count := dims[axis].offset) <= _MAX_PATCHES:
        return None
    return count


def _name(anchor: Anchor) -> str:
    return anchor.node.name or anchor.node.outputs[0].name or anchor.node.op_type


def _left(anchor: Anchor, error: Exception) -> BlockReport:
    reason = str(error) if isinstance(error, Unproven) else f"probing it failed: {one_line(error)}"
    return BlockReport(_name(anchor), fused=False, reason=reason)


def _rewrite_all(
    analysis: ShapeAnalysis,
    step: Step,
    anchors: Sequence[Anchor],
    exposed: set[Anchor],
    domain: str,
    outcome: Outcome,
    progress: Callable[[int, int], None],
) -> list[Rewrite]:
    masks, emitter, checker = (
        MaskNamer(analysis),
        Emitter(analysis, step, domain),
        Checker(analysis),
    )
    rewrites: list[Rewrite] = []
    taken: set[ir.Value] = set()

    def rewrite(anchor: Anchor, padding_is_read: bool) -> Rewrite:
        failure = Unproven()
        for block in describe(analysis, masks, anchor, taken, extended=domain != STOCK):
            if domain == STOCK:
                stock.require_expressible(block)
            try:
                checker.require_equal(candidate := emitter.emit(block), padding_is_read)
                return candidate
            except Unproven as reason:
                failure = reason
        raise failure

    for done, anchor in enumerate(anchors):
        progress(done, len(anchors))
        try:
            rewrites.append(rewrite(anchor, padding_is_read=anchor in exposed))
        except (Unproven, ValueError, IndexError) as reason:  # NumPy's, on shapes that do not fit
            outcome.blocks.append(_left(anchor, reason))
            continue
        block = rewrites[-1].block
        taken.update(cache.past for cache in block.caches or ())
        notes = stock.refusals(block) if domain == STOCK else ()
        outcome.blocks.append(BlockReport(_name(anchor), True, block.features(), notes=notes))
    progress(len(anchors), len(anchors))
    return rewrites


def _apply(
    analysis: ShapeAnalysis,
    step: Step,
    rewrites: Sequence[Rewrite],
    outcome: Outcome,
    in_place: bool,
    whole: bool,
) -> None:
    outcome.notes += [note for note in quantizer_notes(analysis) if note not in outcome.notes]
    lookups = find_lookups(analysis, rewrites) if whole else []
    by_key = [term.value for rewrite in rewrites for term in rewrite.block.bias]
    by_key += [lookup.table for lookup in lookups if not analysis.flow.is_constant(lookup.table)]
    distinct = {analysis.identity(value): value for value in by_key}
    wide = bool(distinct) and follow_mask(analysis, distinct.values())
    analysis.finish()
    fix_types(analysis, step)
    for rewrite in rewrites:
        for old, new in ((rewrite.block.output.value, rewrite.output), *rewrite.presents.items()):
            redirect(old, new)
        for old, new in rewrite.presents.items():
            if not new.is_graph_output() and (output := _passed_on(analysis, old)):
                redirect(output, new)

    if whole:
        remove_table_crops(analysis)
    reason = growing_reason(analysis, rewrites) if whole else "some of its attention is not fused"
    outcome.settle_cache(reason, bool(analysis.interface.pasts))
    in_place &= outcome.in_place
    if not renew_sizes(analysis, step, rewrites, lookups, in_place, wide) and in_place:
        outcome.notes.append(
            "A CUDA graph cannot capture the model: "
            "a shape outside the fused nodes depends on the cached length."
        )


def _passed_on(analysis: ShapeAnalysis, present: ir.Value) -> ir.Value | None:
    """The graph output that is `present` itself, behind nodes that do nothing."""
    for reader in analysis.flow.readers[present]:
        copy = reader.outputs[0]
        idle = reader.op_type in ("Cast", "Identity") and analysis.dtype(copy) == analysis.dtype(
            present
        )
        if idle and (output := copy if copy.is_graph_output() else _passed_on(analysis, copy)):
            return output
    return None
