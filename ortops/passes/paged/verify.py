"""Checks that packing changes nothing: each token comes out as it does with its sequence alone.

The whole graph is run, but for two substitutions. The outputs of attention and of stateful layers
are random, and the same for a token in either form. And a large weight matrix is replaced by a
cheap function of each row.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ortops.passes.analysis.interface import Interface, Sizes
from ortops.passes.analysis.probe import Probe, Tracer
from ortops.passes.graph.flow import (
    SHAPE_READS,
    Flow,
    Unproven,
    attribute,
    contents_read,
    operands,
    reads,
    upstream,
)
from ortops.passes.paged.layer import Layer
from ortops.passes.paged.packing import Packing
from ortops.passes.paged.states import StateLayer

Layers = Sequence[Layer | StateLayer]

_SEQUENCES = (Sizes(1, 3, 2), Sizes(1, 1, 7), Sizes(1, 4, 0))
_LARGE = 1 << 16
_DIGEST_WIDTH = 256
_MIXED = (
    "something outside its attention mixes tokens, such as a convolution in standard operators, "
    "so packing would mix its sequences"
)


@dataclass(frozen=True)
class Sample:
    """A few sequences run one at a time through the dense graph. Arrays have a row per token."""

    inputs: list[np.ndarray]  # the tokens, and then their features
    positions: np.ndarray  # with a leading axis, if the model has several
    results: list[np.ndarray]


class _WholeProbe(Probe):
    """Takes a size that follows the data, such as an expert's share, for an activation."""

    @functools.cached_property
    def _counts(self) -> set[ir.Value]:
        found: set[ir.Value] = set()
        for node in self.tracer.steps:
            counts = node.op_type in SHAPE_READS and super().is_activation(operands(node)[0])
            if counts or found.intersection(reads(node)):
                found.update(value for value in node.outputs if self.abstract(value).data is None)
        return found

    def is_activation(self, value: ir.Value) -> bool:
        return super().is_activation(value) or value in self._counts


def sample_dense(packing: Packing, layers: Layers, outputs: Sequence[ir.Value]) -> Sample:
    analysis, dense = packing.analysis, packing.dense
    inputs, positions, results, start = [], [], [], 0
    for sizes in _SEQUENCES:
        probe = _WholeProbe(
            analysis.tracer, replace(analysis.interface, tokens=dense.tokens), sizes
        )
        if probe.sizes != sizes:
            raise Unproven("its batch or its past has a fixed size")
        feed = {value: probe.noise(value) for value in (dense.tokens, *dense.features)}
        inputs.append([array[0] for array in feed.values()])
        place = np.arange(sizes.past, sizes.total)[None]
        if dense.positions:
            place = probe.noise(dense.positions) if packing.position_ids else place
            feed[dense.positions] = place.astype(analysis.dtype(dense.positions).numpy())
        if mask := analysis.interface.mask:
            feed[mask] = np.ones_like(probe.noise(mask))
        probe.feed(feed)
        attended = [layer.node.outputs[0] for layer in layers]
        results.append(_observe(probe, layers, attended, outputs, range(start, start + sizes.new)))
        positions.append(place[..., 0, :])
        start += sizes.new

    def joined(rows: list[list[np.ndarray]]) -> list[np.ndarray]:
        return [np.concatenate(parts) for parts in zip(*rows)]

    return Sample(joined(inputs), np.concatenate(positions, axis=-1), joined(results))


def require_same_packed(
    packing: Packing,
    layers: Layers,
    watched: Mapping[ir.Value, ir.Value],
    outputs: Sequence[ir.Value],
    sample: Sample,
) -> None:
    """`watched` maps the dense graph's values to those that took their place."""
    counts, by_token = [sizes.new for sizes in _SEQUENCES], [packing.tokens, *packing.features]
    feed = {
        value: array.astype(np.float32 if array.ndim > 1 else np.int64)
        for value, array in zip(by_token, sample.inputs)
    }
    feed[packing.cumulative] = np.cumsum([0, *counts], dtype=np.int32)
    feed[packing.past] = np.array([sizes.past for sizes in _SEQUENCES], np.int32)
    if packing.position_ids:
        feed[packing.position_ids] = sample.positions.astype(np.int64)
    flow = Flow(packing.analysis.flow.model, packing.analysis.flow.graph)
    axes = {value: array.shape for value, array in feed.items()}
    interface = Interface(dict(axes), {}, packing.tokens, 0, None, {}, {}, flow.sources(*by_token))
    probe = _WholeProbe(Tracer(flow), interface, Sizes(1, sum(counts), 0))
    probe.feed(feed)
    attended = [watched[layer.node.outputs[0]] for layer in layers]
    outputs = [watched.get(value, value) for value in outputs]
    for want, got in zip(
        sample.results, _observe(probe, layers, attended, outputs, range(sum(counts)))
    ):
        scale = np.abs(want[np.isfinite(want)]).max(initial=0)
        if want.shape != got.shape or not np.allclose(want, got, 0, 1e-3 * scale):
            raise Unproven(_MIXED)


