"""Rules for the operators that compute elements. A boolean is the number 0 or 1."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ortops.passes.graph.flow import attribute, operands
from ortops.passes.symbolic.paths import Path, Underivable
from ortops.passes.symbolic.polynomial import Number, Polynomial, divide, terms_of
from ortops.passes.symbolic.tensor import (
    Context,
    Index,
    LazyTensor,
    Rule,
    argument,
    axes_of,
    numbers,
)

BOOL = ir.DataType.BOOL
_WIDE_INTEGERS = (ir.DataType.INT32, ir.DataType.INT64)


def _quotient(path: Path, a: Number, b: Number) -> Number:
    """Only a division that leaves nothing over, since rounding is not modelled."""
    quotient, remainder = divide(a, b) if all(map(_is_finite, (a, b))) and b != 0 else (0, 1)
    if remainder != 0:
        raise Underivable
    return quotient


def _is_finite(number: Number) -> bool:
    return isinstance(number, Polynomial) or math.isfinite(number)


def _greater(path: Path, a: Number, b: Number) -> Number:
    return a if path.at_most(b, a) else b


def _lesser(path: Path, a: Number, b: Number) -> Number:
    return a if path.at_most(a, b) else b


_COMPARISONS: dict[str, Callable[..., Number]] = {
    "Equal": lambda path, a, b: path.equal(a, b),
    "Greater": lambda path, a, b: not path.at_most(a, b),
    "GreaterOrEqual": lambda path, a, b: path.at_most(b, a),
    "Less": lambda path, a, b: not path.at_most(b, a),
    "LessOrEqual": lambda path, a, b: path.at_most(a, b),
    "Abs": lambda path, a: _greater(path, a, -a),
    "Max": lambda path, *all_: functools.reduce(functools.partial(_greater, path), all_),
    "Min": lambda path, *all_: functools.reduce(functools.partial(_lesser, path), all_),
    "Relu": lambda path, a: _greater(path, a, 0),
}
_SUMS: dict[str, Callable[..., Number]] = {
    "Add": lambda path, a, b: a + b,
    "Div": _quotient,
    "Mul": lambda path, a, b: a * b,
    "Neg": lambda path, a: -a,
    "Not": lambda path, a: not a,
    "Sub": lambda path, a, b: a - b,
    "Xor": lambda path, a, b: bool(a) != bool(b),
}


def _elementwise(context: Context, node: ir.Node) -> LazyTensor:
    inputs = [context.tensor(value) for value in operands(node)]
    function = (_COMPARISONS | _SUMS)[node.op_type]

    def at(index: Index) -> Number:
        elements = [x.broadcast_at(index) for x in inputs]
        symbolic = any(isinstance(x, Polynomial) for x in elements)
        if symbolic and node.op_type in _SUMS and not all(map(_is_finite, elements)):
            raise Underivable
        return _rounded(function(context.path, *elements), context.dtype(node.outputs[0]))

    return LazyTensor(context.broadcast(*(x.shape for x in inputs)), at)


def _rounded(number: Number, dtype: ir.DataType) -> Number:
    """A constant as its type stores it: in fp16, a large fill becomes infinite."""
    if isinstance(number, Polynomial):
        return number
    if not dtype.is_floating_point():
        if not math.isfinite(number):
            raise Underivable
        return np.array(int(number)).astype(dtype.numpy()).item()
    with np.errstate(over="ignore"):
        if math.isnan(result := float(np.array(float(number)).astype(dtype.numpy()))):
            raise Underivable
    return result


def _remainder(context: Context, node: ir.Node) -> LazyTensor:
    """Only of a number that is at most one period below zero, as when a row is rolled."""
    x, period, path = argument(context, node), argument(context, node, 1), context.path
    if attribute(node, "fmod"):
        raise Underivable

    def at(index: Index) -> Number:
        a, b = x.broadcast_at(index), period.broadcast_at(index)
        if not (path.proves(-b, a) and path.proves(a, b - 1)):
            raise Underivable
        return a if path.at_most(0, a) else a + b

    return LazyTensor(context.broadcast(x.shape, period.shape), at)


def _choice(context: Context, node: ir.Node) -> LazyTensor:
    """And, Or and Where read only what decides them, which saves forks."""
    first, *rest = inputs = [context.tensor(value) for value in operands(node)]

    def at(index: Index) -> Number:
        holds = bool(first.broadcast_at(index))
        if node.op_type == "Where":
            return rest[not holds].broadcast_at(index)
        return holds if holds == (node.op_type == "Or") else rest[0].broadcast_at(index)

    return LazyTensor(context.broadcast(*(x.shape for x in inputs)), at)


def _clip(context: Context, node: ir.Node) -> LazyTensor:
    x = argument(context, node)
    (least,) = numbers(context, node, 1) or [-math.inf]
    (most,) = numbers(context, node, 2) or [math.inf]
    path = context.path
    return LazyTensor(
        x.shape, lambda index: _lesser(path, _greater(path, x.at(index), least), most)
    )


def _cast(context: Context, node: ir.Node) -> LazyTensor:
    x, dtype = argument(context, node), context.dtype(node.outputs[0])

    def at(index: Index) -> Number:
        element = x.at(index)
        if dtype == BOOL:
            return not context.path.equal(element, 0)
        if isinstance(element, Polynomial):
            whole = all(isinstance(coefficient, int) for _, coefficient in terms_of(element))
            # Floats would round a long position, and they do not round the entries of a mask.
            exact = context.is_data(element) and dtype.is_floating_point()
            if not (exact or (whole and dtype in _WIDE_INTEGERS)):
                raise Underivable
        return _rounded(element, dtype)

    return LazyTensor(x.shape, at)


def _range(context: Context, node: ir.Node) -> LazyTensor:
    start, limit, step = (argument(context, node, place) for place in range(3))
    first, end, delta = (x.at([0] * len(x.shape)) for x in (start, limit, step))
    if delta not in (1, -1) or context.dtype(node.outputs[0]) not in _WIDE_INTEGERS:
        raise Underivable
    length = _greater(context.path, (end - first) * delta, 0)
    return LazyTensor((length,), lambda index: first + index[0] * delta)


def _fill(context: Context, node: ir.Node) -> LazyTensor:
    value = attribute(node, "value")
    element = 0.0 if value is None else value.numpy().item()
    return LazyTensor(tuple(numbers(context, node, 0) or ()), lambda index: element)


def _counts_booleans(context: Context, node: ir.Node) -> bool:
    """Whether the node's input is booleans, or a cast of some."""
    value = operands(node)[0]
    while (source := value.producer()) and source.op_type in ("Cast", "CastLike"):
        value = operands(source)[0]
    return context.dtype(value) == BOOL


