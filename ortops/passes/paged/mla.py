"""Multi-head latent attention: K and V that are linear maps of a small cached vector.

With k = [c U; r] and v = c W for each head, q.k = [q U'; q_r].[c; r] and the output is
(sum of p c) W. So all heads can attend to the cached [c; r] itself, which is never expanded.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ortops.passes.analysis.interface import Sizes
from ortops.passes.analysis.pasts import appended, cached_input, uncast
from ortops.passes.analysis.shapes import ShapeAnalysis
from ortops.passes.graph.builder import Builder
from ortops.passes.graph.flow import Unproven, contents_read, is_grouped_attention, upstream

_NOT_LATENT = "its K and V are not cached as they are, nor as latents with a linear up-projection"


@dataclass(frozen=True)
class Latent:
    presents: tuple[ir.Value, ...]
    parts: tuple[ir.Value, ...]  # the new tokens' c, and then their r
    widths: tuple[int, ...]
    key_up_hdc: np.ndarray
    value_up_hcd: np.ndarray

    @property
    def compressed(self) -> int:
        return self.widths[0]

    @property
    def positional(self) -> int:
        return sum(self.widths[1:])

    def key(self, op: Builder) -> ir.Value:
        rows = [op("Reshape", part, [-1, width]) for part, width in zip(self.parts, self.widths)]
        return op("Concat", *rows, axis=1)

    def query(self, op: Builder, query: ir.Value, dtype: ir.DataType) -> ir.Value:
        heads, plain, _ = self.key_up_hdc.shape
        query = op("Reshape", query, [-1, heads, plain + self.positional])
        content = _by_head(op, op("Slice", query, [0], [plain], [2]), self.key_up_hdc, dtype)
        position = op("Slice", query, [plain], [plain + self.positional], [2])
        return op(
            "Reshape", op("Concat", content, position, axis=2), [-1, heads * sum(self.widths)]
        )

    def output(self, op: Builder, output: ir.Value, dtype: ir.DataType) -> ir.Value:
        output = op("Reshape", output, [-1, len(self.value_up_hcd), self.compressed])
        return _by_head(op, output, self.value_up_hcd, dtype)


def _by_head(op: Builder, x_mhi: ir.Value, weight_hio: np.ndarray, dtype: ir.DataType) -> ir.Value:
    product = op("MatMul", op("Transpose", x_mhi, perm=[1, 0, 2]), op.constant(weight_hio, dtype))
    return op("Transpose", product, perm=[1, 0, 2])


def find_latent(analysis: ShapeAnalysis, keys_bhtd: ir.Value, values_bhtd: ir.Value) -> Latent:
    """Read the up-projections off the graph, by giving it a cache of basis vectors."""
    of_values = _caches(analysis, values_bhtd)
    presents = tuple(dict.fromkeys([*of_values, *_caches(analysis, keys_bhtd)]))
    sizes, shapes = analysis.main.sizes, [analysis.main.shape(present) for present in presents]
    if len(of_values) != 1 or any(
        s[1:-1] not in ((sizes.total,), (1, sizes.total)) for s in shapes
    ):
        raise Unproven(_NOT_LATENT)
    widths = tuple(shape[-1] for shape in shapes)
    compressed, width = widths[0], sum(widths)

    def expand(sizes: Sizes, latents_tc: np.ndarray) -> list[np.ndarray]:
        probe = analysis.probe(sizes)
        parts = np.split(latents_tc, np.cumsum(widths)[:-1], axis=1)
        seeds = {v: np.broadcast_to(part, probe.shape(v)) for v, part in zip(presents, parts)}
        return [array[0] for array in probe.evaluate([keys_bhtd, values_bhtd], seeds)]

    maps_hcd = expand(Sizes(1, 1, width - 1), np.eye(width, dtype=np.float32))
    sample = analysis.main.random.standard_normal((sizes.total, width), np.float32)
    for expanded, linear in zip(expand(sizes, sample), maps_hcd):
        if not np.allclose(expanded, sample @ linear, atol=1e-4 * np.abs(expanded).max()):
            raise Unproven(_NOT_LATENT)
    key_map, value_map = maps_hcd
    plain = key_map.shape[2] - (width - compressed)
    copied = np.eye(width - compressed, key_map.shape[2], plain)
    if key_map[:, :compressed, plain:].any() or (key_map[:, compressed:] != copied).any():
        raise Unproven(_NOT_LATENT)
    parts = tuple(appended(analysis.flow, node)[1] for v in presents if (node := v.producer()))
    dtype = analysis.dtype(keys_bhtd).numpy()
    key_up = key_map[:, :compressed, :plain].swapaxes(1, 2).astype(dtype)
    return Latent(presents, parts, widths, key_up, value_map[:, :compressed].astype(dtype))


def _caches(analysis: ShapeAnalysis, value: ir.Value) -> list[ir.Value]:
    """The caches, new tokens appended, that `value` is computed from. It may read nothing else."""
    found = []

    def follow(node: ir.Node) -> list[ir.Value]:
        if is_grouped_attention(node):
            raise Unproven(_NOT_LATENT)
        appends = node.op_type == "Concat" and len(appended(analysis.flow, node)) == 2
        if appends and uncast(cached_input(analysis.flow, node)) in analysis.interface.pasts:
            found.append(node.outputs[0])
            return []
        return contents_read(node)

    if any(reached in analysis.interface.axes for reached in upstream([value], follow)):
        raise Unproven(_NOT_LATENT)
    return found
