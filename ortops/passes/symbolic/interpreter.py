"""Follows one element of a tensor back through the graph, to lengths, indices and inputs.

The result of an operator that has no rule is an unknown. Nothing is assumed of it, so a claim that
depends on it is not proven.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

import onnx_ir as ir

from ortops.passes.analysis.probe import MAX_ELEMENTS, literal
from ortops.passes.analysis.shapes import Lengths, ShapeAnalysis
from ortops.passes.graph.files import read_tensor
from ortops.passes.graph.flow import SHAPE_READS, Unproven, attribute, operands
from ortops.passes.symbolic import arithmetic, slicing
from ortops.passes.symbolic.constants import Constant
from ortops.passes.symbolic.paths import Impossible, Path, Underivable, explore
from ortops.passes.symbolic.polynomial import (
    Number,
    Polynomial,
    Symbol,
    size_of,
    substitute,
    symbols_of,
)
from ortops.passes.symbolic.tensor import Index, LazyTensor

_RULES = slicing.RULES | arithmetic.RULES
_LONGEST = 1 << 29  # the operators' limit
_MAX_SIZE = 64  # of a polynomial, which each product may square
_RULE_STEPS = 4
# An unknown float is a whole multiple of this, which is the distance from 1 to the fp32 below it.
_FLOAT_STEP = Fraction(1, 1 << 24)


class Element(NamedTuple):
    value: ir.Value
    place: tuple[Number, ...]


class Symbols:
    """The unknowns of one graph, which all paths share."""

    def __init__(self, analysis: ShapeAnalysis) -> None:
        self.analysis = analysis
        self.elements: dict[Symbol, Element] = {}
        self._symbols: dict[Element, Symbol] = {}
        self._probed: dict[Symbol, Lengths] = {}
        self._constants: dict[ir.Value, Constant] = {}

    def length(self, probed: Lengths) -> Number:
        """The length of an axis that has these lengths in the probes."""
        if (dim := self.analysis.fit(probed)) is None:
            return self._size(str(probed), probed)
        return dim.scale * math.prod(map(self._factor, dim.factors)) + dim.offset

    def _factor(self, name: str) -> Number:
        if name == "past":
            return self._factor("total") - self._factor("new")
        probed = self.analysis.sizes(name)
        return probed[0] if len(set(probed)) == 1 else self._size(name, probed)

    def _size(self, name: str, probed: Lengths) -> Polynomial:
        symbol = Symbol(name, (min(1, *probed), _LONGEST) if min(probed) >= 0 else None)
        self._probed[symbol] = probed
        return Polynomial.of(symbol)

    def begin(self, path: Path) -> None:
        path.assume(0, self._factor("past"))

    def index(self, name: str, length: Number, path: Path) -> Number:
        """Any index along an axis of this length."""
        if length == 1:
            return 0
        index = Polynomial.of(Symbol(f"index {name}", (0, _LONGEST)))
        path.assume(index, length - 1)
        return index

    def element(self, value: ir.Value, index: Index) -> Number:
        """An unknown for this element, the same one each time."""
        element, dtype = Element(value, tuple(index)), self.analysis.dtype(value)
        if element not in self._symbols:
            symbol = self._symbols[element] = self._new_symbol(element, dtype)
            self.elements[symbol] = element
        number = Polynomial.of(self._symbols[element])
        return number * _FLOAT_STEP if dtype.is_floating_point() else number

    def _new_symbol(self, element: Element, dtype: ir.DataType) -> Symbol:
        name = f"element {len(self._symbols)}"
        abstracts = [probe.abstract(element.value) for probe in self.analysis.probes]
        known = all(a.data is not None and a.shape == abstracts[0].shape for a in abstracts)
        if known and dtype.is_integer() and not any(map(symbols_of, element.place)):
            # A length from arithmetic that is not modelled, such as an image's count of patches.
            probed = tuple(abstract.array()[element.place].item() for abstract in abstracts)
            return symbols_of(self._size(name, probed)).pop()
        return Symbol(name, (0, 1) if dtype == ir.DataType.BOOL else None)

    def probed(self, number: Number) -> Lengths | None:
        """The number's value in each probe, if it is made of lengths."""
        if not (symbols := symbols_of(number)) <= self._probed.keys():
            return None
        return tuple(
            substitute(number, {symbol: self._probed[symbol][probe] for symbol in symbols})
            for probe in range(len(self.analysis.probes))
        )

    def constant(self, value: ir.Value, tensor: ir.TensorProtocol) -> Constant:
        if value not in self._constants:
            if tensor.size > MAX_ELEMENTS:
                raise Underivable
            self._constants[value] = Constant(read_tensor(tensor))
        return self._constants[value]


