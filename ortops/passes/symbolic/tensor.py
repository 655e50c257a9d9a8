"""What a rule of the symbolic interpreter is given, and what it returns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import onnx_ir as ir

from ortops.passes.graph.flow import attribute, operand
from ortops.passes.symbolic.paths import Path, Underivable
from ortops.passes.symbolic.polynomial import Number

Index = Sequence[Number]


class LazyTensor(NamedTuple):
    """A symbolic shape, and a function that gives the element at a symbolic index."""

    shape: tuple[Number, ...]
    at: Callable[[Index], Number]

    def broadcast_at(self, index: Index) -> Number:
        """The element that broadcasting puts at an index of a larger tensor."""
        own = index[len(index) - len(self.shape) :]
        return self.at([0 if length == 1 else at for length, at in zip(self.shape, own)])


class Context(Protocol):
    """The interpreter, as rules see it."""

    path: Path
    #: The column at which a row that is reduced gets looked at: the query's own key.
    witness: Number

    def tensor(self, value: ir.Value) -> LazyTensor: ...

    def dtype(self, value: ir.Value) -> ir.DataType: ...

    def probed_shape(self, value: ir.Value) -> tuple[Number, ...]: ...

    def broadcast(self, *shapes: Sequence[Number]) -> tuple[Number, ...]: ...

    def any_index(self, shape: Sequence[Number]) -> Index: ...

    def uniform(self, value: ir.Value) -> Number | None: ...

    def unknown(self, value: ir.Value, index: Index) -> Number: ...

    def is_data(self, number: Number) -> bool: ...


Rule = Callable[[Context, ir.Node], LazyTensor]


def argument(context: Context, node: ir.Node, index: int = 0) -> LazyTensor:
    value = operand(node, index)
    assert value is not None
    return context.tensor(value)


def numbers(context: Context, node: ir.Node, index: int, name: str = "") -> list[Number] | None:
    """The elements of a short input such as a shape. In old opsets it is the attribute `name`."""
    if operand(node, index) is None:
        return None if (given := attribute(node, name)) is None else list(given)
    shape, at = argument(context, node, index)
    if len(shape) > 1 or not all(isinstance(length, int) for length in shape):
        raise Underivable
    return [at([place]) for place in range(shape[0])] if shape else [at([])]


def axes_of(given: Sequence[Number], rank: int) -> list[int]:
    if not all(isinstance(axis, int) for axis in given):
        raise Underivable
    return [axis % rank for axis in given]


def replaced(sequence: Sequence[Number], axis: int, *new: Number) -> tuple[Number, ...]:
    """An index or a shape with one axis replaced by any number of others."""
    return (*sequence[:axis], *new, *sequence[axis + 1 :])
