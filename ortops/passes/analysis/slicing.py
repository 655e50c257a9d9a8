"""Computes chosen elements of a tensor that is too large to compute whole, such as a long mask.

Each node is asked which elements of its inputs it would read, back to tensors that are small.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ortops.passes.analysis.evaluator import run, widen
from ortops.passes.analysis.probe import Probe, literal
from ortops.passes.graph.flow import RESHAPES, Unproven, attribute, operand, operands

#: An array of coordinates for each axis. They broadcast against each other, as results do.
Index = tuple[np.ndarray, ...]

_MAX_WHOLE = 1 << 22
_ZERO = np.zeros((), np.int64)
_ELEMENTWISE = frozenset(
    {
        *("Abs", "Add", "Cast", "Ceil", "Clip", "Div", "Floor", "Max", "Min", "Mod", "Mul", "Neg"),
        *("Relu", "Sign", "Sub", "And", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "Not", "Or"),
        *("Xor", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Where"),
    }
)


def rows_of(probe: Probe, value: ir.Value, rows: np.ndarray) -> np.ndarray:
    """`value[..., rows, :]`, or all of a value that has one row for all queries."""
    shape = probe.shape(value)
    if len(shape) < 2 or shape[-2] == 1:
        return probe.steady(value)
    index = np.ix_(*map(np.arange, shape[:-2]), rows, np.arange(shape[-1]))
    return np.broadcast_to(_elements(probe, value, index), (*shape[:-2], len(rows), shape[-1]))


def _elements(probe: Probe, value: ir.Value, index: Index) -> np.ndarray:
    """`value[index]`, where `value` is broadcast to the rank of `index` first."""
    shape, node = probe.shape(value), value.producer()
    index = index[len(index) - len(shape) :]
    index = tuple(_ZERO if length == 1 else at for length, at in zip(shape, index))
    if node is None or literal(value) is not None or math.prod(shape) <= _MAX_WHOLE:
        return np.asarray(probe.steady(value)[index])
    if node.domain or node.op_type not in _RULES:
        raise Unproven(f"a part of a {node.op_type} cannot be computed")
    return _RULES[node.op_type](probe, node, index)


def _elementwise(probe: Probe, node: ir.Node, index: Index) -> np.ndarray:
    inputs = [_elements(probe, value, index) for value in operands(node)]
    return run(probe.tracer.kernel(node), inputs)[0]


def _expand(probe: Probe, node: ir.Node, index: Index) -> np.ndarray:
    return _elements(probe, operands(node)[0], index)


def _fill(probe: Probe, node: ir.Node, index: Index) -> np.ndarray:
    return run(probe.tracer.kernel(node), [np.ones(1, np.int64)])[0].reshape(())


def _reshape(probe: Probe, node: ir.Node, index: Index) -> np.ndarray:
    source, result = operands(node)[0], node.outputs[0]
    old, new = probe.shape(source), probe.shape(result)
    if [length for length in old if length > 1] == [length for length in new if length > 1]:
        kept = (at for length, at in zip(new, index) if length > 1)
        index = tuple(next(kept) if length > 1 else _ZERO for length in old)
    else:
        index = tuple(map(np.asarray, np.unravel_index(np.ravel_multi_index(index, new), old)))
    dtype = widen(probe.abstract(result).dtype).numpy()
    return _elements(probe, source, index).astype(dtype, copy=False)


def _transpose(probe: Probe, node: ir.Node, index: Index) -> np.ndarray:
    order = attribute(node, "perm", range(len(index))[::-1])
    return _elements(probe, operands(node)[0], tuple(index[axis] for axis in np.argsort(order)))


def _slice(probe: Probe, node: ir.Node, index: Index) -> np.ndarray:
    source, starts, ends = operands(node)[:3]
    defaults = np.arange(count := probe.shape(starts)[0]), np.ones(count, np.int64)
    axes, steps = (
        default if (given := operand(node, place)) is None else probe.steady(given)
        for place, default in zip((3, 4), defaults)
    )
    moved = list(index)
    for axis, *bounds in zip(axes, probe.steady(starts), probe.steady(ends), steps):
        moved[axis] = np.arange(probe.shape(source)[axis])[slice(*bounds)][index[axis]]
    return _elements(probe, source, tuple(moved))


def _concat(probe: Probe, node: ir.Node, index: Index) -> np.ndarray:
    axis, start, result = attribute(node, "axis") % len(index), 0, None
    for part in operands(node):
        length, at = probe.shape(part)[axis], index[axis] - start
        if ((at >= 0) & (at < length)).any():
            inside = (*index[:axis], at.clip(0, length - 1), *index[axis + 1 :])
            elements = _elements(probe, part, inside)
            result = elements if result is None else np.where(at >= 0, elements, result)
        start += length
    assert result is not None
    return result


def _triangle(probe: Probe, node: ir.Node, index: Index) -> np.ndarray:
    offset = operand(node, 1)
    diagonal = index[-2] + (0 if offset is None else probe.steady(offset).item())
    kept = index[-1] >= diagonal if attribute(node, "upper", 1) else index[-1] <= diagonal
    elements = _elements(probe, operands(node)[0], index)
    return np.where(kept, elements, elements.dtype.type(0))


def _gather(probe: Probe, node: ir.Node, index: Index) -> np.ndarray:
    table, places = operands(node)
    shape = probe.shape(table)
    axis = attribute(node, "axis", 0) % len(shape)
    end = axis + len(probe.shape(places))
    found = _elements(probe, places, index[axis:end]) % shape[axis]
    return _elements(probe, table, (*index[:axis], found, *index[end:]))


def _addresses(probe: Probe, node: ir.Node, index: Index) -> tuple[Index, Index]:
    """The coordinates that a GatherND or ScatterND holds at `index`, and the rest of `index`."""
    table, places = operands(node)[:2]
    if attribute(node, "batch_dims") or attribute(node, "reduction", "none") != "none":
        raise Unproven(f"a part of this {node.op_type} cannot be computed")
    *lead, depth = probe.shape(places)
    found = tuple(
        _elements(probe, places, (*index[: len(lead)], _ZERO + axis)) % length
        for axis, length in enumerate(probe.shape(table)[:depth])
    )
    return found, index[len(lead) :]


def _gather_nd(probe: Probe, node: ir.Node, index: Index) -> np.ndarray:
    found, rest = _addresses(probe, node, index)
    return _elements(probe, operands(node)[0], (*found, *rest))


def _scatter_nd(probe: Probe, node: ir.Node, index: Index) -> np.ndarray:
    """Only `x[...] = y`, in which each update goes to its own coordinates."""
    table, _, updates = operands(node)
    if probe.shape(table) == probe.shape(updates):
        found, rest = _addresses(probe, node, index)
        if all((at == own).all() for at, own in zip((*found, *rest), index)):
            return _elements(probe, updates, index)
    raise Unproven("a part of this ScatterND cannot be computed")


_RULES: dict[str, Callable[[Probe, ir.Node, Index], np.ndarray]] = {
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    "Concat": _concat,
    "ConstantOfShape": _fill,
    "Expand": _expand,
    "Gather": _gather,
    "GatherND": _gather_nd,
    "ScatterND": _scatter_nd,
    "Slice": _slice,
    "Transpose": _transpose,
    "Trilu": _triangle,
}
