"""Rules for the operators that move elements: which element of its input each one would read."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from ortops.passes.graph.flow import attribute, operand, operands
from ortops.passes.symbolic.paths import Path, Underivable
from ortops.passes.symbolic.polynomial import Number, divide
from ortops.passes.symbolic.tensor import (
    Context,
    Index,
    LazyTensor,
    Rule,
    argument,
    axes_of,
    numbers,
    replaced,
)


def _reshaped(path: Path, x: LazyTensor, shape: Sequence[Number]) -> LazyTensor:
    def at(index: Index) -> Number:
        if [n for n in x.shape if n != 1] == [n for n in shape if n != 1]:
            kept = (place for n, place in zip(shape, index) if n != 1)
            return x.at([0 if n == 1 else next(kept) for n in x.shape])
        flat, source = 0, []
        for length, place in zip(shape, index):
            flat = flat * length + place
        for length in reversed(x.shape[1:]):
            flat, place = _divmod(path, flat, length)
            source.append(place)
        return x.at([flat, *reversed(source)])

    return LazyTensor(tuple(shape), at)


def _divmod(path: Path, dividend: Number, divisor: Number) -> tuple[Number, Number]:
    quotient, remainder = divide(dividend, divisor)
    for carry in (0, 1):
        if path.proves(0, rest := remainder + carry * divisor) and path.proves(rest, divisor - 1):
            return quotient - carry, rest
    raise Underivable


def _reshape(context: Context, node: ir.Node) -> LazyTensor:
    x, shape, path = argument(context, node), numbers(context, node, 1) or [], context.path
    if not attribute(node, "allowzero"):
        copies = [axis < len(x.shape) and path.equal(n, 0) for axis, n in enumerate(shape)]
        shape = [x.shape[axis] if copies[axis] else n for axis, n in enumerate(shape)]
    for axis, length in enumerate(shape):
        if path.equal(length, -1):
            shape[axis], rest = divide(math.prod(x.shape), math.prod(replaced(shape, axis)))
            if rest != 0:
                raise Underivable
    return _reshaped(path, x, shape)


def _flatten(context: Context, node: ir.Node) -> LazyTensor:
    x, axis = argument(context, node), attribute(node, "axis", 1)
    return _reshaped(context.path, x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def _squeeze(context: Context, node: ir.Node) -> LazyTensor:
    x = argument(context, node)
    if (axes := numbers(context, node, 1, "axes")) is None:
        axes = [axis for axis, length in enumerate(x.shape) if context.path.equal(length, 1)]
    dropped = axes_of(axes, len(x.shape))
    return _reshaped(context.path, x, [n for axis, n in enumerate(x.shape) if axis not in dropped])


def _unsqueeze(context: Context, node: ir.Node) -> LazyTensor:
    x, axes = argument(context, node), numbers(context, node, 1, "axes") or []
    shape = list(x.shape)
    for axis in sorted(axes_of(axes, len(shape) + len(axes))):
        shape.insert(axis, 1)
    return _reshaped(context.path, x, shape)


def _transpose(context: Context, node: ir.Node) -> LazyTensor:
    x = argument(context, node)
    order = list(attribute(node, "perm", range(len(x.shape))[::-1]))
    return LazyTensor(
        tuple(x.shape[axis] for axis in order),
        lambda index: x.at([index[order.index(axis)] for axis in range(len(order))]),
    )


def _expand(context: Context, node: ir.Node) -> LazyTensor:
    x = argument(context, node)
    return LazyTensor(context.broadcast(x.shape, numbers(context, node, 1) or []), x.broadcast_at)


def _tile(context: Context, node: ir.Node) -> LazyTensor:
    x, repeats = argument(context, node), numbers(context, node, 1) or []
    if any(1 not in pair for pair in zip(x.shape, repeats)):
        raise Underivable
    return LazyTensor(tuple(map(math.prod, zip(x.shape, repeats))), x.broadcast_at)


def _slice(context: Context, node: ir.Node) -> LazyTensor:
    x, path = argument(context, node), context.path
    starts, ends, axes, steps = (numbers(context, node, place) or [] for place in range(1, 5))
    if any(step != 1 for step in steps):
        raise Underivable
    shape, offsets = list(x.shape), [0] * len(x.shape)
    for axis, *bounds in zip(axes_of(axes or range(len(starts)), len(shape)), starts, ends):
        start, end = (path.clamp(_wrapped(path, at, shape[axis]), 0, shape[axis]) for at in bounds)
        offsets[axis], shape[axis] = start, end - start if path.at_most(start, end) else 0
    return LazyTensor(tuple(shape), lambda index: x.at([a + b for a, b in zip(index, offsets)]))


def _wrapped(path: Path, place: Number, length: Number) -> Number:
    """A negative index counts from the end."""
    return place if path.at_most(0, place) else place + length


def _concat(context: Context, node: ir.Node) -> LazyTensor:
    parts = [context.tensor(value) for value in operands(node)]
    axis = attribute(node, "axis") % len(parts[0].shape)

    def at(index: Index) -> Number:
        place = index[axis]
        for part in parts[:-1]:
            if not context.path.at_most(part.shape[axis], place):
                return part.at(replaced(index, axis, place))
            place = place - part.shape[axis]
        return parts[-1].at(replaced(index, axis, place))

    return LazyTensor(replaced(parts[0].shape, axis, sum(part.shape[axis] for part in parts)), at)


def _pad(context: Context, node: ir.Node) -> LazyTensor:
    x, pads, path = argument(context, node), numbers(context, node, 1) or [], context.path
    if attribute(node, "mode", "constant") != "constant" or operand(node, 3) is not None:
        raise Underivable
    (fill,) = numbers(context, node, 2) or [0]

    def at(index: Index) -> Number:
        inner = [place - before for place, before in zip(index, pads)]
        inside = (path.at_most(0, a) and path.at_most(a, n - 1) for a, n in zip(inner, x.shape))
        return x.at(inner) if all(inside) else fill

    return LazyTensor(tuple(map(sum, zip(x.shape, pads, pads[len(x.shape) :]))), at)


def _triangle(context: Context, node: ir.Node) -> LazyTensor:
    x, (offset,) = argument(context, node), numbers(context, node, 1) or [0]

    def at(index: Index) -> Number:
        diagonal, column = index[-2] + offset, index[-1]
        pair = (diagonal, column) if attribute(node, "upper", 1) else (column, diagonal)
        return x.at(index) if context.path.at_most(*pair) else 0

    return LazyTensor(x.shape, at)


def _gather(context: Context, node: ir.Node) -> LazyTensor:
    table, places = argument(context, node), argument(context, node, 1)
    axis = attribute(node, "axis", 0) % len(table.shape)
    end = axis + len(places.shape)

    def at(index: Index) -> Number:
        found = _wrapped(context.path, places.at(index[axis:end]), table.shape[axis])
        return table.at((*index[:axis], found, *index[end:]))

    return LazyTensor(replaced(table.shape, axis, *places.shape), at)


def _resize(context: Context, node: ir.Node) -> LazyTensor:
    """Only of a tensor with one number in it, such as the mask of an image without padding."""
    crops = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    element = context.uniform(operands(node)[0])
    if crops or element is None or attribute(node, "mode", "nearest") != "nearest":
        raise Underivable
    return LazyTensor(context.probed_shape(node.outputs[0]), lambda index: element)


def _addressing(context: Context, node: ir.Node) -> tuple[LazyTensor, LazyTensor, int]:
    """The table and the indices of a GatherND or ScatterND, and how many axes an index has."""
    table, places = argument(context, node), argument(context, node, 1)
    plain = not attribute(node, "batch_dims") and attribute(node, "reduction", "none") == "none"
    if not plain or not isinstance(depth := places.shape[-1], int):
        raise Underivable
    return table, places, depth


def _gather_nd(context: Context, node: ir.Node) -> LazyTensor:
    table, places, depth = _addressing(context, node)
    lead = places.shape[:-1]

    def at(index: Index) -> Number:
        address = (places.at((*index[: len(lead)], axis)) for axis in range(depth))
        found = (_wrapped(context.path, *pair) for pair in zip(address, table.shape))
        return table.at((*found, *index[len(lead) :]))

    return LazyTensor((*lead, *table.shape[depth:]), at)


def _scatter_nd(context: Context, node: ir.Node) -> LazyTensor:
    """Only `x[:a, :b] = y`, in which each update goes to its own coordinates."""
    (table, places, depth), path = _addressing(context, node), context.path
    lead = places.shape[:-1]
    if len(lead) != depth:
        raise Underivable
    anywhere = context.any_index(lead)
    if not all(path.equal(places.at((*anywhere, axis)), anywhere[axis]) for axis in range(depth)):
        raise Underivable

    def at(index: Index) -> Number:
        updated = all(path.at_most(place, length - 1) for place, length in zip(index, lead))
        return (argument(context, node, 2) if updated else table).at(index)

    return LazyTensor(table.shape, at)


def _scatter_elements(context: Context, node: ir.Node) -> LazyTensor:
    """Only `x[:, i] = y`, which replaces one whole slice."""
    x, updates, path = argument(context, node), argument(context, node, 2), context.path
    axis, place = attribute(node, "axis", 0) % len(x.shape), context.uniform(operands(node)[1])
    whole = updates.shape == replaced(x.shape, axis, 1)
    if place is None or not whole or attribute(node, "reduction", "none") != "none":
        raise Underivable

    def at(index: Index) -> Number:
        updated = path.equal(index[axis], _wrapped(path, place, x.shape[axis]))
        return updates.at(replaced(index, axis, 0)) if updated else x.at(index)

    return LazyTensor(x.shape, at)


RULES: dict[str, Rule] = {
    "Concat": _concat,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherND": _gather_nd,
    "Identity": argument,
    "Pad": _pad,
    "Reshape": _reshape,
    "Resize": _resize,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Trilu": _triangle,
    "Unsqueeze": _unsqueeze,
}
