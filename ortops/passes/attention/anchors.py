"""Finds attention by its skeleton: a product, a softmax and another product."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from ortops.passes.graph.flow import (
    PROJECTIONS,
    STOCK,
    Flow,
    contents_read,
    operand,
    operands,
    unprojected,
)

# How far the products may lie from the softmax. An expert router's softmax has none so near.
_STEPS_BACK, _STEPS_AHEAD = 32, 8


class _Signature(NamedTuple):
    masks: tuple[int, ...]  # the inputs that hide scores or add to them
    past_key: int


#: The operators that are a whole block, with Q, K and V for their first inputs.
OPERATORS = {
    ("", "Attention"): _Signature(masks=(3,), past_key=4),
    (STOCK, "MultiHeadAttention"): _Signature(masks=(4, 5), past_key=6),
}


@dataclass(frozen=True)
class Anchor:
    """A `Softmax` with the products around it, or an operator that is all three."""

    node: ir.Node
    scorers: tuple[ir.Node, ...]  # products of Q and K
    mixers: tuple[ir.Node, ...]  # products of probabilities and V

    @property
    def is_operator(self) -> bool:
        return self.node.op_type != "Softmax"

    @property
    def query(self) -> ir.Value:
        return operands(self.scorers[0])[0]

    @property
    def key(self) -> ir.Value:
        return operand(self.scorers[0], 1) or self.query

    @property
    def value(self) -> ir.Value:
        return operand(self.mixers[0], 2 if self.is_operator else 1) or self.key

    @property
    def output(self) -> ir.Value:
        return self.mixers[0].outputs[0]

    @property
    def modified(self) -> list[ir.Value]:
        """Values that any mask or bias flows into."""
        indices = self._signature.masks if self.is_operator else (0,)
        return [value for index in indices if (value := operand(self.node, index))]

    @property
    def pasts(self) -> list[ir.Value]:
        """The K and V that an operator puts before its own."""
        indices = (self._signature.past_key + i for i in range(2)) if self.is_operator else ()
        return [value for index in indices if (value := operand(self.node, index))]

    @property
    def presents(self) -> list[ir.Value | None]:
        """An operator's outputs for K and V, where it has them."""
        outputs = [value if value.name else None for value in self.node.outputs[1:3]]
        return [*outputs, None, None][:2]

    @property
    def projection_bias(self) -> ir.Value | None:
        """What an operator adds to Q, K and V."""
        return operand(self.node, 3) if self.node.op_type == "MultiHeadAttention" else None

    @property
    def _signature(self) -> _Signature:
        return OPERATORS[self.node.domain, self.node.op_type]


def learned_operands(flow: Flow, anchor: Anchor) -> list[ir.Value]:
    """The projections behind Q, K and V that no input reaches, as in DETR's first decoder layer."""
    sides = (anchor.query, anchor.key, anchor.value)
    return _projections(value for value in sides if _is_learned(flow, value))


def _is_learned(flow: Flow, value: ir.Value) -> bool:
    """Whether the value is a projection of weights that are repeated for each sequence."""
    return not (flow.sources(value) or flow.is_constant(value)) and bool(_projections([value]))


def _projections(values: Iterable[ir.Value]) -> list[ir.Value]:
    return [
        v for v in unprojected(values) if (node := v.producer()) and node.op_type in PROJECTIONS
    ]


def may_anchor(node: ir.Node) -> bool:
    return (node.domain, node.op_type) in (*OPERATORS, ("", "Softmax"))


def find_anchor(flow: Flow, node: ir.Node) -> Anchor | None:
    if not may_anchor(node):
        return None
    if node.op_type != "Softmax":
        return Anchor(node, (node,), (node,))

    def search(step: Callable[[ir.Node], Iterable[ir.Node | None]], limit: int) -> list[ir.Node]:
        seen, frontier = {node: None}, [node]
        for _ in range(limit):
            reached = dict.fromkeys(n for at in frontier for n in step(at) if n and n not in seen)
            seen.update(reached)
            frontier = [n for n in reached if n.op_type not in PROJECTIONS]
        # Queries may be learned, but a product with a fixed second factor is a linear layer.
        products = [n for n in seen if n.op_type in PROJECTIONS and len(n.inputs) == 2]
        found = [n for n in products if flow.required_sources(operands(n)[-1])]
        return found or [n for n in products if _is_learned(flow, operands(n)[-1])]

    mixers = search(lambda at: (n for v in at.outputs for n in flow.readers[v]), _STEPS_AHEAD)
    scorers = search(lambda at: (value.producer() for value in contents_read(at)), _STEPS_BACK)
    return Anchor(node, tuple(scorers), tuple(mixers)) if mixers and scorers else None
