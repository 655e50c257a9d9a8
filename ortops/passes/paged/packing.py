"""Runs the graph around the layers on packed tokens: as a batch of one row.

That row holds several sequences, so whatever the dense graph derives from its shapes or its mask,
such as positions, must come from the paged inputs instead.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ortops.passes.analysis.interface import Sizes
from ortops.passes.analysis.probe import Probe
from ortops.passes.analysis.shapes import Dim, ShapeAnalysis
from ortops.passes.attention.extent import INT32, INT64
from ortops.passes.attention.step import build_dims, build_size
from ortops.passes.graph.builder import Builder
from ortops.passes.graph.flow import (
    RESHAPES,
    SHAPE_READS,
    Unproven,
    contents_read,
    is_grouped_attention,
    operands,
    reads,
    upstream,
)
from ortops.passes.paged.inputs import classify_inputs
from ortops.passes.paged.longrope import LengthSwitch, find_switch
from ortops.passes.paged.states import is_stateful

BATCH, NEW = Dim(1, ("batch",), 0), Dim(1, ("new",), 0)
_SELECTIONS = RESHAPES | {"Expand", "Gather", "Slice"}


class Packing:
    """The inputs of the paged model, and what stands in for the values of the dense one."""

    def __init__(self, analysis: ShapeAnalysis, op: Builder, roots: Sequence[ir.Value]) -> None:
        """`roots` are the values of the dense graph that the paged one still needs."""
        self.analysis, self.op = analysis, op
        if "new" in analysis.interface.static:
            raise Unproven("it takes a fixed number of tokens")
        if analysis.flow.model.opset_imports[""] < 13:
            raise Unproven("its opset is too old; export with opset 14 or newer")
        self._probes = [analysis.probe(Sizes(2, 3, past)) for past in (4, 0, 100_003)]
        for probe in self._probes:
            mask = analysis.interface.mask
            probe.feed({mask: np.ones_like(probe.noise(mask))} if mask else {})
        self._sizes: dict[ir.Value, tuple[Dim, ...]] = {}
        self._positions: dict[ir.Value, int] = {}  # each with its offset
        self._unmasked: dict[ir.Value, ir.Value] = {}
        self._switches: list[LengthSwitch] = []
        live = set(upstream(roots, self._follow))
        used = [value for value in analysis.flow.inputs if value in live]
        self.dense = dense = classify_inputs(analysis, used, bool(self._positions))

        embedded = analysis.dtype(dense.tokens).is_floating_point()
        self.tokens = self._by_token(dense.tokens, "inputs_embeds" if embedded else "input_ids")
        self.features = [self._by_token(value, str(value.name)) for value in dense.features]
        self.position_ids: ir.Value | None = None
        if dense.positions and len(shape := analysis.main.shape(dense.positions)) == 3:
            self.position_ids = ir.val("position_ids", INT64, [shape[0], "num_tokens"])
        if any(s.positions is not dense.positions or self.position_ids for s in self._switches):
            raise Unproven("it switches on the largest entry of an input that is no plain position")
        self.cumulative = ir.val("cumulative_sequence_lengths", INT32, ["batch_size + 1"])
        self.past = ir.val("past_sequence_lengths", INT32, ["batch_size"])
        self.block_table = ir.val("block_table", INT32, ["batch_size", "max_num_blocks"])
        self.metadata = ir.val("attention_metadata", INT32, [3])
        self.starts = op("Slice", self.cumulative, [0], [-1])
        self.ends = op("Slice", self.cumulative, [1], [np.iinfo(np.int32).max])
        self.totals = op("Add", self.past, op("Sub", self.ends, self.starts))

    @property
    def inputs(self) -> list[ir.Value]:
        by_token = [self.tokens, *filter(None, [self.position_ids]), *self.features]
        return [*by_token, self.block_table, self.cumulative, self.past, self.metadata]

    def _by_token(self, dense: ir.Value, name: str) -> ir.Value:
        row, dtype = self.analysis.main.shape(dense)[2:], self.analysis.dtype(dense)
        return ir.val(name, dtype if row else INT64, ["num_tokens", *row])

    def restore_defaults(self, defaults: Mapping[ir.Value, np.ndarray]) -> None:
        for dense, packed in zip(self.dense.features, self.features):
            if dense in defaults:
                packed.const_value = ir.Tensor(defaults[dense][0])
                self.analysis.flow.graph.register_initializer(packed)

    def replacements(self) -> dict[ir.Value, ir.Value]:
        """What each value of the dense graph becomes, in the order to redirect them in."""
        analysis, op, dense = self.analysis, self.op, self.dense
        count = op.length(self.tokens, 0)

        def lengths(dims: Sequence[Dim]) -> list[ir.Value | int]:
            return build_dims(op, dims, lambda name: 1 if name == "batch" else count)

        def like(old: ir.Value, packed: ir.Value) -> ir.Value:
            shaped = op("Reshape", packed, op.vector(*lengths(analysis.dims(old) or ())))
            dtype = analysis.dtype(old)
            return shaped if packed.dtype == dtype else op.cast(shaped, dtype)

        # All of this is computed on the device, as a CUDA graph needs.
        one = op.constant(1, INT32)
        index = op("Range", op.constant(0, INT32), op.cast(count, INT32), one)
        begun = op("GreaterOrEqual", op("Reshape", index, [-1, 1]), self.starts)
        counts = op("ReduceSum", op.cast(begun, ir.DataType.FLOAT), [1], keepdims=0)
        sequence = op("Sub", op.cast(counts, INT32), one)
        positions = op("Add", index, op("Gather", op("Sub", self.past, self.starts), sequence))
        for switch in self._switches:
            switch.emit(analysis, op, op("Gather", op("Sub", self.totals, one), sequence))

        found = self._unmasked | {dense.tokens: like(dense.tokens, self.tokens)}
        for old, packed in zip(dense.features, self.features):
            found[old] = op("Unsqueeze", packed, [0])
        if dense.positions:
            found[dense.positions] = like(dense.positions, self.position_ids or positions)
        for value, offset in self._positions.items():
            shifted = op("Add", positions, op.constant(offset, INT32)) if offset else positions
            found[value] = like(value, shifted)
        for value, dims in self._sizes.items():
            shape, dtype = analysis.main.shape(value), analysis.dtype(value)
            found[value] = build_size(op, lengths(dims), shape, dtype)
        return found

    def _follow(self, node: ir.Node) -> list[ir.Value]:
        """What the paged graph needs in order to compute a node. Notes what it must replace."""
        analysis, value = self.analysis, node.outputs[0]
        if is_grouped_attention(node) or is_stateful(node) or analysis.flow.is_constant(value):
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
        if (unmasked := self._before_masking(node)) is not None:
            self._unmasked[value] = unmasked
            return [unmasked]
        if switch := find_switch(analysis, node):
            self._switches.append(switch)
            return [switch.positions]
        self._require_token_axis(node)
        return reads(node)

    def _position_offset(self, value: ir.Value) -> int | None:
        """c, if the value is each new token's position plus c when nothing is padded."""
        analysis, mask = self.analysis, self.analysis.interface.mask
        if analysis.flow.sources(value) & ~(analysis.flow.sources(mask) if mask else 0):
            return None
        dims = [dim for dim in analysis.dims(value) or () if dim != Dim(0, (), 1)]
        if dims not in ([NEW], [BATCH, NEW]) or analysis.dtype(value) == ir.DataType.BOOL:
            return None

        def offsets(probe: Probe) -> np.ndarray:
            sizes = probe.sizes
            return probe.steady(value).reshape(-1, sizes.new) - np.arange(sizes.past, sizes.total)

        known = [probe for probe in self._probes if probe.abstract(value).shape is not None]
        distinct = {float(x) for probe in known for x in offsets(probe).ravel()}
        whole = len(known) > 1 and len(distinct) == 1 and (offset := distinct.pop()).is_integer()
        return int(offset) if whole else None

    def _before_masking(self, node: ir.Node) -> ir.Value | None:
        """x, if the node multiplies x by entries of the mask, which are 1 without padding."""
        dims = self.analysis.dims
        for x, factor in (operands(node), operands(node)[::-1]) if node.op_type == "Mul" else ():
            while (move := factor.producer()) and move.op_type in _SELECTIONS:
                factor = operands(move)[0]
            if factor is self.analysis.interface.mask and dims(x) == dims(node.outputs[0]):
                return x
        return None

    def _require_token_axis(self, node: ir.Node) -> None:
        """A reduction over tokens may show only at lengths or values that no sample has."""

        def per_token(value: ir.Value) -> bool | None:
            dims = self.analysis.dims(value)
            return None if dims is None else any("new" in dim.factors for dim in dims)

        inputs = (value for value in contents_read(node) if self.analysis.flow.sources(value))
        if False in map(per_token, node.outputs) and any(map(per_token, inputs)):
            raise Unproven(
                f"{node.op_type} '{node.name}' mixes tokens outside its attention, "
                "so packing would mix its sequences"
            )
