"""Runs a block and its rewrite, on the real kernel, and compares them."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ortops.passes.analysis.probe import Probe
from ortops.passes.analysis.shapes import ShapeAnalysis
from ortops.passes.attention.emit import GROUPED_INPUTS, Rewrite
from ortops.passes.attention.masks import feed_padding, paddings
from ortops.passes.attention.scores import HIDDEN
from ortops.passes.graph.flow import STOCK, Unproven, contents_read, operand, upstream

_TOLERANCE = 1e-4  # of the largest element; both sides compute in fp32


class Checker:
    """Checks at each of the analysis's small sizes, with a different kind of padding at each."""

    def __init__(self, analysis: ShapeAnalysis) -> None:
        self.analysis = analysis
        self._real: dict[Probe, np.ndarray] = {}
        for index, probe in enumerate(analysis.near):
            full, left, holes = paddings(probe)
            real = (holes, left, full, left)[index] if analysis.interface.mask else full
            feed_padding(probe, real)
            self._real[probe] = real

    def require_equal(self, rewrite: Rewrite, padding_is_read: bool) -> None:
        """Results at padded positions may differ, unless a later layer reads them."""
        counts_queries = operand(rewrite.node, GROUPED_INPUTS.index("query_seqlens")) is not None
        for probe in self._real:
            batch, new, past, _ = probe.sizes
            refused = rewrite.node.domain == STOCK and not counts_queries
            if not (refused and batch > 1 and new > 1 and past > 0):
                self._compare(rewrite, probe, padding_is_read)

    def _compare(self, rewrite: Rewrite, probe: Probe, padding_is_read: bool) -> None:
        block = rewrite.block
        sources = [block.query.value, block.key.value, block.value.value]
        sources += [cache.past for cache in block.caches or ()]
        sources += [term.value for term in block.bias if probe.is_activation(term.value)]
        seeds = {value: probe.noise(value) for value in sources}
        # Scores of order one, whatever the scale, so that every key counts.
        if block.query.norm is None and not block.packed:
            seeds[block.query.value] /= np.float32(block.scale * block.query.head_size**0.5)
        self._require_closed(rewrite, set(seeds))

        old = [block.output.value, *rewrite.presents]
        new = [rewrite.output, *rewrite.presents.values(), *filter(None, [rewrite.bias])]
        results = probe.evaluate([*old, *new], seeds)
        expected, actual = results[: len(old)], results[len(old) :]
        if any(a.shape != b.shape for a, b in zip(expected, actual)):
            raise Unproven("the fused node's results have other shapes")

        real = self._real[probe]
        promised = real[:, probe.sizes.past :] | (real.any(axis=1, keepdims=True) & padding_is_read)
        if not block.visibility.padding:  # then only rows that see nothing may differ
            bias = np.zeros((1, 1, 1, 1)) if rewrite.bias is None else actual[-1]
            promised = promised | (bias.max(axis=3).min(axis=1) > HIDDEN)
        order, view = block.output.order or "", block.output
        lengths = {"b": len(promised), "h": view.heads, "s": probe.sizes.new, "d": view.head_size}
        for side in (expected, actual):
            stored = side[0].reshape([lengths[axis] for axis in order])
            side[0] = stored.transpose([order.index(axis) for axis in "bshd"])[promised]
        for want, got in zip(expected, actual):
            error = np.abs(want - got).max(initial=0)
            if not error <= _TOLERANCE * np.abs(want).max(initial=0):
                where = ", counting the padding that a later layer reads" * padding_is_read
                raise Unproven(f"the fused node differs from it by {error:.2g}{where}")

    def _require_closed(self, rewrite: Rewrite, seeds: set[ir.Value]) -> None:
        """The block may read no activation but those that the node is given."""
        is_activation = self.analysis.is_activation
        reached = upstream(
            [rewrite.block.output.value],
            lambda node: (
                []
                if seeds.intersection(node.outputs)
                else filter(is_activation, contents_read(node))
            ),
        )
        if any(value.producer() is None and value not in seeds for value in reached):
            raise Unproven("it reads more than Q, K, V and a bias")
