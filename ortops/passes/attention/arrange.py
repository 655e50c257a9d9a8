"""Brings a block's operands into the operator's layouts, and its output back into the graph's."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ortops.passes.analysis.shapes import ShapeAnalysis
from ortops.passes.attention.block import Block, Form, OperandView
from ortops.passes.attention.extent import Extent, token_count
from ortops.passes.attention.step import build_dims


class Arranger:
    def __init__(self, analysis: ShapeAnalysis, block: Block, extent: Extent) -> None:
        self.analysis, self.block, self.extent, self.op = analysis, block, extent, extent.op

    def operands(self) -> dict[str, ir.Value]:
        """The node's inputs that hold Q, K and V, by name."""
        block, q, k = self.block, self.block.query, self.block.key
        if block.packed or block.gated:
            heads = 2 * q.heads if block.gated else q.heads + 2 * k.heads
            inputs = {"query": self._flatten(q, q.value, self.extent.new, heads * q.head_size)}
        else:
            inputs = {"query": self._by_token(q, self._shifted(0), self.extent.new)}
        if block.head_scales is not None:
            factors = self.op.constant(block.head_scales.repeat(q.head_size), block.dtype)
            inputs["query"] = self.op("Mul", inputs["query"], factors)
        for side, (name, view) in enumerate((("key", k), ("value", block.value))):
            past = block.caches[side].past if block.caches else None
            if block.form is Form.OWN_TOKENS:
                if not block.packed:
                    inputs[name] = self._by_token(view, self._shifted(1 + side), self.extent.new)
                inputs.update({f"past_{name}": past} if past else {})
                continue
            value, tokens = self._shifted(1 + side), token_count(self.analysis, self.op, view)
            if not block.by_head:
                inputs[name] = self._by_token(view, value, tokens)
                continue
            value = self._arrange(view, value, "bhsd", tokens)
            inputs[f"past_{name}"] = self.op("Concat", past, value, axis=2) if past else value
            if block.form is Form.SHARED_CACHE:
                inputs[name] = self._no_tokens(view)
        return inputs

    def _shifted(self, index: int) -> ir.Value:
        """The value of Q, K or V, plus its part of MultiHeadAttention's bias."""
        block = self.block
        views = block.query, block.key, block.value
        value = views[index].value
        if block.projection_bias is None or len(self.analysis.main.shape(value)) != 3:
            return value
        edges = np.cumsum([0, *(view.heads * view.head_size for view in views)]).tolist()
        part = self.op("Slice", block.projection_bias, [edges[index]], [edges[index + 1]])
        return self.op("Add", value, part)

    def _no_tokens(self, view: OperandView) -> ir.Value:
        dtype = self.block.dtype
        wide = dtype == ir.DataType.BFLOAT16  # ConstantOfShape has bf16 only from opset 20
        zero = ir.tensor(np.zeros(1, np.float32 if wide else dtype.numpy()))
        shape = self.op.vector(self.extent.batch, 0, view.heads * view.head_size)
        empty = self.op("ConstantOfShape", shape, value=zero)
        return self.op.cast(empty, dtype) if wide else empty

    def _flatten(
        self, view: OperandView, value: ir.Value, tokens: ir.Value, width: int
    ) -> ir.Value:
        """A value whose elements are in (b, s, ...) order, as (b, s, width)."""
        shape = self.analysis.main.shape(view.value)
        lengths = self.analysis.lengths(view.value) or ()
        leads = lengths[:1] == (self.analysis.sizes("batch"),)
        if leads and shape[1:2] == view.index_bhsd.shape[2:3]:
            if shape[2:] == (width,):
                return value
            if all(len(set(axis)) == 1 for axis in lengths[2:]):
                return self.op("Reshape", value, [0, 0, width])
        return self.op("Reshape", value, self.op.vector(self.extent.batch, tokens, width))

    def _by_token(self, view: OperandView, value: ir.Value, tokens: ir.Value) -> ir.Value:
        width = view.heads * view.head_size
        if view.has_order("bshd"):
            return self._flatten(view, value, tokens, width)
        return self.op("Reshape", self._arrange(view, value, "bshd", tokens), [0, 0, width])

    def _arrange(
        self, view: OperandView, value: ir.Value, wanted: str, tokens: ir.Value
    ) -> ir.Value:
        order = wanted if view.has_order(wanted) else view.order
        assert order is not None
        main = dict(zip("bhsd", view.index_bhsd.shape))
        if self.analysis.main.shape(view.value) != tuple(main[axis] for axis in order):
            sizes = (self.extent.batch, view.heads, tokens, view.head_size)
            lengths: dict[str, ir.Value | int] = dict(zip("bhsd", sizes))
            value = self.op("Reshape", value, self.op.vector(*(lengths[a] for a in order)))
        if order == wanted:
            return value
        return self.op("Transpose", value, perm=[order.index(axis) for axis in wanted])

    def restore(self, output: ir.Value) -> ir.Value:
        """The node's output in the form of the value that it replaces."""
        op, view, analysis = self.op, self.block.output, self.analysis
        dims, order = analysis.dims(view.value), view.order
        assert dims is not None and order is not None
        count, axes = (
            len(analysis.probes),
            {"b": analysis.sizes("batch"), "s": analysis.sizes("new")},
        )
        made = axes["b"], axes["s"], (view.heads * view.head_size,) * count
        if order != "bshd":
            output = op("Reshape", output, [0, 0, view.heads, view.head_size])
            output = op("Transpose", output, perm=["bshd".index(axis) for axis in order])
            axes.update(h=(view.heads,) * count, d=(view.head_size,) * count)
        if analysis.lengths(view.value) != (
            made if order == "bshd" else tuple(map(axes.get, order))
        ):
            output = op("Reshape", output, op.vector(*build_dims(op, dims, self.extent.size)))
        dtype = analysis.dtype(view.value)
        return output if dtype == self.block.dtype else op.cast(output, dtype)
