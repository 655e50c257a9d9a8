"""Builds the node's `key_mask`, `attention_bias` and `bidirectional_spans`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ortops.passes.analysis.shapes import ShapeAnalysis
from ortops.passes.attention.block import Block, KeyMask, Term
from ortops.passes.attention.extent import INT32, INT64, Extent
from ortops.passes.graph.flow import STOCK, Unproven

BOOL, FLOAT = ir.DataType.BOOL, ir.DataType.FLOAT


class MaskEmitter:
    """Works from the true shapes of the masks, also for a block that is probed in miniature."""

    def __init__(
        self,
        analysis: ShapeAnalysis,
        block: Block,
        extent: Extent,
        domain: str,
        shared: Callable[[ir.Value], ir.Value],
    ) -> None:
        self.analysis, self.block, self.extent, self.op = analysis.whole, block, extent, extent.op
        self.stock, self.shared = domain == STOCK, shared

    def inputs(self) -> dict[str, ir.Value]:
        op, block, seen, inputs = self.op, self.block, self.block.visibility, {}
        biases = list(map(self._bias, block.bias))
        if seen.padding:
            inputs["key_mask"] = self._key_mask(seen.padding)
        if seen.padding and self.stock:
            shown = op("Reshape", inputs["key_mask"], op.vector(-1, 1, 1, self.extent.width))
            biases.append((self._hide(shown, Term(shown, (), hides_when=False)), FLOAT))
        if seen.spans:
            inputs["bidirectional_spans"] = self._spans(seen.spans)
        if len(biases) > 1 or (biases and self.stock):
            wide = (self._as(FLOAT, *bias) for bias in biases)
            total = functools.reduce(lambda a, b: op("Add", a, b), wide)
            if self.stock:
                total = op("Expand", total, op.vector(1, 1, self.extent.new, 1))
            biases = [(total, FLOAT)]
        if biases:
            inputs["attention_bias"] = self._as(block.dtype, *biases[0])
        return inputs

    def _as(self, dtype: ir.DataType, value: ir.Value, own: ir.DataType) -> ir.Value:
        return value if own == dtype else self.op.cast(value, dtype)

    def _key_mask(self, padding: KeyMask) -> ir.Value:
        op, mask, dtype = self.op, padding.source, self.analysis.dtype(padding.source)
        lengths = self.analysis.lengths(mask) or ()
        if padding.test in ("nonzero", "zero"):
            mask = self._as(BOOL, mask, dtype)
            mask = op("Not", mask) if padding.test == "zero" else mask
        else:
            compared = dtype if dtype in (INT32, INT64) else FLOAT
            kind, bound = ("Equal", 1) if padding.test == "one" else ("Greater", 0)
            mask = op(kind, self._as(compared, mask, dtype), op.constant(bound, compared))
        if len(lengths) != 2:
            mask = op("Flatten", mask, axis=-1)
        if len(lengths) < 2 or lengths[0] != self.block.scores.batch:
            mask = op("Expand", mask, op.vector(self.extent.batch, 1))
        if self._may_differ_in_width(padding.source, padding.may_be_short):
            mask = op.cast(self._padded(op.cast(mask, FLOAT), rank=2, fill=0), BOOL)
        return mask

    def _may_differ_in_width(self, mask: ir.Value, may_be_short: bool) -> bool:
        columns = (self.analysis.lengths(mask) or ((1,),))[-1]
        callers_choice = may_be_short and mask.is_graph_input() and len(set(columns)) > 1
        return callers_choice or columns != self.block.scores.keys

    def _padded(self, value: ir.Value, rank: int, fill: float) -> ir.Value:
        """An fp32 value with as many columns as the node has keys."""
        op = self.op
        missing = op("Sub", self.extent.width, op.length(value, -1))
        return op("Pad", value, op.vector(*[0] * (2 * rank - 1), missing), op.constant(fill, FLOAT))

    def _spans(self, labels: ir.Value) -> ir.Value:
        """The range of positions that has each label."""
        op = self.op
        labels = op("Reshape", op.cast(labels, INT64), op.vector(-1, 1, op.length(labels, -1)))
        count = op("Add", op("Abs", op("ReduceMax", labels, keepdims=0)), 1)
        members = op("Equal", labels, op("Reshape", op("Range", 0, count, 1), [-1, 1]))
        members = op.cast(members, FLOAT)
        start = op.cast(op("ArgMax", members, axis=2), INT32)
        length = op("Gather", op("CumSum", op.cast(members, INT32), 2), [-1], axis=2)
        spans = op("Concat", start, op("Add", start, length), axis=2)
        return op("Expand", spans, op.vector(self.extent.batch, 1, 1))

    def _hide(self, condition: ir.Value, term: Term) -> ir.Value:
        """A condition as an fp32 bias."""
        # The stock fp16 kernel turns a row of -inf into NaN, which would spread from the padding.
        lowest = -65504 if self.block.dtype == ir.DataType.FLOAT16 else -1e30
        fill = term.fill if term.fill == -math.inf and not self.stock else lowest
        fills = [self.op.constant(x, FLOAT) for x in (fill, 0)]
        return self.op("Where", condition, *(fills if term.hides_when else fills[::-1]))

    def _bias(self, term: Term) -> tuple[ir.Value, ir.DataType]:
        """One term as (b or 1, h or 1, s or 1, the number of keys), and its type."""
        op, analysis, extent = self.op, self.analysis, self.extent
        analysis.require_shape(source := self.shared(term.value))
        bias, dtype, shape = source, analysis.dtype(source), analysis.main.shape(source)
        if term.hides_when is not None:
            bias, dtype = self._hide(self._as(BOOL, bias, dtype), term), FLOAT
        elif term.gain != 1:
            bias, dtype = op("Mul", op.cast(bias, FLOAT), op.constant(term.gain, FLOAT)), FLOAT
        heads, sequences = self._leading_axes(term, shape[:-2])
        if len(shape) != 4 or len(term.lead) != 2 or shape[1] != heads:
            last = [op.length(source, axis) if len(shape) >= -axis else 1 for axis in (-2, -1)]
            bias = op("Reshape", bias, op.vector(-1, heads, *last))

        # The rest is done in fp32, since ORT's CPU provider cannot expand or pad bf16.
        wide = self._as(FLOAT, bias, dtype)
        if sequences.max() and not np.array_equal(sequences, np.arange(len(sequences))):
            bias, dtype = (wide := self._repeated(wide, sequences)), FLOAT
        if max((analysis.lengths(source) or ((1,),))[-1]) == 1 and not term.may_be_short:
            return op("Expand", wide, op.vector(1, 1, 1, extent.width)), FLOAT
        # A cache that is updated in place may be wider than the tokens so far.
        preallocated = self.block.in_step and analysis.interface.mask is not None
        if preallocated or self._may_differ_in_width(source, term.may_be_short):
            return self._padded(wide, rank=4, fill=-math.inf if term.may_be_short else 0), FLOAT
        return bias, dtype

    def _leading_axes(self, term: Term, own: tuple[int, ...]) -> tuple[int, np.ndarray]:
        """How many heads the term tells apart, and which of its slices each sequence uses."""
        batch, heads = self.block.scores.batch[0], self.block.scores.heads
        numbered = np.arange(math.prod(own)).reshape(((1,) * len(term.lead) + own)[len(own) :])
        spread = np.broadcast_to(numbered, term.lead).reshape(batch, -1)
        for count in (1, heads):
            if (spread == spread[:, :1] // count * count + np.arange(count)).all():
                return count, spread[:, 0] // count
        raise Unproven("its bias is shared by some heads and not by others")

    def _repeated(self, bias: ir.Value, sequences: np.ndarray) -> ir.Value:
        """A bias with a slice for each window or each image, with one for each sequence."""
        op, count, slices = self.op, len(sequences), sequences.max() + 1
        copies = op("Div", self.extent.batch, op.length(bias, 0))
        if np.array_equal(sequences, np.arange(count) % slices):
            return op("Tile", bias, op.vector(copies, 1, 1, 1))
        if np.array_equal(sequences, np.arange(count) // (count // slices)):
            return op("Gather", bias, op("Div", op("Range", 0, self.extent.batch, 1), copies))
        raise Unproven("its bias is shared by some sequences and not by others")
