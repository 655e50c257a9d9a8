"""Runs a block and its rewrite, on the real kernel, and compares them."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ortops.passes.analysis.probe import Probe
from ortops.passes.analysis.readings import mask_inputs
from ortops.passes.analysis.shapes import ShapeAnalysis
from ortops.passes.attention.block import HIDDEN, Block
from ortops.passes.attention.emit import Rewrite
from ortops.passes.graph.flow import STOCK, Unproven, contents_read, upstream

_TOLERANCE = 1e-4  # of the largest element; both sides compute in fp32


def require_equal(rewrite: Rewrite, padding_is_read: bool) -> None:
    """Check at each small size. Padded positions may differ, unless a later layer reads them."""
    analysis, compared = rewrite.analysis, 0
    _feed_masks(analysis.whole, rewrite.block)
    for probe in analysis.near:
        batch, new, past, _ = probe.sizes
        counts_queries = "query_seqlens" in rewrite.inputs
        if rewrite.node.domain != STOCK or counts_queries or 1 in (batch, new) or not past:
            compared += _compare(rewrite, probe, padding_is_read)
    if not compared:
        raise Unproven("the fused node cannot be run at any size that the model allows")


def padding_pattern(probe: Probe, mask: ir.Value, kind: int) -> np.ndarray:
    """An attention mask: with holes and right padding, padded on the left, full, and left again."""
    *lead, total = (noise := probe.noise(mask)).shape
    rows = np.arange(int(np.prod(lead)))[:, None]
    real = np.arange(total) >= (rows + 1) % total * (kind % 2)
    if kind == 0:
        real = probe.random.random(real.shape) < 0.7
        real[0, -1], real[-1, 0] = len(rows) == 1, True
    return real.reshape(noise.shape).astype(noise.dtype)


def _feed_masks(analysis: ShapeAnalysis, block: Block) -> None:
    """Masks hold 0 and 1, with a different kind of padding in each probe."""
    padding = block.visibility.padding
    masks = [*filter(None, [analysis.interface.mask]), *mask_inputs(analysis.flow, block.masks)]
    if padding and (padding.source.is_graph_input() or analysis.is_activation(padding.source)):
        masks.append(padding.source)
    for kind, probe in enumerate(analysis.near):
        if missing := [mask for mask in masks if mask not in probe.fed]:
            probe.feed({**probe.fed, **{m: padding_pattern(probe, m, kind) for m in missing}})


def _compare(rewrite: Rewrite, probe: Probe, padding_is_read: bool) -> int:
    """Return how many rows of the output were compared."""
    block, sizes = rewrite.block, probe.sizes
    seeds = _seeds(rewrite, probe)
    _require_closed(rewrite, {*seeds, *probe.fed})
    # In a miniature the masks are computed at their true size, and cropped.
    masks = {}
    for name in rewrite.inputs.keys() & {"attention_bias", "key_mask"}:
        (array,) = probe.evaluate([rewrite.inputs[name]], seeds)
        rows = slice(sizes.new if array.ndim == 4 else None)
        masks[name] = array[..., rows, : sizes.total]
    seeds.update({rewrite.inputs[name]: array for name, array in masks.items()})

    old = [block.output.value, *rewrite.presents]
    results = probe.evaluate([*old, rewrite.output, *rewrite.presents.values()], seeds)
    expected, actual = results[: len(old)], results[len(old) :]
    if any(a.shape != b.shape for a, b in zip(expected, actual)):
        raise Unproven("the fused node's results have other shapes")

    promised = _promised_rows(block, probe, masks, padding_is_read)
    order, view = block.output.order or "", block.output
    lengths = {"b": sizes.batch, "h": view.heads, "s": sizes.new, "d": view.head_size}
    for side in (expected, actual):
        stored = side[0].reshape([lengths[axis] for axis in order])
        side[0] = stored.transpose([order.index(axis) for axis in "bshd"])[promised]
    for want, got in zip(expected, actual):
        error = np.abs(want - got).max(initial=0)
        if not error <= _TOLERANCE * np.abs(want).max(initial=0):
            where = ", counting the padding that a later layer reads" * padding_is_read
            raise Unproven(f"the fused node differs from it by {error:.2g}{where}")
    return int(promised.sum())


def _seeds(rewrite: Rewrite, probe: Probe) -> dict[ir.Value, np.ndarray]:
    """Random elements for the activations that the node is given."""
    block = rewrite.block
    sources = [block.query.value, block.key.value, block.value.value]
    sources += [cache.past for cache in block.caches or () if cache.past]
    sources += [term.value for term in block.bias]
    seeds = {value: probe.noise(value) for value in sources if probe.is_activation(value)}
    # Scores of order one, whatever the scale, so that every key counts.
    if block.query.value in seeds and block.query.norm is None and not block.packed:
        seeds[block.query.value] /= np.float32(block.scale * block.query.head_size**0.5)
    if lengths := block.visibility.lengths:
        seeds[lengths] = probe.sizes.total - probe.noise(lengths)
    return seeds


def _promised_rows(
    block: Block, probe: Probe, masks: dict[str, np.ndarray], padding_is_read: bool
) -> np.ndarray:
    """The (b, s) rows that must agree: all but padded queries, and those that see no key."""
    sizes, seen = probe.sizes, block.visibility
    visible = np.broadcast_to(seen.band(sizes), (sizes.batch, 1, sizes.new, sizes.total))
    if (real := masks.get("key_mask")) is not None:
        visible = visible & real[:, None, None]
    if "attention_bias" in masks:
        visible = visible & (masks["attention_bias"] > HIDDEN)
    promised: np.ndarray = np.all(np.any(visible, axis=3), axis=1)

    mask = probe.interface.mask
    if real is None and mask and probe.fed[mask].shape == (sizes.batch, sizes.total):
        real = probe.fed[mask] != 0
    if real is None:
        return promised
    if block.attends_to_itself:
        own = real[:, sizes.past :]
        promised = promised & own if seen.padding else promised | own
    return promised | (real.any(axis=1, keepdims=True) & padding_is_read)


def _require_closed(rewrite: Rewrite, seeds: set[ir.Value]) -> None:
    """The block may read no activation but those that the node is given."""

    def follow(node: ir.Node) -> list[ir.Value]:
        given = not seeds.isdisjoint(node.outputs)
        return [] if given else list(filter(rewrite.analysis.is_activation, contents_read(node)))

    reached = upstream([rewrite.block.output.value], follow)
    if any(value.producer() is None and value not in seeds for value in reached):
        raise Unproven("it reads more than Q, K, V and a bias")
