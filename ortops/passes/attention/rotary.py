"""Recognises a rotary embedding by what it does to basis vectors."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from ortops.passes.analysis.shapes import ShapeAnalysis
from ortops.passes.attention.block import OperandView, Rotary, Table
from ortops.passes.graph.flow import MOVES, contents_read, upstream

_OPERATORS = MOVES | {"Add", "Mul", "Neg", "RotaryEmbedding", "Sub"}


def find_rotary(
    analysis: ShapeAnalysis, view: OperandView, source: ir.Value, nodes: Sequence[ir.Node]
) -> Rotary | None:
    """The rotation that `nodes` apply to `source`, giving `view`, if that is all they do."""
    if not _OPERATORS.issuperset(node.op_type for node in nodes):
        return None
    shape = analysis.main.shape(source)

    def turn(x_bhsd: np.ndarray) -> np.ndarray:
        return view.gather(
            analysis.main.evaluate([view.value], {source: view.scatter(x_bhsd, shape)})[0]
        )

    x = view.gather(analysis.main.noise(source))

    def image_of(channels: np.ndarray) -> np.ndarray:
        basis = np.zeros_like(x)
        basis[..., channels] = 1
        return turn(basis)[:, :1]

    def reached(channels: np.ndarray) -> np.ndarray:
        return np.setdiff1d(np.flatnonzero(image_of(channels).any(axis=(0, 1, 2))), channels)

    # Basis vectors, since a slow pair may turn too little to change a random one, or not at all.
    if len(partners := reached(np.arange(1))) != 1:
        return None
    pairs, interleaved = int(partners[0]), False
    if pairs == 1:
        pairs = int(reached(np.arange(0, view.head_size, 2)).max(initial=0)) // 2 + 1
        interleaved = pairs > 1
    first = np.arange(pairs) * (1 + interleaved)
    second = first + (1 if interleaved else pairs)
    if second[-1] >= view.head_size:
        return None
    image = image_of(first)
    cos, sin, expected = image[..., first], image[..., second], x.copy()
    expected[..., first] = x[..., first] * cos - x[..., second] * sin
    expected[..., second] = x[..., second] * cos + x[..., first] * sin
    if not np.allclose(y := turn(x), expected, rtol=1e-5, atol=1e-5):
        return None
    # What the node would copy must be copied exactly: a slow turn grows with the position.
    if not np.array_equal(y[..., 2 * pairs :], x[..., 2 * pairs :]):
        return None
    sides = [v for node in nodes for v in contents_read(node) if not analysis.is_activation(v)]
    tables = itertools.product(
        _tables(analysis, sides, cos[:, 0]), _tables(analysis, sides, sin[:, 0])
    )
    for cos_table, sin_table in tables:
        if (cos_table.rows, cos_table.batched) == (sin_table.rows, sin_table.batched):
            return Rotary(cos_table, sin_table, interleaved)
    return None


def same_rotary(analysis: ShapeAnalysis, a: Rotary, b: Rotary) -> bool:
    return a.interleaved == b.interleaved and all(
        table_key(analysis, x) == table_key(analysis, y)
        for x, y in ((a.cos, b.cos), (a.sin, b.sin))
    )


def table_key(analysis: ShapeAnalysis, table: Table) -> tuple[object, ...]:
    rows = table.rows and analysis.identity(table.rows)
    return analysis.identity(table.value), table.width, table.columns, table.negated, rows


def _tables(
    analysis: ShapeAnalysis, sides: Sequence[ir.Value], wanted_bsr: np.ndarray
) -> Iterator[Table]:
    """Values that hold `wanted_bsr`, earliest first, so that layers come to share them."""
    batch, new, pairs = wanted_bsr.shape

    def copied_from(node: ir.Node) -> list[ir.Value]:
        return contents_read(node)[:1] if node.op_type in MOVES else []

    def tokens(value: ir.Value) -> Iterator[tuple[bool, int]]:
        """Ways to read the value as one row for each token, the same way at every size."""
        for batched in (True, False):
            widths = set()
            for probe in analysis.probes:
                shape = probe.abstract(value).shape
                count = probe.sizes.new * (probe.sizes.batch if batched else 1)
                widths.add(0 if shape is None else np.prod(shape) / count)
            if len(widths) == 1 and (width := widths.pop()) >= 1 and width == int(width):
                yield batched, int(width)

    def match(rows: np.ndarray, batched: bool) -> Iterator[tuple[range, bool]]:
        rows = rows.reshape(batch if batched else 1, new, -1)
        for columns in (range(pairs), range(0, 2 * pairs, 2)):
            for negated in (False, True) if columns[-1] < rows.shape[2] else ():
                if (rows[..., columns] == (-wanted_bsr if negated else wanted_bsr)).all():
                    yield columns, negated

    floats = [value for value in dict.fromkeys(sides) if analysis.dtype(value).is_floating_point()]
    for value in reversed(upstream(floats, copied_from)):
        for batched, width in tokens(value) if analysis.dtype(value).is_floating_point() else ():
            for columns, negated in match(analysis.main.steady(value), batched):
                yield Table(value, width, columns, negated, batched)
    for value, ids in itertools.product(floats, dict.fromkeys(sides)):
        if analysis.dtype(ids) == ir.DataType.INT64 and len(analysis.main.shape(value)) == 2:
            for batched in (batched for batched, width in tokens(ids) if width == 1):
                table = analysis.main.steady(value)
                rows = table.take(analysis.main.steady(ids).ravel(), axis=0, mode="clip")
                for columns, negated in match(rows, batched):
                    yield Table(value, table.shape[1], columns, negated, batched, ids)
