"""Follows an operand away from its product, noting each place at which it could be read."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np
import onnx_ir as ir

from ortops.passes.analysis.evaluator import FLOATS
from ortops.passes.analysis.shapes import ShapeAnalysis
from ortops.passes.attention.anchors import may_anchor
from ortops.passes.attention.block import Norm, OperandView
from ortops.passes.attention.norm import find_gain, find_norm
from ortops.passes.attention.rotary import find_rotary
from ortops.passes.graph.flow import MOVES, PROJECTIONS, RESHAPES, Unproven, contents_read

_LONGEST_STRETCH = 48
_EXACT_INTEGERS = 1 << 24


def without_repeats(view: OperandView) -> OperandView:
    """The view with each run of heads that are copies of one another reduced to its first."""
    index = view.index_bhsd
    group = int((index[0, :, 0, 0] == index[0, 0, 0, 0]).sum())
    distinct = index[:, ::group]
    repeats = np.array_equal(distinct.repeat(group, axis=1), index)
    return replace(view, index_bhsd=distinct) if repeats else view


def views_upstream(
    analysis: ShapeAnalysis, start: OperandView, arithmetic: bool = True
) -> list[OperandView]:
    """`start` and the views before it, nearest first. `arithmetic` also passes rotary and norm."""
    views, view = [start], start
    gain: np.ndarray | None = None  # met on the way, and waiting for its norm
    try:
        for source, nodes in _stretches(analysis, start.value):
            in_place = (
                arithmetic and not view.norm and analysis.dims(source) == analysis.dims(view.value)
            )
            plain = _has_fixed_operands(analysis, nodes)
            if plain and (moved := _move(analysis, view, source, nodes)):
                if moved.scale != view.scale and (view.norm or gain is not None):
                    break
                view = moved
            elif not in_place:
                break
            elif plain and (factors := find_gain(analysis, view, source, nodes)) is not None:
                gain, view = factors * (1 if gain is None else gain), replace(view, value=source)
            elif plain and (norm := find_norm(analysis, view, source, nodes)):
                norm = Norm(norm.gain * (1 if gain is None else gain), norm.epsilon)
                gain, view = None, replace(view, value=source, norm=norm)
            elif (
                gain is None
                and not view.rotary
                and (turn := find_rotary(analysis, view, source, nodes))
            ):
                view = replace(view, value=source, rotary=turn)
            else:
                break
            if gain is None:
                views.append(view)
    except Unproven:
        pass  # what lies further up stays outside the node
    return views


def views_downstream(analysis: ShapeAnalysis, start: OperandView) -> list[OperandView]:
    """`start` and the views after it that only rearrange it, nearest first."""
    views = [start]
    while len(readers := analysis.flow.readers[(view := views[-1]).value]) == 1:
        node, result = readers[0], readers[0].outputs[0]
        if view.value.is_graph_output() or node.inputs[0] is not view.value:
            break
        if analysis.dims(result) is None or analysis.dtype(result) not in FLOATS:
            break
        if _sizes(analysis, result) != _sizes(analysis, view.value):
            break
        if node.op_type in RESHAPES:
            views.append(replace(view, value=result))
        elif node.op_type == "Transpose":
            origins = _origins(analysis, view.value, result).ravel()
            views.append(replace(view, value=result, index_bhsd=origins.argsort()[view.index_bhsd]))
        else:
            break
    return views


def _stretches(
    analysis: ShapeAnalysis, value: ir.Value
) -> Iterator[tuple[ir.Value, list[ir.Node]]]:
    """Going upstream, each value that the whole operand passes through, and the nodes after it."""
    order, sizes = analysis.flow.order, _sizes(analysis, value)
    frontier, nodes = {value}, list[ir.Node]()
    while len(nodes) < _LONGEST_STRETCH:
        producers = [producer for v in frontier if (producer := v.producer()) is not None]
        if not producers or len(producers) < len(frontier):
            return
        node = max(producers, key=order.__getitem__)
        if node.op_type in PROJECTIONS or may_anchor(node):
            return
        analysis.require_regular(frontier)
        nodes.append(node)
        frontier = frontier.difference(node.outputs)
        frontier.update(filter(analysis.is_activation, contents_read(node)))
        if len(frontier) == 1:
            (source,) = frontier
            analysis.require_regular(frontier)
            # A source that grows otherwise than the operand holds other tokens, or more of them.
            ratios = set(map(Fraction, _sizes(analysis, source), sizes))
            if analysis.dtype(source) not in FLOATS or len(ratios) > 1:
                return
            yield source, nodes[::-1]
            nodes = []


def _sizes(analysis: ShapeAnalysis, value: ir.Value) -> list[int]:
    return [math.prod(probe.shape(value)) for probe in analysis.probes]


def _has_fixed_operands(analysis: ShapeAnalysis, nodes: Sequence[ir.Node]) -> bool:
    """Whether the nodes do the same in every step. Shapes and indices may follow its sizes."""
    return all(
        analysis.is_activation(value)
        or analysis.is_fixed(value)
        or (
            node.op_type in MOVES
            and analysis.dtype(value).is_integer()
            and not analysis.flow.sources(value)
        )
        for node in nodes
        for value in contents_read(node)
    )


def _origins(analysis: ShapeAnalysis, source: ir.Value, result: ir.Value) -> np.ndarray:
    """For each element of `result`, the flat index of the element of `source` that it copies."""
    shape = analysis.main.shape(source)
    if (size := math.prod(shape)) >= _EXACT_INTEGERS:
        raise Unproven(f"'{source.name}' is too large to probe")
    numbered = np.arange(1, size + 1, dtype=np.float32).reshape(shape)
    return analysis.main.evaluate([result], {source: numbered})[0].astype(np.int64) - 1


def _move(
    analysis: ShapeAnalysis, view: OperandView, source: ir.Value, nodes: Sequence[ir.Node]
) -> OperandView | None:
    """The view at `source`, if `nodes` only rearrange it or multiply it by a number."""
    kinds, size = {node.op_type for node in nodes}, math.prod(analysis.main.shape(source))
    if kinds <= RESHAPES:
        return replace(view, value=source)
    if kinds <= MOVES:
        index = view.gather(_origins(analysis, source, view.value))
        x = analysis.main.noise(source)
        if index.min() < 0 or index.max() >= size:
            return None
        moved = replace(view, value=source, index_bhsd=index, size=size)
        copies = np.array_equal(
            view.gather(analysis.main.evaluate([view.value], {source: x})[0]), moved.gather(x)
        )
        return without_repeats(moved) if copies else None
    if len(nodes) == 1 and kinds <= {"Mul", "Div"} and size == view.size:
        left, right = contents_read(nodes[0])
        factor = analysis.scalar(right if left is source else left)
        if factor and factor > 0 and (kinds == {"Mul"} or left is source):
            factor = factor if kinds == {"Mul"} else 1 / factor
            return replace(view, value=source, scale=view.scale * factor)
    return None