class Interpreter:
    """The graph on one path. Values for which `opaque` holds are not looked into."""

    def __init__(self, symbols: Symbols, path: Path, opaque: Callable[[ir.Value], bool]) -> None:
        self.symbols, self.path, self.opaque = symbols, path, opaque
        self.analysis = symbols.analysis
        self.witness: Number = 0
        self._tensors: dict[ir.Value, LazyTensor] = {}
        self._indices = itertools.count()
        symbols.begin(path)

    def tensor(self, value: ir.Value) -> LazyTensor:
        if value not in self._tensors:
            self.path.solver.spend(_RULE_STEPS)
            try:
                shape, derive = self._derive(value)
            except Underivable:
                shape, derive = self.probed_shape(value), None

            def at(index: Index) -> Number:
                try:
                    element = derive(index) if derive else self.unknown(value, index)
                except (Underivable, Unproven):
                    element = self._lost(value, index)
                self.path.solver.spend(_RULE_STEPS + (size := size_of(element)) ** 2)
                if size > _MAX_SIZE:
                    element = self.unknown(value, index)
                is_boolean = self.dtype(value) == ir.DataType.BOOL
                return self.path.at_most(1, element) if is_boolean else element

            self._tensors[value] = LazyTensor(shape, at)
        return self._tensors[value]

    def _lost(self, value: ir.Value, index: Index) -> Number:
        """An element that cannot be traced. Behind a reshape of equal numbers, it need not be."""
        node = value.producer()
        regroups = node is not None and node.op_type in ("Flatten", "Reshape")
        same = self.uniform(operands(node)[0]) if node and regroups else None
        return self.unknown(value, index) if same is None else same

    def _derive(self, value: ir.Value) -> LazyTensor:
        node = value.producer()
        if (tensor := literal(value)) is not None and not self.analysis.flow.sources(value):
            return LazyTensor(
                tuple(tensor.shape.numpy()),
                lambda index: self.symbols.constant(value, tensor).at(self.path, index),
            )
        if node is None or node.domain or self.opaque(value):
            raise Underivable
        if node.op_type in SHAPE_READS:
            return self._read_shape(node)
        if node.op_type not in _RULES:
            raise Underivable
        return _RULES[node.op_type](self, node)

    def _read_shape(self, node: ir.Node) -> LazyTensor:
        (value,) = operands(node)
        is_activation = self.analysis.is_activation(value) and self.dtype(value).is_floating_point()
        shape = self.probed_shape(value) if is_activation else self.tensor(value).shape
        if node.op_type == "Size":
            return LazyTensor((), lambda index: math.prod(shape))
        shape = shape[attribute(node, "start") : attribute(node, "end")]

        def at(index: Index) -> Number:
            if isinstance(index[0], Polynomial):
                raise Underivable
            return shape[index[0]]

        return LazyTensor((len(shape),), at)

    def probed_shape(self, value: ir.Value) -> tuple[Number, ...]:
        if (lengths := self.analysis.lengths(value)) is None:
            raise Underivable
        return tuple(map(self.symbols.length, lengths))

    def dtype(self, value: ir.Value) -> ir.DataType:
        return self.analysis.dtype(value)

    def unknown(self, value: ir.Value, index: Index) -> Number:
        return self.symbols.element(value, index)

    def is_data(self, number: Number) -> bool:
        """Whether the number is made of unknown elements, and of no length or index."""
        return symbols_of(number) <= self.symbols.elements.keys()

    def any_index(self, shape: Sequence[Number]) -> Index:
        return [self.symbols.index(str(next(self._indices)), n, self.path) for n in shape]

    def uniform(self, value: ir.Value) -> Number | None:
        """The number that all elements of the value are on this path, if there is one."""

        def element(path: Path) -> Number:
            inner = Interpreter(self.symbols, path, self.opaque)
            inner._indices = self._indices
            tensor = inner.tensor(value)
            return tensor.at(inner.any_index(tensor.shape))

        first = None
        for _, found in explore(element, self.path.solver, self.path.facts):
            if symbols_of(found) or first not in (None, found):
                return None
            first = found
        return first

    def broadcast(self, *shapes: Sequence[Number]) -> tuple[Number, ...]:
        """The shape that these broadcast to. Only an axis that is always 1 is stretched."""
        result = []
        for lengths in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
            first, *others = [length for length in lengths if length != 1] or [1]
            for other in others:
                self._require_equal(first, other)
            result.append(first)
        return tuple(reversed(result))

    def _require_equal(self, a: Number, b: Number) -> None:
        probed = self.symbols.probed(a)
        if probed is not None and probed == self.symbols.probed(b):
            self.path.assume(a, b, a)  # two spellings of one length
        elif not self.path.equal(a, b):
            stretched = self.path.equal(a, 1) or self.path.equal(b, 1)
            raise Underivable if stretched else Impossible
