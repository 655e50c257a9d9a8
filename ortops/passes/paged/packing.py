"""Runs the rest of a graph on packed tokens: as one row, with each token's own position."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ortops.passes.analysis.interface import Sizes
from ortops.passes.analysis.probe import Probe
from ortops.passes.analysis.shapes import Dim, ShapeAnalysis
from ortops.passes.attention.masks import feed_padding
from ortops.passes.attention.step import INT32, INT64, build_dims, build_size
from ortops.passes.graph.builder import Builder
from ortops.passes.graph.flow import (
    SHAPE_READS,
    Unproven,
    contents_read,
    is_grouped_attention,
    operand,
    reads,
    upstream,
)

_BATCH, _NEW = Dim(1, ("batch",), 0), Dim(1, ("new",), 0)


class Packing:
    """The inputs of the paged model, and what stands in for those of the dense one."""

    def __init__(self, analysis: ShapeAnalysis, op: Builder, roots: Sequence[ir.Value]) -> None:
        """`roots` are the values of the dense graph that the paged one still needs."""
        self.analysis, self.op = analysis, op
        if "new" in analysis.interface.static:
            raise Unproven("it takes a fixed number of tokens")
        if analysis.flow.model.opset_imports[""] < 13:
            raise Unproven("its opset is too old; export with opset 14 or newer")
        self._probes = [analysis.probe(Sizes(2, 3, past)) for past in (4, 0, 100_003)]
        for probe in self._probes:
            feed_padding(probe, np.ones((probe.sizes.batch, probe.sizes.total), bool))
        self._sizes: dict[ir.Value, tuple[Dim, ...]] = {}
        self._positions: dict[ir.Value, int] = {}
        live = set(upstream(roots, self._follow))
        used = [value for value in analysis.flow.inputs if value in live]
        self.dense_tokens, self.dense_positions = self._roles(used)

        tokens, rest = self.dense_tokens, analysis.main.shape(self.dense_tokens)[2:]
        name = "inputs_embeds" if rest else "input_ids"
        self.tokens = ir.val(name, tokens.dtype if rest else INT64, ["num_tokens", *rest])
        self.cumulative = ir.val("cumulative_sequence_lengths", INT32, ["batch_size + 1"])
        self.past = ir.val("past_sequence_lengths", INT32, ["batch_size"])
        self.block_table = ir.val("block_table", INT32, ["batch_size", "max_num_blocks"])
        self.metadata = ir.val("attention_metadata", INT32, [3])
        self.position_ids: ir.Value | None = None
        if self.dense_positions and len(shape := analysis.main.shape(self.dense_positions)) == 3:
            self.position_ids = ir.val("position_ids", INT64, [shape[0], "num_tokens"])
        self.starts = op("Slice", self.cumulative, [0], [-1])
        self.ends = op("Slice", self.cumulative, [1], [np.iinfo(np.int32).max])

    @property
    def inputs(self) -> list[ir.Value]:
        shared = [self.block_table, self.cumulative, self.past, self.metadata]
        return [self.tokens, *filter(None, [self.position_ids]), *shared]

    def replacements(self) -> dict[ir.Value, ir.Value]:
        analysis, op = self.analysis, self.op
        count = op.length(self.tokens, 0)

        def lengths(dims: Sequence[Dim]) -> list[ir.Value | int]:
            return build_dims(op, dims, lambda name: 1 if name == "batch" else count)

        def like(dense: ir.Value, packed: ir.Value) -> ir.Value:
            shaped = op("Reshape", packed, op.vector(*lengths(analysis.dims(dense) or ())))
            return (
                shaped
                if packed.dtype == analysis.dtype(dense)
                else op.cast(shaped, analysis.dtype(dense))
            )

        positions = self._derive_positions(count)
        found = {self.dense_tokens: like(self.dense_tokens, self.tokens)}
        if self.dense_positions:
            found[self.dense_positions] = like(self.dense_positions, self.position_ids or positions)
        for value, offset in self._positions.items():
            shifted = op("Add", positions, op.constant(offset, INT32)) if offset else positions
            found[value] = like(value, shifted)
        for value, dims in self._sizes.items():
            found[value] = build_size(
                op, lengths(dims), analysis.main.shape(value), analysis.dtype(value)
            )
        return found

    def _derive_positions(self, count: ir.Value) -> ir.Value:
        """Each token's position, on the device: its index, shifted as its sequence requires."""
        op = self.op
        index = op("Range", op.constant(0, INT32), op.cast(count, INT32), op.constant(1, INT32))
        begun = op("GreaterOrEqual", op("Reshape", index, [-1, 1]), self.starts)
        counts = op("ReduceSum", op.cast(begun, ir.DataType.FLOAT), [1], keepdims=0)
        sequence = op("Sub", op.cast(counts, INT32), op.constant(1, INT32))
        return op("Add", index, op("Gather", op("Sub", self.past, self.starts), sequence))

    def _follow(self, node: ir.Node) -> list[ir.Value]:
        analysis, value = self.analysis, node.outputs[0]
        if is_grouped_attention(node) or analysis.flow.is_constant(value):
            return []
        if len(node.outputs) == 1 and (dims := analysis.elements(value)):
            if not any(dim.counts_past or "other" in dim.factors for dim in dims):
                self._sizes[value] = dims
                return []
            if node.op_type in SHAPE_READS:
                raise Unproven("it depends on a sequence's whole length, outside its attention")
        if (offset := self._position_offset(value)) is not None:
            self._positions[value] = offset
            return []
        self._require_token_axis(node)
        return reads(node)

    def _position_offset(self, value: ir.Value) -> int | None:
        """c, if the value is each new token's position plus c when nothing is padded."""
        analysis, mask = self.analysis, self.analysis.interface.mask
        if analysis.flow.sources(value) & ~(analysis.flow.sources(mask) if mask else 0):
            return None
        dims = [dim for dim in analysis.dims(value) or () if dim != Dim(0, (), 1)]
        if dims not in ([_NEW], [_BATCH, _NEW]) or analysis.dtype(value) == ir.DataType.BOOL:
            return None

        def offsets(probe: Probe) -> np.ndarray:
            sizes = probe.sizes
            return probe.steady(value).reshape(-1, sizes.new) - np.arange(sizes.past, sizes.total)

        known = [probe for probe in self._probes if probe.abstract(value).shape is not None]
        distinct = {float(x) for probe in known for x in offsets(probe).ravel()}
        whole = len(known) > 1 and len(distinct) == 1 and (offset := distinct.pop()).is_integer()
        return int(offset) if whole else None

    def _require_token_axis(self, node: ir.Node) -> None:
        """A reduction over tokens may show only at lengths or values that no sample has."""

        def per_token(value: ir.Value) -> bool | None:
            dims = self.analysis.dims(value)
            return None if dims is None else any("new" in dim.factors for dim in dims)

        inputs = (value for value in contents_read(node) if self.analysis.flow.sources(value))
        if False in map(per_token, node.outputs) and any(map(per_token, inputs)):
            raise Unproven(mixing_reason(node))

    def _roles(self, used: Sequence[ir.Value]) -> tuple[ir.Value, ir.Value | None]:
        """The inputs that hold the tokens and their positions."""
        analysis = self.analysis
        for value in used:
            dims = analysis.interface.axes.get(value, ())
            if value is analysis.interface.mask:
                raise Unproven("it uses the attention mask outside its attention")
            if "new" not in dims:
                raise Unproven(
                    f"it carries state from token to token in '{value.name}', as a convolution or "
                    "a recurrent layer does, and packing would mix its sequences"
                )
        tokens = max(used, key=self._vocabulary)
        others = [value for value in used if value is not tokens]
        # An id that is embedded is a position if it says so, or if nothing else can be.
        positions = [
            value
            for value in others
            if analysis.dtype(value).is_integer()
            and (
                "pos" in str(value.name) or not (analysis.is_activation(value) and self._positions)
            )
        ]
        if len(others) > 1 or positions != others:
            names = ", ".join(f"'{value.name}'" for value in others)
            raise Unproven(f"a paged model takes only tokens and positions, and it has {names}")
        return tokens, next(iter(positions), None)

    def _vocabulary(self, value: ir.Value) -> tuple[bool, bool, int]:
        """Ranks an input as the tokens: embeddings, or ids that are embedded by a large table."""
        analysis, rows = self.analysis, 0
        for node in analysis.flow.nodes:
            index = operand(node, 1) if node.op_type.startswith("Gather") else None
            if index is not None and analysis.flow.sources(index) == analysis.flow.sources(value):
                rows = max(
                    rows, *(analysis.main.abstract(node.inputs[0] or index).shape or (0,))[:1]
                )
        embedded = analysis.is_activation(value) and "pos" not in str(value.name)
        return analysis.dtype(value).is_floating_point(), embedded, rows


def mixing_reason(node: ir.Node) -> str:
    return (
        f"{node.op_type} '{node.name}' mixes tokens outside its attention, "
        "so packing would mix its sequences"
    )
