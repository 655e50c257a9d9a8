"""The lengths of a decoder's step, as graph values that all its fused layers share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import onnx_ir as ir

from ortops.passes.analysis.interface import Interface
from ortops.passes.analysis.shapes import Dim
from ortops.passes.attention.extent import INT32, INT64, Extent
from ortops.passes.graph.builder import Builder


class Step(Extent):
    """`width` is only a bound on the number of keys, if the cache is updated in place."""

    def __init__(self, op: Builder, interface: Interface) -> None:
        self.interface, tokens, mask = interface, interface.tokens, interface.mask
        fixed = interface.static.get("new")
        new = op.constant(fixed) if fixed else op.length(tokens, interface.token_axis)
        #: The length of the past tensors: their capacity, when the cache is updated in place.
        self.rows = op.constant(0)
        if interface.pasts:
            self.rows = op.length(*next(iter(interface.pasts.items())))
        width = op.length(mask, 1) if mask else op("Add", self.rows, new)
        super().__init__(op, op.length(tokens, 0), new, width)

    @functools.cached_property
    def last(self) -> ir.Value:
        """The last cache column in use, on the device.

        It is the mask's last, unless the mask is exactly as wide as the past. That can only be a
        preallocated cache, which is in use up to the last column that is set in any row.
        """
        op, mask = self.op, self.interface.mask
        if mask is None:
            return super().last
        is_set = mask if mask.dtype == ir.DataType.BOOL else op.cast(mask, ir.DataType.BOOL)
        preallocated = op("Equal", self.width, self.rows)
        least = self.on_device(op("Sub", op("Where", preallocated, self.new, self.width), 1))
        columns = self._range(op.constant(0), self.width)
        return op("Reshape", op("ReduceMax", op("Where", is_set, columns, least)), [1])

    def positions(self, start: Dim, in_place: bool) -> ir.Value:
        """The new tokens, counted from `start` without the host having to know it."""
        op = self.op
        (offset,) = build_dims(op, [start], functools.partial(self.size, in_place=in_place))
        return op("Add", op("Range", 0, self.new, 1), offset)

    def size(self, name: str, in_place: bool = False) -> ir.Value:
        """A field of `Sizes` as an int64 scalar. With `in_place`, shapes do not tell the past."""
        op = self.op
        if name in ("batch", "new"):
            return self.batch if name == "batch" else self.new
        if not in_place:
            return self.rows if name == "past" else op("Add", self.rows, self.new)
        total = op("Add", self.last, op.constant(1, INT32))
        length = total if name == "total" else op("Sub", total, self.on_device(self.new))
        return op("Reshape", op.cast(length, INT64), op.constant([]))


def build_dims(
    op: Builder, dims: Sequence[Dim], size: Callable[[str], ir.Value | int]
) -> list[ir.Value | int]:
    """Each length as a scalar, given the graph's value for each field of `Sizes`."""

    def build(dim: Dim) -> ir.Value | int:
        scale, values = dim.scale, []
        for factor in map(size, dim.factors):
            if isinstance(factor, int):
                scale *= factor
            else:
                values.append(factor)
        if not values:
            return scale + dim.offset
        result = functools.reduce(lambda a, b: op("Mul", a, b), values)
        result = result if scale == 1 else op("Mul", result, scale)
        return op("Add", result, dim.offset) if dim.offset else result

    return [build(dim) for dim in dims]


def build_size(
    op: Builder, elements: Sequence[ir.Value | int], shape: Sequence[int], dtype: ir.DataType
) -> ir.Value:
    """A piece of shape arithmetic, out of its elements."""
    if not shape and isinstance(elements[0], ir.Value):
        value = elements[0]
    else:
        value = op.vector(*elements)
        value = value if len(shape) == 1 else op("Reshape", value, op.constant(shape))
    return value if dtype == INT64 else op.cast(value, dtype)
