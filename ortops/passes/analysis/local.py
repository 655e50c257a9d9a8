"""Probes as one attention block sees them: with its own batch, queries and keys for sizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ortops.passes.analysis.abstract import infer_outputs
from ortops.passes.analysis.interface import Sizes
from ortops.passes.analysis.probe import Arrays, Probe
from ortops.passes.analysis.value import AbstractValue, Shape
from ortops.passes.graph.flow import (
    PROJECTIONS,
    RESHAPES,
    Unproven,
    contents_read,
    operands,
    upstream,
)

#: A block with more queries or keys than this is probed in miniature.
LONG = 128
_REGROUPINGS = RESHAPES - {"Cast", "CastLike"}
_REACH = 48  # how many values before an operand are shortened with it


class LocalProbe(Probe):
    """Another probe's tensors, under the block's sizes. `past` is keys less queries."""

    def __init__(self, whole: Probe, sizes: Sizes) -> None:
        self.whole, self.sizes = whole, sizes
        self.tracer, self.interface, self.random = whole.tracer, whole.interface, whole.random

    @property
    def fed(self) -> Arrays:
        return self.whole.fed

    def abstract(self, value: ir.Value) -> AbstractValue:
        return self.whole.abstract(value)

    def steady(self, value: ir.Value) -> np.ndarray:
        return self.whole.steady(value)


class Core(NamedTuple):
    """The part of a block whose size is queries times keys."""

    query: ir.Value
    keys: Sequence[ir.Value]  # K and V
    nodes: Sequence[ir.Node]  # from the first product to the second
    masks: Sequence[ir.Value]  # what else those nodes read that has rows and columns


class Miniature(LocalProbe):
    """The block with a handful of tokens, even where the graph's constants fix thousands.

    The token axis is shortened where the operands leave their projections, and followed from
    there. Masks are computed at their true size and cropped. A tensor whose token axis cannot be
    followed keeps its true shape, so the analysis sees it as irregular and goes no further.
    """

    def __init__(self, whole: Probe, sizes: Sizes, core: Core, few: int) -> None:
        new = few if sizes.new > LONG else sizes.new
        total = sizes.total if sizes.total <= LONG else few + 4 * bool(sizes.past)
        super().__init__(whole, Sizes(sizes.batch, new, total - new, 0))
        self._true, self._masks = sizes, set(core.masks)
        self._shapes: dict[ir.Value, Shape] = {}
        self._shorten_operand(core.query, sizes.new, new)
        for value in core.keys:
            self._shorten_operand(value, sizes.total, total)
        *scoring, mixer = core.nodes
        for value in (value for node in scoring for value in node.outputs if value.name):
            self._shapes[value] = self._cropped(whole.shape(value))
        self._shorten_output(mixer)

    def abstract(self, value: ir.Value) -> AbstractValue:
        true = self.whole.abstract(value)
        return AbstractValue(true.dtype, self._shapes[value]) if value in self._shapes else true

    def _cropped(self, shape: Shape) -> Shape:
        """The shape of scores, or of something that is added to them."""
        *lead, rows, columns = (1, 1, *shape)
        rows = self.sizes.new if rows == self._true.new else rows
        return (*lead, rows, min(columns, self.sizes.total))[2:]

    def _shorten_operand(self, operand: ir.Value, true: int, short: int) -> None:
        def has_tokens(value: ir.Value) -> bool:
            return any(length % true == 0 for length in self.whole.abstract(value).shape or ())

        def follow(node: ir.Node) -> list[ir.Value]:
            sources = list(filter(self.is_activation, contents_read(node)))
            passes = node.op_type not in PROJECTIONS and all(map(has_tokens, sources))
            return sources if passes and next(visited) < _REACH else []

        order, visited = self.tracer.flow.order, itertools.count()
        values = upstream([operand], follow) if true != short else []
        for value in sorted(values, key=lambda v: order[node] if (node := v.producer()) else -1):
            if shape := self._inferred(value, true, short) or self._guessed(value, true, short):
                self._shapes[value] = shape

    def _shorten_output(self, mixer: ir.Node) -> None:
        value, readers = mixer.outputs[0], self.tracer.flow.readers
        true, short = self._true.new, self.sizes.new
        while shape := self._inferred(value, true, short):
            self._shapes[value] = shape
            if len(readers[value]) != 1 or readers[value][0].op_type not in {
                *RESHAPES,
                "Transpose",
            }:
                break
            value = readers[value][0].outputs[0]

    def _guessed(self, value: ir.Value, true: int, short: int) -> Shape | None:
        """Where nothing tells the token axis, it is the one that a linear layer's rows are on."""
        shape = self.whole.shape(value)
        rows = len(shape) - 2
        axes = [axis for axis in (rows, *range(len(shape))) if shape and shape[axis] == true]
        axes += [rows] * (rows >= 0 and shape[rows] % true == 0)
        return _shortened(shape, axes[0], true, short) if axes else None

    def _inferred(self, value: ir.Value, true: int, short: int) -> Shape | None:
        """The value's shape, if it follows from inputs that are shortened already."""
        node = value.producer()
        if node is None or self._shapes.keys().isdisjoint(inputs := operands(node)):
            return None
        if node.op_type not in (*_REGROUPINGS, "Expand"):
            given = [self.abstract(source) for source in inputs]
            for index, source in enumerate(inputs):
                if source in self._masks:
                    given[index] = AbstractValue(
                        given[index].dtype, self._cropped(self.shape(source))
                    )
            named = [output for output in node.outputs if output.name]
            return infer_outputs(self.tracer.kernel(node), given)[named.index(value)].shape
        old, new = self.whole.shape(inputs[0]), self.whole.shape(value)
        changed = [i for i, length in enumerate(self.shape(inputs[0])) if length != old[i]]
        if len(changed) != 1:
            return None if changed else new
        if node.op_type == "Expand":
            return _shortened(new, changed[0] + len(new) - len(old), true, short)
        # A reshape keeps the order of elements, so the tokens are in an axis that overlaps theirs.
        outer, inner = math.prod(old[: changed[0]]), math.prod(old[: changed[0] + 1])
        for axis, length in enumerate(new):
            before = math.prod(new[:axis])
            if length % true == 0 and before < inner and before * length > outer:
                return _shortened(new, axis, true, short)
        return None

    def _needs(self, node: ir.Node, value: ir.Value, known: Arrays) -> list[ir.Value]:
        needs = super()._needs(node, value, known)
        return needs[:1] if self._is_resized(node, value) else needs

    def _is_resized(self, node: ir.Node, value: ir.Value) -> bool:
        """Whether the node would give the value its true shape, from a constant."""
        return value in self._shapes and node.op_type in (*_REGROUPINGS, "Expand")

    def _run(self, node: ir.Node, value: ir.Value, arrays: list[np.ndarray]) -> Arrays:
        if value not in self._shapes:
            return super()._run(node, value, arrays)
        shape, results = self._shapes[value], dict[ir.Value, np.ndarray]()
        arrays = [
            array[tuple(map(slice, self._cropped(array.shape)))] if source in self._masks else array
            for source, array in zip(operands(node), arrays)
        ]
        if not self._is_resized(node, value):
            results.update(super()._run(node, value, arrays))
        elif node.op_type == "Expand" and _stretches_to(arrays[0].shape, shape):
            results[value] = np.broadcast_to(arrays[0], shape)
        elif arrays[0].size == math.prod(shape):
            results[value] = arrays[0].reshape(shape)
        if value not in results or results[value].shape != shape:
            raise Unproven(f"'{value.name}' is too large to probe, and cannot be shortened")
        return results


def _shortened(shape: Shape, axis: int, true: int, short: int) -> Shape:
    return (*shape[:axis], shape[axis] // true * short, *shape[axis + 1 :])


def _stretches_to(shape: Shape, target: Shape) -> bool:
    return all(length in (1, wanted) for length, wanted in zip(shape[::-1], target[::-1]))
