"""Mends what reads the sizes of a decoder's step, and decides if its cache can stay in place.

Exports take sizes from any tensor at hand. Such a read would keep a replaced tensor alive, and on
a cache that is updated in place it would give the capacity instead of the length.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ortops.passes.analysis.probe import Probe
from ortops.passes.analysis.shapes import Dim, ShapeAnalysis
from ortops.passes.attention.emit import GROUPED_INPUTS, Rewrite
from ortops.passes.attention.lookups import Lookup, emit_lookups
from ortops.passes.attention.step import Step, build_dims, build_size
from ortops.passes.attention.verify import padding_pattern
from ortops.passes.graph.flow import (
    SHAPE_READS,
    Unproven,
    contents_read,
    operands,
    reads,
    redirect,
    upstream,
)

_NEW = Dim(1, ("new",), 0)
_DEVICE_ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Cast"})
_TOKEN_INPUTS = [
    GROUPED_INPUTS.index(name)
    for name in ("query", "key", "value", "cos_cache", "sin_cache", "position_ids")
]


def growing_reason(
    analysis: ShapeAnalysis, rewrites: Sequence[Rewrite], is_padding: bool
) -> str | None:
    """Why past and present cannot share a buffer, once the rewrites are wired in.

    `is_padding` says that the attention mask is proven to hide the keys at which it is zero.
    """
    interface, graph = analysis.interface, analysis.flow.graph
    if graph is not analysis.flow.model.graph:
        return "its attention is inside a branch"
    if interface.mask is None:
        return "it has no attention mask to tell the length by"
    if not is_padding:
        return "its attention mask is not proven to hide the keys at which it is zero"
    if "past" in interface.static:
        return "its past has a fixed length"
    if any(reader.graph not in (graph, None) for reader in interface.mask.consumers()):
        return "its attention mask is used inside a branch"
    nodes = {rewrite.node for rewrite in rewrites if rewrite.block.in_step}
    live = set(upstream(graph.outputs))
    presents = [value for rewrite in rewrites for value in rewrite.presents.values()]
    for cache in (*interface.pasts, *presents):
        for reader in cache.consumers():
            if reader.graph not in (graph, None):
                return "its cache is used inside a branch"
            used = reader.op_type not in SHAPE_READS and live.intersection(reader.outputs)
            if used and reader not in nodes:
                return f"its cache is also used outside the fused nodes, by {reader.op_type}"
    return None


def follow_mask(analysis: ShapeAnalysis, values: Iterable[ir.Value]) -> bool:
    """Whether the values just grow with an attention mask that is wider than the tokens so far."""
    mask, sizes = analysis.interface.mask, analysis.main.sizes
    if mask is None or not analysis.interface.pasts:
        return False
    axes = {**analysis.interface.axes, mask: ("batch", sizes.total + 3)}
    exact, wide = (
        analysis.probe(sizes),
        Probe(analysis.tracer, replace(analysis.interface, axes=axes), sizes),
    )
    exact.feed({mask: (real := padding_pattern(exact, mask, kind=0))})
    wide.feed({mask: np.pad(real, ((0, 0), (0, 3)))})
    try:
        return all(
            not analysis.is_activation(value)
            and wide.shape(value)[-1:] == (sizes.total + 3,)
            and np.array_equal(wide.steady(value)[..., :-3], exact.steady(value))
            for value in values
        )
    except Unproven:
        return False


def renew_sizes(
    analysis: ShapeAnalysis,
    step: Step,
    rewrites: Sequence[Rewrite],
    lookups: Sequence[Lookup],
    in_place: bool,
    wide: bool,
) -> bool:
    """Take stale sizes from the step instead. Returns whether the host never needs the length.

    `wide` says that the biases and the tables of `lookups` may follow the mask's full width.
    """
    op, graph, mask = step.op, analysis.flow.graph, analysis.interface.mask
    gathers = emit_lookups(step, lookups, in_place)
    live = set(upstream(graph.outputs))
    caches = {value for rewrite in rewrites for value in rewrite.presents.values()}
    crop_mask = in_place and not (wide and not _mask_is_read_elsewhere(analysis, rewrites, gathers))
    caches.update(
        analysis.interface.pasts if in_place else (), [mask] if crop_mask and mask else ()
    )

    stale: set[ir.Value] = set()
    widths: set[ir.Value] = set()  # sizes that go on following the mask's width
    for node in graph:
        if node.op_type in SHAPE_READS:
            read = operands(node)[0]
            if read in caches or not (read in live or read.is_graph_input()):
                stale.update(node.outputs)
            elif read is mask:
                widths.update(node.outputs)
        elif analysis.main.abstract(node.outputs[0]).data is not None:
            for marked in (stale, widths):
                marked.update(node.outputs if marked.intersection(reads(node)) else ())

    size = functools.partial(step.size, in_place=in_place)
    renewed: dict[ir.Value, ir.Value] = {}
    on_device: list[ir.Value] = []

    def follow(node: ir.Node) -> list[ir.Value]:
        value = node.outputs[0]
        if value not in stale or value in widths or len(node.outputs) > 1:
            return reads(node)
        if start := _start_of_positions(analysis, node):
            renewed[value] = step.positions(start[0], in_place)
        elif (dims := analysis.elements(value)) and not any("other" in dim.factors for dim in dims):
            abstract = analysis.main.abstract(value)
            elements = build_dims(op, dims, size)
            renewed[value] = build_size(op, elements, abstract.shape or (), abstract.dtype)
            on_device.extend([value] * any(dim.counts_past for dim in dims))
        else:
            return reads(node)
        return []

    reached = (value for value in upstream(graph.outputs, follow) if value not in renewed)
    kept = analysis.flow.order.keys() & (value.producer() for value in reached)
    needs_host = any(
        node.op_type not in _DEVICE_ARITHMETIC or analysis.elements(node.outputs[0]) is not None
        for value in on_device
        for node in kept.intersection(value.consumers())
    )
    for old, new in renewed.items():
        redirect(old, new)
    if crop_mask and mask is not None:
        for node, index in list(mask.uses()):
            if node in kept and node.op_type not in SHAPE_READS:
                end = op.vector(size("total"))
                node.replace_input_with(index, op("Slice", mask, [0], end, [1]))
                needs_host = True
    return not needs_host


def _start_of_positions(analysis: ShapeAnalysis, node: ir.Node) -> tuple[Dim, ...] | None:
    """The first element, if the node counts up the new tokens from one that follows the past."""
    if node.op_type != "Range" or analysis.dims(node.outputs[0]) != (_NEW,):
        return None
    start, _, delta = map(analysis.elements, operands(node))
    counts = start and start[0].counts_past and delta == (Dim(0, (), 1),)
    return start if counts and analysis.dtype(node.outputs[0]) == ir.DataType.INT64 else None


def _mask_is_read_elsewhere(
    analysis: ShapeAnalysis, rewrites: Sequence[Rewrite], gathers: set[ir.Node]
) -> bool:
    """Whether anything but a bias or a look-up depends on the attention mask or on its width."""
    fused = {rewrite.node for rewrite in rewrites}

    def follow(node: ir.Node) -> list[ir.Value]:
        if node in gathers:
            return []
        if node in fused:
            return [v for i, v in enumerate(node.inputs) if v is not None and i in _TOKEN_INPUTS]
        dims = analysis.elements(node.outputs[0]) if node in analysis.flow.order else None
        if dims is not None and not any(dim.counts_past for dim in dims):
            return []
        return contents_read(node) or [v for v in operands(node) if v is analysis.interface.mask]

    return analysis.interface.mask in upstream(analysis.flow.graph.outputs, follow)
