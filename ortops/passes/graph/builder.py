"""Makes new nodes on the side, so that they can be checked before the graph is touched."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortops.passes.graph.flow import scopes

#: Whole numbers, and lists of them, stand for int64 constants.
Operand = ir.Value | int | Sequence[int] | None


class Builder:
    """Asking twice for the same computation gives the same value, so layers share their set-up."""

    def __init__(self, model: ir.Model) -> None:
        taken: set[str | None] = set()
        for graph, _ in scopes(model.graph):
            taken.update(graph.initializers, (value.name for value in graph.inputs))
            for node in graph:
                taken.update((node.name, *(value.name for value in node.outputs)))
        self._taken, self._numbers = taken, itertools.count()
        self._nodes: list[ir.Node] = []
        self._made: dict[Hashable, ir.Value] = {}

    def _name(self, stem: str) -> str:
        names = (f"ortops/{stem}_{number}" for number in self._numbers)
        return next(name for name in names if name not in self._taken)

    def node(
        self,
        op_type: str,
        inputs: Sequence[Operand],
        attributes: Mapping[str, Any],
        domain: str = "",
        outputs: Sequence[bool] = (True,),
    ) -> ir.Node:
        values = [self._value(x) for x in inputs]
        while values and values[-1] is None:
            values.pop()
        results = [ir.Value(name=self._name(op_type) if wanted else "") for wanted in outputs]
        name = self._name(op_type)
        node = ir.node(op_type, values, attributes, domain=domain, outputs=results, name=name)
        self._nodes.append(node)
        return node

    def __call__(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        key = (op_type, tuple(map(self._value, inputs)), repr(attributes))
        if key not in self._made:
            self._made[key] = self.node(op_type, inputs, attributes).outputs[0]
        return self._made[key]

    def _value(self, operand: Operand) -> ir.Value | None:
        return (
            operand if operand is None or isinstance(operand, ir.Value) else self.constant(operand)
        )

    def constant(self, elements: Any, dtype: ir.DataType = ir.DataType.INT64) -> ir.Value:
        array = np.asarray(elements).astype(dtype.numpy())
        key = (dtype, array.shape, array.tobytes())
        if key not in self._made:
            node = self.node("Constant", [], {"value": ir.Tensor(array, dtype)})
            self._made[key] = node.outputs[0]
        return self._made[key]

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return self("Cast", value, to=dtype.value)

    def length(self, value: ir.Value, axis: int) -> ir.Value:
        return self("Gather", self("Shape", value), axis)

    def vector(self, *scalars: ir.Value | int) -> ir.Value:
        if all(isinstance(scalar, int) for scalar in scalars):
            return self.constant(scalars)
        parts = [[x] if isinstance(x, int) else self("Reshape", x, [1]) for x in scalars]
        return self("Concat", *parts, axis=0)

    def commit(self, graph: ir.Graph) -> None:
        """Add the nodes to the graph, unsorted and including those that nothing came to use."""
        graph.extend(self._nodes)
        self._nodes = []