def _reduce(context: Context, node: ir.Node) -> LazyTensor:
    """A reduction of a row is unknown, but one element of the row bounds it.

    That is enough to see through `mask | all(~mask)`, by which exports open rows that see nothing.
    """
    x, kind, path = argument(context, node), node.op_type, context.path
    rank, keep = len(x.shape), attribute(node, "keepdims", 1)
    if axes_of(numbers(context, node, 1, "axes") or [], rank) != [rank - 1]:
        raise Underivable

    def at(index: Index) -> Number:
        counts, length = _counts_booleans(context, node), x.shape[-1]
        inside = path.proves(0, context.witness) and path.proves(context.witness, length - 1)
        if not (inside and _is_finite(seen := x.at((*index[: rank - 1], context.witness)))):
            raise Underivable
        result = context.unknown(node.outputs[0], index)
        if kind == "ReduceMax":
            path.assume(seen, result, *[1] * counts)
        elif kind == "ReduceSum" and counts:
            path.assume(seen, result, length - 1 + seen)
        elif kind == "ReduceMin" or counts:
            path.assume(*[0] * counts, result, seen)
        return result

    return LazyTensor((*x.shape[:-1], *[1] * keep), at)


def _running_sum(context: Context, node: ir.Node) -> LazyTensor:
    """A running sum of equal numbers is a product.

    One of booleans is unknown, but it never falls, and it rises by each of them.
    """
    x, path = argument(context, node), context.path
    plain = not attribute(node, "exclusive") and not attribute(node, "reverse")
    last = axes_of(numbers(context, node, 1) or [], len(x.shape)) == [len(x.shape) - 1]
    whole = context.dtype(node.outputs[0]) in _WIDE_INTEGERS
    if plain and last and whole and (step := context.uniform(operands(node)[0])) is not None:
        return LazyTensor(x.shape, lambda index: (index[-1] + 1) * step)
    if not (plain and last and whole and _counts_booleans(context, node)):
        raise Underivable
    counts: dict[tuple[Number, ...], Number] = {}

    def at(index: Index) -> Number:
        own = tuple(index)
        counts[own] = context.unknown(node.outputs[0], own)
        for other in [other for other in counts if other[:-1] == own[:-1] and other != own]:
            for early, late in ((own, other), (other, own)):
                if late[-1] - early[-1] == 1:
                    path.assume(counts[late], counts[early] + x.at(late), counts[late])
                elif path.proves(early[-1] + 1, late[-1]):
                    path.assume(counts[early] + x.at(late), counts[late])
                elif path.proves(early[-1], late[-1]):
                    path.assume(counts[early], counts[late])
        return counts[own]

    return LazyTensor(x.shape, at)


RULES: dict[str, Rule] = {
    **dict.fromkeys((*_COMPARISONS, *_SUMS), _elementwise),
    **dict.fromkeys(("And", "Or", "Where"), _choice),
    **dict.fromkeys(("Cast", "CastLike"), _cast),
    **dict.fromkeys(("ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum"), _reduce),
    "Clip": _clip,
    "ConstantOfShape": _fill,
    "CumSum": _running_sum,
    "Mod": _remainder,
    "Range": _range,
}
