"""The pass that replaces each attention block of a model with one GroupQueryAttention node."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import onnx_ir as ir

from ortops._report import BlockReport
from ortops.passes.analysis.readings import mask_inputs, readings, widened_readings
from ortops.passes.analysis.shapes import ShapeAnalysis
from ortops.passes.attention import stock
from ortops.passes.attention.anchors import Anchor, find_anchor, learned_operands, may_anchor
from ortops.passes.attention.emit import Emitter, Rewrite
from ortops.passes.attention.layout import Layout
from ortops.passes.attention.masks import MaskNamer
from ortops.passes.attention.padding import with_padding_read
from ortops.passes.attention.recognize import describe
from ortops.passes.attention.step import Step
from ortops.passes.attention.verify import require_equal
from ortops.passes.attention.wiring import wire_in
from ortops.passes.graph.builder import Builder
from ortops.passes.graph.flow import (
    STOCK,
    Flow,
    Unproven,
    contents_read,
    label,
    remove_dead_code,
    scopes,
    upstream,
)
from ortops.passes.outcome import Outcome

_OLDEST_OPSET = 11


class FuseAttentionPass(ir.passes.InPlacePass):
    """Fuses each block that is proven equal to a node of `domain`, and reports on all of them.

    For a model that will be `paged`, padding and the capacity of the past are of no concern.
    """

    def __init__(
        self, domain: str, outcome: Outcome, progress: Callable[[int, int], None], paged: bool
    ) -> None:
        self.domain, self.outcome, self.progress, self.paged = domain, outcome, progress, paged

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graphs = [scope for scope in scopes(model.graph) if any(map(may_anchor, scope[0]))]
        fused = sum(self._fuse_graph(Flow(model, *scope), scope[1]) for scope in graphs)
        if fused:
            model.opset_imports.setdefault(self.domain, 1)
        return ir.passes.PassResult(model, modified=fused > 0)

    def _fuse_graph(self, flow: Flow, parents: Sequence[ir.Node]) -> int:
        reports = self.outcome.blocks
        if not (anchors := [anchor for node in flow.graph if (anchor := find_anchor(flow, node))]):
            return 0
        try:
            analysis = _analyse(flow, anchors, parents)
        except Unproven as reason:
            reports += [BlockReport(label(a.node), False, reason=str(reason)) for a in anchors]
            return 0

        rewriter = _Rewriter(analysis, anchors, self.domain, self.paged)
        rewrites: list[Rewrite] = []
        for done, anchor in enumerate(anchors):
            self.progress(done, len(anchors))
            try:
                rewrites.append(rewrite := rewriter.rewrite(anchor))
            except Unproven as reason:
                reports.append(BlockReport(label(anchor.node), False, reason=str(reason)))
                continue
            notes = stock.refusals(rewrite.block) if self.domain == STOCK else ()
            notes += rewriter.masks.notes(rewrite.block)
            reports.append(
                BlockReport(label(anchor.node), True, rewrite.block.features(), None, notes)
            )
        self.progress(len(anchors), len(anchors))

        if rewrites:
            whole = len(rewrites) == len(anchors)
            wire_in(rewriter.masks, rewriter.step, rewrites, self.outcome, whole, self.paged)
        # Even with nothing to keep: the nodes that were tried have to let go of their inputs.
        rewriter.step.op.commit(flow.graph)
        remove_dead_code(flow.model.graph)
        return len(rewrites)


def _analyse(flow: Flow, anchors: Sequence[Anchor], parents: Sequence[ir.Node]) -> ShapeAnalysis:
    if loops := [node.op_type for node in parents if node.op_type != "If"]:
        raise Unproven(f"it is inside a {loops[0]}")
    if (opset := flow.model.opset_imports.get("", _OLDEST_OPSET)) < _OLDEST_OPSET:
        raise Unproven(f"opset {opset} is too old; export with opset 14 or newer")
    first = next((anchor for anchor in anchors if flow.required_sources(anchor.value)), anchors[0])
    plain = list(readings(flow, first.query, first.value, first.modified))
    content = _content(flow, anchors) | (plain[0].content if plain else 0)
    content |= flow.treat_as_input([v for a in anchors for v in learned_operands(flow, a)])
    content &= ~flow.sources(*mask_inputs(flow, [v for a in anchors for v in a.modified]))
    return ShapeAnalysis(flow, widened_readings(plain, content), [a.output for a in anchors])


def _content(flow: Flow, anchors: Sequence[Anchor]) -> int:
    """The inputs that reach some block's V as activations, and not by way of a mask or an angle."""
    carried = {anchor.mixers[0]: [anchor.value, *anchor.pasts] for anchor in anchors}
    starts = (value for values in carried.values() for value in values)
    reached = upstream(starts, lambda node: carried.get(node) or contents_read(node))
    return flow.required_sources(*(value for value in reached if value.is_graph_input()))


class _Rewriter:
    """Finds a checked rewrite for each block of one graph, and leaves the graph as it is."""

    def __init__(
        self, analysis: ShapeAnalysis, anchors: Sequence[Anchor], domain: str, paged: bool
    ) -> None:
        self.analysis, self.domain, self.paged = analysis, domain, paged
        self.masks = MaskNamer(analysis)
        self.step = Step(Builder(analysis.flow.model), analysis.interface)
        self._emitter = Emitter(self.step, domain)
        self._exposed = functools.cache(functools.partial(with_padding_read, analysis, anchors))
        self._taken: set[ir.Value | None] = set()  # the pasts that a node appends to

    def rewrite(self, anchor: Anchor) -> Rewrite:
        """The first description of the block that passes its check."""
        layout, failure = Layout(self.analysis, anchor), Unproven()
        for local in layout.analyses():
            try:
                blocks = describe(local, layout, self.masks, self._taken, self.domain != STOCK)
            except Unproven as reason:
                blocks, failure = [], reason
            for block in blocks:
                padding = block.visibility.padding
                mask = padding.source if padding else self.analysis.interface.mask
                is_read = mask is not None and not self.paged and anchor in self._exposed(mask)
                try:
                    if self.domain == STOCK:
                        stock.require_expressible(block)
                    require_equal(rewrite := self._emitter.emit(local, block), is_read)
                except Unproven as reason:
                    failure = reason
                    continue
                self._taken.update(cache.past for cache in block.caches or ())
                return rewrite
        raise failure
