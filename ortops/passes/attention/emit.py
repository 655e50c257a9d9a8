"""Turns a described block into a GroupQueryAttention node, ours or ONNX Runtime's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ortops.passes.analysis.shapes import ShapeAnalysis
from ortops.passes.attention.arrange import Arranger
from ortops.passes.attention.block import Alignment, Block, Form, Table
from ortops.passes.attention.emit_masks import MaskEmitter
from ortops.passes.attention.extent import INT32, Extent, operand_extent
from ortops.passes.attention.step import Step
from ortops.passes.graph.flow import STOCK

GROUPED_INPUTS = (
    *("query", "key", "value", "past_key", "past_value", "seqlens_k", "total_sequence_length"),
    *("cos_cache", "sin_cache", "position_ids", "attention_bias", "head_sink"),
    *("k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens", "key_mask"),
    *("bidirectional_spans", "query_starts"),
)


@dataclass(frozen=True)
class Rewrite:
    """New nodes that are in no graph yet, and the values that they would replace."""

    block: Block
    analysis: ShapeAnalysis  # in the block's own sizes
    extent: Extent
    node: ir.Node
    inputs: dict[str, ir.Value]
    output: ir.Value
    presents: dict[ir.Value, ir.Value]


class Emitter:
    def __init__(self, step: Step, domain: str) -> None:
        self.step, self.op, self.domain = step, step.op, domain
        self._first: dict[int, ir.Value] = {}

    def emit(self, analysis: ShapeAnalysis, block: Block) -> Rewrite:
        op, seen, stock = self.op, block.visibility, self.domain == STOCK
        extent = self.step if block.in_step else operand_extent(analysis, op, block)

        def shared(value: ir.Value) -> ir.Value:
            """The first layer's copy of something that each layer computes for itself."""
            return self._first.setdefault(analysis.identity(value), value)

        arranger = Arranger(analysis, block, extent)
        inputs = arranger.operands() | self._lengths(block, extent)
        inputs |= MaskEmitter(analysis, block, extent, self.domain, shared).inputs()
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
        if block.sinks is not None:
            inputs["head_sink"] = op.constant(block.sinks, block.dtype)
        if rotary := block.query.rotary:
            attributes.update(do_rotary=1, rotary_interleaved=int(rotary.interleaved))
            for name, table in (("cos_cache", rotary.cos), ("sin_cache", rotary.sin)):
                inputs[name] = self._table(shared(table.value), table)
                if analysis.dtype(table.value) != block.dtype:
                    inputs[name] = op.cast(inputs[name], block.dtype)
            inputs["position_ids"] = extent.table_rows(rotary.cos.batched)
            if rotary.cos.rows is not None:
                ids = op("Reshape", shared(rotary.cos.rows), op.vector(-1, extent.new))
                inputs["position_ids"] = op("Expand", ids, op.vector(extent.batch, extent.new))
        self._add_norms(block, inputs, attributes)

        # The stock operator has no key mask: padding is a part of its bias.
        ordered = [None if stock and n == "key_mask" else inputs.get(n) for n in GROUPED_INPUTS]
        appends = block.caches and block.form is Form.OWN_TOKENS
        outputs = [True] * (3 if appends or (stock and block.form is Form.SHARED_CACHE) else 1)
        node = op.node("GroupQueryAttention", ordered, attributes, self.domain, outputs)
        presents = {}
        for cache, name, index in zip(block.caches or (), ("past_key", "past_value"), (1, 2)):
            if cache.present:
                # A graph output needs a node of its own, since it takes the old value's name.
                joined = (
                    inputs[name]
                    if cache.past
                    else op.node("Identity", [inputs[name]], {}).outputs[0]
                )
                presents[cache.present] = node.outputs[index] if appends else joined
        output = arranger.restore(node.outputs[0])
        return Rewrite(block, analysis, extent, node, inputs, output, presents)

    def _lengths(self, block: Block, extent: Extent) -> dict[str, ir.Value]:
        """The inputs that count keys and queries. Our node needs none to read all of its keys."""
        op, seen, inputs = self.op, block.visibility, {}
        if seen.lengths:
            inputs["seqlens_k"] = op("Sub", op.cast(seen.lengths, INT32), op.constant(1, INT32))
        elif block.in_step or self.domain == STOCK:
            inputs["seqlens_k"] = extent.per_sequence(extent.last)
        if inputs:
            inputs["total_sequence_length"] = op.cast(extent.width, INT32)
        if block.form is Form.READ_ONLY:
            inputs["query_starts"] = self._query_starts(block, extent)
        elif block.caches and (seen.causal or self.domain != STOCK):
            inputs["query_seqlens"] = extent.per_sequence(extent.on_device(extent.new))
        return inputs

    def _query_starts(self, block: Block, extent: Extent) -> ir.Value:
        op, seen = self.op, block.visibility
        if not seen.is_banded or seen.alignment is Alignment.TOP_LEFT:
            return op.constant([0], INT32)
        if seen.alignment is Alignment.AFTER_PAST:
            assert block.caches and block.caches[0].past
            return extent.on_device(op.length(block.caches[0].past, 2))
        if seen.lengths:
            return op("Sub", op.cast(seen.lengths, INT32), extent.on_device(extent.new))
        return extent.on_device(extent.size("past"))

    def _table(self, value: ir.Value, table: Table) -> ir.Value:
        op, columns = self.op, table.columns
        value = op("Reshape", value, [-1, table.width])
        if len(columns) < table.width:
            value = op("Slice", value, [columns.start], [columns.stop], [1], [columns.step])
        return op("Neg", value) if table.negated else value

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
