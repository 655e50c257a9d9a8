"""Turns a described block into a GroupQueryAttention node, ours or ONNX Runtime's."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ortops.passes.analysis.shapes import ShapeAnalysis
from ortops.passes.attention.block import Block, OperandView, Table, Term
from ortops.passes.attention.step import INT32, Step, build_dims
from ortops.passes.graph.flow import STOCK, Unproven

GROUPED_INPUTS = (
    *("query", "key", "value", "past_key", "past_value", "seqlens_k", "total_sequence_length"),
    *("cos_cache", "sin_cache", "position_ids", "attention_bias", "head_sink"),
    *("k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens", "key_mask"),
)


@dataclass(frozen=True)
class Rewrite:
    """New nodes that are in no graph yet, and the values that they would replace."""

    block: Block
    node: ir.Node
    output: ir.Value
    presents: dict[ir.Value, ir.Value]
    bias: ir.Value | None


class Emitter:
    def __init__(self, analysis: ShapeAnalysis, step: Step, domain: str) -> None:
        self.analysis, self.step, self.op, self.domain = analysis, step, step.op, domain
        self._first: dict[int, ir.Value] = {}

    def emit(self, block: Block) -> Rewrite:
        op, step, seen = self.op, self.step, block.visibility
        inputs = self._operands(block)
        inputs["seqlens_k"] = step.per_sequence(step.last)
        inputs["total_sequence_length"] = op.cast(step.width, INT32)
        attributes: dict[str, Any] = {
            "num_heads": block.query.heads,
            "kv_num_heads": block.key.heads,
            "scale": float(block.scale),
        }
        optional = {
            "softcap": float(block.softcap),
            "local_window_size": seen.window,
            "right_window_size": seen.ahead,
            "gated_query": int(block.gated),
        }
        attributes.update({name: value for name, value in optional.items() if value})
        if not seen.causal:
            attributes["causal"] = 0
        if block.caches and (seen.causal or self.domain != STOCK):
            inputs["query_seqlens"] = step.per_sequence(step.on_device(step.new))
        if block.sinks is not None:
            inputs["head_sink"] = op.constant(block.sinks, block.dtype)
        self._add_rotary(block, inputs, attributes)
        self._add_norms(block, inputs, attributes)
        self._add_masks(block, inputs)

        outputs = [True] * (3 if block.caches or (self.domain == STOCK and block.read_only) else 1)
        ordered = [inputs.get(name) for name in GROUPED_INPUTS]
        node = op.node("GroupQueryAttention", ordered, attributes, self.domain, outputs)
        presents = zip(block.caches or (), node.outputs[1:])
        return Rewrite(
            block,
            node,
            self._restore(node.outputs[0], block),
            {cache.present: new for cache, new in presents if cache.present},
            inputs.get("attention_bias"),
        )

    def _operands(self, block: Block) -> dict[str, ir.Value]:
        q, k, v = block.query, block.key, block.value
        if block.packed:
            inputs = {"query": self._flatten(q.value, (q.heads + 2 * k.heads) * q.head_size)}
        elif block.gated:
            inputs = {"query": self._flatten(q.value, 2 * q.heads * q.head_size)}
        else:
            inputs = {"query": self._by_token(q)}
        if block.read_only:  # the operator's shared-KV form: all in the past, and nothing new
            # ConstantOfShape has bf16 only from opset 20.
            wide = block.dtype == ir.DataType.BFLOAT16
            zero = ir.tensor(np.zeros(1, np.float32 if wide else block.dtype.numpy()))
            for name, view in (("key", k), ("value", v)):
                shape = self.op.vector(self.step.batch, 0, view.heads * view.head_size)
                empty = self.op("ConstantOfShape", shape, value=zero)
                inputs[name] = self.op.cast(empty, block.dtype) if wide else empty
                inputs[f"past_{name}"] = self._arrange(view, "bhsd", -1)
        elif not block.packed:
            inputs.update(key=self._by_token(k), value=self._by_token(v))
        if block.caches:
            inputs.update(past_key=block.caches[0].past, past_value=block.caches[1].past)
        return inputs

    def _flatten(self, value: ir.Value, width: int) -> ir.Value:
        """A value whose elements are in (b, s, ...) order, as (b, s, width)."""
        probes = self.analysis.probes
        if all(p.shape(value) == (p.sizes.batch, p.sizes.new, width) for p in probes):
            return value
        return self.op("Reshape", value, self.op.vector(self.step.batch, self.step.new, width))

    def _by_token(self, view: OperandView) -> ir.Value:
        width = view.heads * view.head_size
        if view.has_order("bshd"):
            return self._flatten(view.value, width)
        return self.op("Reshape", self._arrange(view, "bshd", self.step.new), [0, 0, width])

    def _arrange(self, view: OperandView, wanted: str, tokens: ir.Value | int) -> ir.Value:
        order = wanted if view.has_order(wanted) else view.order
        assert order is not None
        value, main = view.value, dict(zip("bhsd", view.index_bhsd.shape))
        if self.analysis.main.shape(value) != tuple(main[axis] for axis in order):
            sizes = (self.step.batch, view.heads, tokens, view.head_size)
            lengths: dict[str, ir.Value | int] = dict(zip("bhsd", sizes))
            value = self.op("Reshape", value, self.op.vector(*(lengths[a] for a in order)))
        if order == wanted:
            return value
        return self.op("Transpose", value, perm=[order.index(axis) for axis in wanted])

    def _restore(self, output: ir.Value, block: Block) -> ir.Value:
        """The node's output in the form of the value that it replaces."""
        op, view, analysis = self.op, block.output, self.analysis
        dims, width = analysis.dims(view.value), view.heads * view.head_size
        assert dims is not None and view.order is not None
        if not view.has_order("bshd"):
            output = op("Reshape", output, [0, 0, view.heads, view.head_size])
            output = op("Transpose", output, perm=["bshd".index(axis) for axis in view.order])
        if not view.has_order("bshd") or any(
            p.shape(view.value) != (p.sizes.batch, p.sizes.new, width) for p in analysis.probes
        ):
            lengths = build_dims(op, dims, functools.partial(self.step.size, in_place=False))
            output = op("Reshape", output, op.vector(*lengths))
        dtype = analysis.dtype(view.value)
        return output if dtype == block.dtype else op.cast(output, dtype)

    def _shared(self, value: ir.Value) -> ir.Value:
        """The first layer's copy of something that each layer computes for itself."""
        return self._first.setdefault(self.analysis.identity(value), value)

    def _add_rotary(
        self, block: Block, inputs: dict[str, ir.Value], attributes: dict[str, Any]
    ) -> None:
        if (rotary := block.query.rotary) is None:
            return
        op, step, rows = self.op, self.step, rotary.cos.rows
        attributes.update(do_rotary=1, rotary_interleaved=int(rotary.interleaved))
        inputs["cos_cache"] = self._table(rotary.cos, block.dtype)
        inputs["sin_cache"] = self._table(rotary.sin, block.dtype)
        if rows is None:
            inputs["position_ids"] = step.table_rows(rotary.cos.batched)
        else:
            ids = op("Reshape", self._shared(rows), op.vector(-1, step.new))
            inputs["position_ids"] = op("Expand", ids, op.vector(step.batch, step.new))

    def _table(self, table: Table, dtype: ir.DataType) -> ir.Value:
        op, columns = self.op, table.columns
        value = op("Reshape", self._shared(table.value), [-1, table.width])
        if len(columns) < table.width:
            value = op("Slice", value, [columns.start], [columns.stop], [1], [columns.step])
        value = op("Neg", value) if table.negated else value
        return value if self.analysis.dtype(table.value) == dtype else op.cast(value, dtype)

    def _add_norms(
        self, block: Block, inputs: dict[str, ir.Value], attributes: dict[str, Any]
    ) -> None:
        norms = {side: view.norm for side, view in zip("qk", (block.query, block.key)) if view.norm}
        if not norms:
            return
        gains = np.concatenate([norm.gain for norm in norms.values()])

        def rounding(shift: float) -> float:
            stored = (gains - shift).astype(block.dtype.numpy()).astype(np.float32)
            return float(np.abs(stored + shift - gains).max())

        # A gain of 1 + w, summed in fp32, fits a 16-bit weight only as w.
        if shift := min((0.0, 1.0), key=rounding):
            attributes["qk_norm_shift"] = shift
        epsilons = {f"{side}_norm_epsilon": norm.epsilon for side, norm in norms.items()}
        same = len(distinct := set(epsilons.values())) == 1
        attributes.update({"qk_norm_epsilon": distinct.pop()} if same else epsilons)
        for side, norm in norms.items():
            inputs[f"{side}_norm_weight"] = self.op.constant(norm.gain - shift, block.dtype)

    def _add_masks(self, block: Block, inputs: dict[str, ir.Value]) -> None:
        op, step = self.op, self.step
        biases = [self._bias(term, block) for term in block.bias]
        if block.visibility.padding and self.domain == STOCK:
            shown = op("Reshape", step.key_mask, op.vector(step.batch, 1, 1, step.width))
            biases.append(self._hide(shown, False, block.dtype))
        elif block.visibility.padding:
            inputs["key_mask"] = step.key_mask
        if biases:
            bias = functools.reduce(lambda a, b: op("Add", a, b), biases)
            bias = op.cast(bias, block.dtype)
            if self.domain == STOCK:
                bias = op("Expand", bias, op.vector(1, 1, step.new, 1))
            inputs["attention_bias"] = bias

    def _hide(self, condition: ir.Value, when: bool, dtype: ir.DataType) -> ir.Value:
        # The stock fp16 kernel turns a row of -inf into NaN, which would spread from the padding.
        lowest = -65504 if dtype == ir.DataType.FLOAT16 else -1e30
        fills = [self.op.constant(x, ir.DataType.FLOAT) for x in (lowest, 0)]
        return self.op("Where", condition, *(fills if when else fills[::-1]))

    def _bias(self, term: Term, block: Block) -> ir.Value:
        """One term in fp32, as (b or 1, h or 1, s or 1, the mask's width)."""
        op, analysis, step, value = self.op, self.analysis, self.step, self._shared(term.value)
        analysis.require_regular([value])
        *lead, rows, columns = (1,) * len(term.lead) + (1, 1) + analysis.main.shape(value)
        lead = lead[len(lead) - len(term.lead) :]
        batch, heads = analysis.main.sizes.batch, block.query.heads
        spread = np.broadcast_to(np.arange(math.prod(lead)).reshape(lead), term.lead)
        forms = ((1, 1), (1, heads), (batch, 1), (batch, heads))
        matches = (
            h
            for b, h in forms
            if (spread.reshape(batch, heads) == np.arange(b * h).reshape(b, h)).all()
        )
        if (own_heads := next(matches, None)) is None:
            raise Unproven("its bias is shared by some heads and not by others")
        if columns not in (1, analysis.main.sizes.total):
            raise Unproven("its mask is shorter than its keys")
        shape = op.vector(
            -1, own_heads, step.new if rows > 1 else 1, op.length(value, -1) if columns > 1 else 1
        )
        if term.hides_when is None:
            bias = op.cast(value, ir.DataType.FLOAT)
            if term.gain != 1:
                bias = op("Mul", bias, op.constant(term.gain, ir.DataType.FLOAT))
        else:
            bias = self._hide(value, term.hides_when, block.dtype)
        bias = op("Reshape", bias, shape)
        if columns == 1:
            return op("Expand", bias, op.vector(1, 1, 1, step.width))
        if analysis.interface.mask is None or not analysis.interface.pasts:
            return bias
        unused = op("Sub", step.width, op.length(value, -1))
        return op("Pad", bias, op.vector(*[0] * 7, unused))
