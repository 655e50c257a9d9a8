"""A block's batch, query count and key count as graph values, read at run time.

Under ONNX Runtime's CUDA provider, shapes and arithmetic on them live on the host. A copy from
there would rule out CUDA graphs, so a size only reaches the device as an argument of `Range`,
`Expand` or `Reshape`, which read it on the host.
"""

from __future__ import annotations

import functools
import math

import onnx_ir as ir

from ortops.passes.analysis.shapes import Lengths, ShapeAnalysis
from ortops.passes.attention.block import Block, OperandView
from ortops.passes.graph.builder import Builder

INT32, INT64 = ir.DataType.INT32, ir.DataType.INT64


class Extent:
    """Each length is an int64 scalar on the host. `width` is the number of keys."""

    def __init__(self, op: Builder, batch: ir.Value, new: ir.Value, width: ir.Value) -> None:
        self.op, self.batch, self.new, self.width = op, batch, new, width

    def size(self, name: str) -> ir.Value:
        """A field of `Sizes`."""
        if name == "past":
            return self.op("Sub", self.size("total"), self.new)
        return {"batch": self.batch, "new": self.new, "total": self.width}[name]

    def on_device(self, scalar: ir.Value) -> ir.Value:
        """An int64 scalar of the host as an int32 vector of one element on the device."""
        return self._range(scalar, self.op("Add", scalar, 1))

    def _range(self, start: ir.Value, end: ir.Value) -> ir.Value:
        op = self.op
        return op("Range", op.cast(start, INT32), op.cast(end, INT32), op.constant(1, INT32))

    @functools.cached_property
    def last(self) -> ir.Value:
        """The last key's index, on the device."""
        return self.on_device(self.op("Sub", self.width, 1))

    def per_sequence(self, vector: ir.Value) -> ir.Value:
        return self.op("Expand", vector, self.op.vector(self.batch))

    def table_rows(self, batched: bool) -> ir.Value:
        """Each token's row, as (b, s), in a rotary table that is computed for this step."""
        op, shape = self.op, self.op.vector(self.batch, self.new)
        if batched:
            return op("Reshape", op("Range", 0, op("Mul", self.batch, self.new), 1), shape)
        return op("Expand", op("Range", 0, self.new, 1), shape)


def operand_extent(analysis: ShapeAnalysis, op: Builder, block: Block) -> Extent:
    """The block's lengths, from the shapes of its own Q and K."""
    query = block.query
    new, width = (token_count(analysis, op, view) for view in (query, block.key))
    if block.caches and (past := block.caches[0].past):
        width = op("Add", op.length(past, 2), width)
    if (batch := _read(analysis, op, query.value, analysis.sizes("batch"))) is None:
        per_token = query.size // math.prod(query.index_bhsd.shape[::2])
        batch = op("Div", op("Size", query.value), op("Mul", new, per_token))
    return Extent(op, batch, new, width)


def token_count(analysis: ShapeAnalysis, op: Builder, view: OperandView) -> ir.Value:
    count = _read(analysis, op, view.value, _tokens(analysis, view))
    assert count is not None
    return count


def shows_token_count(analysis: ShapeAnalysis, view: OperandView) -> bool:
    """False where the tokens share an axis with the batch, so that no shape tells their number."""
    tokens = _tokens(analysis, view)
    return len(set(tokens)) == 1 or tokens in (analysis.lengths(view.value) or ())


def _tokens(analysis: ShapeAnalysis, view: OperandView) -> Lengths:
    per_token = view.size // math.prod(view.index_bhsd.shape[::2]) or 1
    sizes = (math.prod(probe.shape(view.value)) for probe in analysis.probes)
    return tuple(size // (per_token * batch) for size, batch in zip(sizes, analysis.sizes("batch")))


def _read(
    analysis: ShapeAnalysis, op: Builder, value: ir.Value, wanted: Lengths
) -> ir.Value | None:
    """A length that is fixed, or is one of the value's axes."""
    if len(set(wanted)) == 1:
        return op.constant(wanted[0])
    axes = analysis.lengths(value) or ()
    return op.length(value, axes.index(wanted)) if wanted in axes else None
