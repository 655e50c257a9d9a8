"""The lengths of a step, as graph values that all fused layers share.

Under ONNX Runtime's CUDA provider, shapes and arithmetic on them live on the host. A copy from
there would rule out CUDA graphs, so a size only reaches the device as an argument of `Range`,
`Expand` or `Reshape`, which read it on the host.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import onnx_ir as ir

from ortops.passes.analysis.interface import Interface
from ortops.passes.analysis.shapes import Dim
from ortops.passes.graph.builder import Builder

INT32, INT64 = ir.DataType.INT32, ir.DataType.INT64


class Step:
    def __init__(self, op: Builder, interface: Interface) -> None:
        self.op, self.interface = op, interface
        self.batch = op.length(interface.tokens, 0)
        fixed = interface.static.get("new")
        self.new = (
            op.constant(fixed) if fixed else op.length(interface.tokens, interface.token_axis)
        )
        #: The length of the past tensors: their capacity, when the cache is updated in place.
        self.rows = op.constant(0)
        if interface.pasts:
            past, axis = next(iter(interface.pasts.items()))
            self.rows = op.length(past, axis)
        mask = interface.mask
        #: A bound on the total length, on the host.
        self.width = op.length(mask, 1) if mask else op("Add", self.rows, self.new)

    def on_device(self, scalar: ir.Value) -> ir.Value:
        """An int64 scalar of the host as an int32 vector of one element on the device."""
        return self._range(scalar, self.op("Add", scalar, 1))

    def _range(self, start: ir.Value, end: ir.Value) -> ir.Value:
        op = self.op
        return op("Range", op.cast(start, INT32), op.cast(end, INT32), op.constant(1, INT32))

    @property
    def key_mask(self) -> ir.Value:
        mask = self.interface.mask
        assert mask is not None
        return mask if mask.dtype == ir.DataType.BOOL else self.op.cast(mask, ir.DataType.BOOL)

    @functools.cached_property
    def last(self) -> ir.Value:
        """The last cache column in use, on the device.

        It is the mask's last, unless the mask is exactly as wide as the past. That can only be a
        preallocated cache, which is in use up to the last column that is set in any row.
        """
        op = self.op
        if self.interface.mask is None or not self.interface.pasts:
            return self.on_device(op("Sub", self.width, 1))
        preallocated = op("Equal", self.width, self.rows)
        least = self.on_device(op("Sub", op("Where", preallocated, self.new, self.width), 1))
        columns = self._range(op.constant(0), self.width)
        return op("Reshape", op("ReduceMax", op("Where", self.key_mask, columns, least)), [1])

    def per_sequence(self, vector: ir.Value) -> ir.Value:
        return self.op("Expand", vector, self.op.vector(self.batch))

    def table_rows(self, batched: bool) -> ir.Value:
        """Each token's row, as (b, s), in a rotary table that is computed for this step."""
        op, shape = self.op, self.op.vector(self.batch, self.new)
        if batched:
            return op("Reshape", op("Range", 0, op("Mul", self.batch, self.new), 1), shape)
        return op("Expand", op("Range", 0, self.new, 1), shape)

    def positions(self, start: Dim, in_place: bool) -> ir.Value:
        """The new tokens, counted from `start` without the host having to know it."""
        op = self.op
        (offset,) = build_dims(op, [start], functools.partial(self.size, in_place=in_place))
        return op("Add", op("Range", 0, self.new, 1), offset)

    def size(self, name: str, in_place: bool) -> ir.Value:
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
