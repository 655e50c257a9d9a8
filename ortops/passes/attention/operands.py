"""Follows an operand away from its product, noting each place at which it could be tapped."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ortops.passes.analysis.evaluator import FLOATS
from ortops.passes.analysis.shapes import Lab
from ortops.passes.attention.block import Norm, Tap
from ortops.passes.attention.norm import find_gain, find_norm
from ortops.passes.attention.rotary import find_rotary
from ortops.passes.graph.flow import MOVES, PROJECTIONS, RESHAPES, Unproven, contents_read

_LONGEST_STRETCH = 48
_EXACT_INTEGERS = 1 << 24


def without_repeats(tap: Tap) -> Tap:
    """The tap with each run of heads that are copies of one another reduced to its first."""
    index = tap.index_bhsd
    group = int((index[0, :, 0, 0] == index[0, 0, 0, 0]).sum())
    distinct = index[:, ::group]
    repeats = np.array_equal(distinct.repeat(group, axis=1), index)
    return replace(tap, index_bhsd=distinct) if repeats else tap


def taps_upstream(lab: Lab, start: Tap, arithmetic: bool = True) -> list[Tap]:
    """`start` and the taps before it, nearest first. `arithmetic` also passes rotary and norm."""
    taps, tap = [start], start
    gain: np.ndarray | None = None  # met on the way, and waiting for its norm
    try:
        for source, nodes in _stretches(lab, start.value):
            in_place = arithmetic and not tap.norm and lab.dims(source) == lab.dims(tap.value)
            plain = _has_fixed_operands(lab, nodes)
            if plain and (moved := _move(lab, tap, source, nodes)):
                if moved.scale != tap.scale and (tap.norm or gain is not None):
                    break
                tap = moved
            elif not in_place:
                break
            elif plain and (factors := find_gain(lab, tap, source, nodes)) is not None:
                gain, tap = factors * (1 if gain is None else gain), replace(tap, value=source)
            elif plain and (norm := find_norm(lab, tap, source, nodes)):
                norm = Norm(norm.gain * (1 if gain is None else gain), norm.epsilon)
                gain, tap = None, replace(tap, value=source, norm=norm)
            elif gain is None and not tap.rotary and (turn := find_rotary(lab, tap, source, nodes)):
                tap = replace(tap, value=source, rotary=turn)
            else:
                break
            if gain is None:
                taps.append(tap)
    except Unproven:
        pass  # what lies further up stays outside the node
    return taps


def taps_downstream(lab: Lab, start: Tap) -> list[Tap]:
    """`start` and the taps after it that only rearrange it, nearest first."""
    taps = [start]
    while len(readers := lab.flow.readers[(tap := taps[-1]).value]) == 1:
        node, result = readers[0], readers[0].outputs[0]
        if tap.value.is_graph_output() or node.inputs[0] is not tap.value:
            break
        if lab.dims(result) is None or lab.dtype(result) not in FLOATS:
            break
        if node.op_type in RESHAPES:
            taps.append(replace(tap, value=result))
        elif node.op_type == "Transpose":
            origins = _origins(lab, tap.value, result).ravel()
            taps.append(replace(tap, value=result, index_bhsd=origins.argsort()[tap.index_bhsd]))
        else:
            break
    return taps


def _stretches(lab: Lab, value: ir.Value) -> Iterator[tuple[ir.Value, list[ir.Node]]]:
    """Going upstream, each value that the whole operand passes through, and the nodes after it."""
    order = lab.flow.order
    frontier, nodes = {value}, list[ir.Node]()
    while len(nodes) < _LONGEST_STRETCH:
        producers = [producer for v in frontier if (producer := v.producer()) is not None]
        if not producers or len(producers) < len(frontier):
            return
        node = max(producers, key=order.__getitem__)
        if node.op_type in PROJECTIONS or node.op_type == "Softmax":
            return
        lab.require_regular(frontier)
        nodes.append(node)
        frontier = frontier.difference(node.outputs)
        frontier.update(filter(lab.is_activation, contents_read(node)))
        if len(frontier) == 1:
            (source,) = frontier
            lab.require_regular(frontier)
            if lab.dtype(source) not in FLOATS:
                return
            yield source, nodes[::-1]
            nodes = []


def _has_fixed_operands(lab: Lab, nodes: Sequence[ir.Node]) -> bool:
    """Whether the nodes do the same in every step. Shapes and indices may follow its sizes."""
    return all(
        lab.is_activation(value)
        or lab.is_fixed(value)
        or (node.op_type in MOVES and lab.dtype(value).is_integer() and not lab.flow.sources(value))
        for node in nodes
        for value in contents_read(node)
    )


def _origins(lab: Lab, source: ir.Value, result: ir.Value) -> np.ndarray:
    """For each element of `result`, the flat index of the element of `source` that it copies."""
    shape = lab.main.shape(source)
    if (size := math.prod(shape)) >= _EXACT_INTEGERS:
        raise Unproven(f"'{source.name}' is too large to probe")
    numbered = np.arange(1, size + 1, dtype=np.float32).reshape(shape)
    return lab.main.evaluate([result], {source: numbered})[0].astype(np.int64) - 1


def _move(lab: Lab, tap: Tap, source: ir.Value, nodes: Sequence[ir.Node]) -> Tap | None:
    """The tap at `source`, if `nodes` only rearrange it or multiply it by a number."""
    kinds, size = {node.op_type for node in nodes}, math.prod(lab.main.shape(source))
    if kinds <= RESHAPES:
        return replace(tap, value=source)
    if kinds <= MOVES:
        index = tap.gather(_origins(lab, source, tap.value))
        x = lab.main.noise(source)
        if index.min() < 0 or index.max() >= size:
            return None
        moved = replace(tap, value=source, index_bhsd=index, size=size)
        copies = np.array_equal(
            tap.gather(lab.main.evaluate([tap.value], {source: x})[0]), moved.gather(x)
        )
        return without_repeats(moved) if copies else None
    if len(nodes) == 1 and kinds <= {"Mul", "Div"} and size == tap.size:
        left, right = contents_read(nodes[0])
        factor = lab.scalar(right if left is source else left)
        if factor and factor > 0 and (kinds == {"Mul"} or left is source):
            factor = factor if kinds == {"Mul"} else 1 / factor
            return replace(tap, value=source, scale=tap.scale * factor)
    return None