def _observe(
    probe: Probe,
    layers: Layers,
    attended: Sequence[ir.Value],
    outputs: Sequence[ir.Value],
    tokens: range,
) -> list[np.ndarray]:
    """What each layer reads of each token, and the model's outputs."""
    seeds = {}
    for index, value in enumerate(attended):
        shape = probe.shape(value)
        rows = [
            np.random.default_rng([index, token]).standard_normal(shape[2:]) for token in tokens
        ]
        seeds[value] = np.array(rows, np.float32).reshape(shape)
    targets = [*(value for layer in layers for value in layer.token_values), *outputs]
    results = _run(probe, targets, seeds, len(tokens))
    for layer in layers:
        if not isinstance(layer, Layer) or (ids := layer.inputs.get("position_ids")) is None:
            continue
        (rows_of_table,) = probe.evaluate([ids])
        for table in (layer.inputs["cos_cache"], layer.inputs["sin_cache"]):
            fixed = probe.tracer.flow.is_constant(table)
            angles = rows_of_table if fixed else probe.evaluate([table])[0][rows_of_table]
            results.append(np.moveaxis(angles, rows_of_table.ndim - 1, 0).reshape(len(tokens), -1))
    return results


def _run(
    probe: Probe, targets: Sequence[ir.Value], seeds: Mapping[ir.Value, np.ndarray], tokens: int
) -> list[np.ndarray]:
    """A digest of each target, computed node by node so that few activations are held at once."""
    flow = probe.tracer.flow

    def needs(node: ir.Node) -> list[ir.Value]:
        if any(value in seeds for value in node.outputs):
            return []
        counts = node.op_type in SHAPE_READS and probe.is_activation(node.outputs[0])
        read = operands(node) if counts else contents_read(node)
        return [value for value in read if probe.is_activation(value)]

    reached = upstream(targets, needs)
    nodes = sorted(filter(None, {v.producer() for v in reached}), key=flow.order.__getitem__)
    pending = Counter(value for node in nodes for value in needs(node))
    known = {value: probe.steady(value) for value in reached if value.producer() is None}
    wanted, needed = dict.fromkeys(targets, np.empty(0)), set(reached)
    for node in nodes:
        inputs = {value: known[value] for value in needs(node)}
        results = [value for value in node.outputs if value in needed]
        if results[0] in seeds:
            arrays = [seeds[results[0]]]
        else:
            arrays = _stand_in(probe, node, inputs) or probe.evaluate(results, inputs)
        for value, array in zip(results, arrays):
            known[value] = array
            if value in wanted:
                wanted[value] = _mix(array.reshape(tokens, -1), _DIGEST_WIDTH)
        for value in needs(node):
            pending[value] -= 1
            if not pending[value]:
                del known[value]
    return [wanted[value] for value in targets]


def _mix(rows: np.ndarray, width: int) -> np.ndarray:
    """Rows of another width, each element of which depends on the whole of its own row."""
    rows = rows.astype(np.float32)
    columns = np.arange(width) * 7 % rows.shape[-1]
    return rows[..., columns] + rows.mean(-1, keepdims=True) * np.cos(columns, dtype=np.float32)


def _stand_in(
    probe: Probe, node: ir.Node, inputs: Mapping[ir.Value, np.ndarray]
) -> list[np.ndarray]:
    """Something of the right shape for a node with large weights, if it acts on each row alone."""
    flow, values, kind = probe.tracer.flow, operands(node), node.op_type
    if not flow.sources(*values) & flow.sources(probe.interface.tokens):
        return []  # a function of positions alone is computed for real, in either form
    if kind in ("MoE", "QMoE"):
        return [_mix(inputs[values[0]], inputs[values[0]].shape[-1])]
    if kind == "GroupedMatMul":
        return [_mix(inputs[values[0]], probe.shape(values[2])[1])]
    if kind == "MatMulNBits":
        return [_mix(inputs[values[0]], attribute(node, "N"))]
    weights = [v for v in values[:2] if flow.is_constant(v) and probe.abstract(v).shape]
    if not weights or kind not in ("MatMul", "Gemm", "Gather", "GatherBlockQuantized"):
        return []
    shape, first = probe.shape(weights[0]), weights[0] is values[0]
    if math.prod(shape) < _LARGE and kind != "GatherBlockQuantized":
        return []
    if kind.startswith("Gather") and first and not attribute(node, "axis", 0):
        (ids,) = probe.evaluate([values[1]], inputs)
        row = (probe.abstract(node.outputs[0]).shape or (*ids.shape, *shape[1:]))[ids.ndim :]
        phases = np.arange(math.prod(row), dtype=np.float32) + 1
        return [np.sin(ids[..., None].astype(np.float32) * phases).reshape(*ids.shape, *row)]
    if kind in ("MatMul", "Gemm") and not first and not attribute(node, "transA"):
        rows = _mix(inputs[values[0]], shape[0 if attribute(node, "transB") else -1])
        return [rows + np.zeros((*shape[:-2], 1, 1), np.float32)]
    return []
