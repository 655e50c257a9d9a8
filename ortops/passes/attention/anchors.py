"""Finds attention by its skeleton: a product, a softmax and another product."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ortops.passes.analysis.shapes import ShapeAnalysis
from ortops.passes.attention.block import OperandView
from ortops.passes.graph.flow import (
    PRODUCTS,
    PROJECTIONS,
    Flow,
    Unproven,
    attribute,
    contents_read,
    operand,
    operands,
)

# How far the products may lie from the softmax. An expert router's softmax has none so near.
_STEPS_BACK, _STEPS_AHEAD = 32, 8


@dataclass(frozen=True)
class Anchor:
    """A `Softmax` with the products around it, or a standard `Attention`, which is all three."""

    node: ir.Node
    scorers: tuple[ir.Node, ...]
    mixers: tuple[ir.Node, ...]

    @property
    def is_standard(self) -> bool:
        return self.node.op_type == "Attention"

    @property
    def value(self) -> ir.Value:
        return operands(self.mixers[0])[2 if self.is_standard else 1]

    @property
    def modified(self) -> list[ir.Value]:
        """Values that any mask or bias flows into."""
        return list(filter(None, [operand(self.node, 3 if self.is_standard else 0)]))


def find_anchor(flow: Flow, node: ir.Node) -> Anchor | None:
    if (node.op_type, node.domain) == ("Attention", ""):
        return Anchor(node, (node,), (node,))
    if (node.op_type, node.domain) != ("Softmax", ""):
        return None

    def search(step: Callable[[ir.Node], Iterable[ir.Node | None]], limit: int) -> list[ir.Node]:
        seen, frontier = {node: None}, [node]
        for _ in range(limit):
            reached = dict.fromkeys(n for at in frontier for n in step(at) if n and n not in seen)
            seen.update(reached)
            frontier = [n for n in reached if n.op_type not in PROJECTIONS]
        products = (n for n in seen if n.op_type in PROJECTIONS and len(n.inputs) == 2)
        return [n for n in products if all(flow.sources(value) for value in operands(n))]

    mixers = search(lambda at: (n for v in at.outputs for n in flow.readers[v]), _STEPS_AHEAD)
    scorers = search(lambda at: (value.producer() for value in contents_read(at)), _STEPS_BACK)
    return Anchor(node, tuple(scorers), tuple(mixers)) if mixers and scorers else None


def operand_views(
    analysis: ShapeAnalysis, anchor: Anchor
) -> tuple[OperandView, OperandView, OperandView, OperandView]:
    """Q, K, V and the output, where the products read and write them."""
    if len(anchor.scorers) > 1:
        raise Unproven("its scores are a sum of several products")
    if len(anchor.mixers) > 1:
        raise Unproven("something else also reads its probabilities")
    (scorer,), (mixer,) = anchor.scorers, anchor.mixers
    values = (*operands(scorer)[:2], anchor.value, mixer.outputs[0])
    analysis.require_regular(values)
    indices = [np.arange(math.prod(s)).reshape(s) for s in map(analysis.main.shape, values)]
    if anchor.is_standard:
        arranged = _standard_layout(anchor.node, indices)
    elif not PRODUCTS.issuperset((scorer.op_type, mixer.op_type)):
        raise Unproven("its products are not MatMul or Einsum")
    else:
        arranged = _product_layout(analysis, scorer, mixer, indices)
    sizes = analysis.main.sizes
    if any(len(index) != sizes.batch for index in arranged) or arranged[0].shape[2] != sizes.new:
        raise Unproven("its queries are not the step's tokens")
    q, k, v, out = (OperandView(value, a, i.size) for value, a, i in zip(values, arranged, indices))
    return q, k, v, out


def _standard_layout(node: ir.Node, indices: list[np.ndarray]) -> list[np.ndarray]:
    q_heads, kv_heads = attribute(node, "q_num_heads"), attribute(node, "kv_num_heads")
    return [
        index if index.ndim == 4 else index.reshape(*index.shape[:2], heads, -1).swapaxes(1, 2)
        for index, heads in zip(indices, (q_heads, kv_heads, kv_heads, q_heads))
    ]


def _product_layout(
    analysis: ShapeAnalysis, scorer: ir.Node, mixer: ir.Node, indices: list[np.ndarray]
) -> list[np.ndarray]:
    q, k, v, out = indices
    if min(index.ndim for index in indices) < 3:
        raise Unproven("its products have no axis for the batch")
    if scorer.op_type == "Einsum":
        of_q, of_k, (*lead, s, t) = _subscripts(scorer)
        q, k = _arrange(q, of_q, [*lead, s]), _arrange(k, of_k, [*lead, t])
    elif not attribute(scorer, "transB"):
        k = k.swapaxes(-1, -2)
    if attribute(scorer, "transA") or attribute(mixer, "transA") or attribute(mixer, "transB"):
        raise Unproven("its products transpose their operands")
    if mixer.op_type == "Einsum":
        (*lead, s, t), of_v, of_out = _subscripts(mixer)
        v, out = _arrange(v, of_v, [*lead, t]), _arrange(out, of_out, [*lead, s])
    # The heads of a group may be stacked as rows, which spares repeating K and V.
    if (new := analysis.main.sizes.new) < q.shape[-2] and not q.shape[-2] % new:
        q, out = (x.reshape(*x.shape[:-2], -1, new, x.shape[-1]) for x in (q, out))
        k, v = k[..., None, :, :], v[..., None, :, :]

    def by_head(index: np.ndarray, lead: tuple[int, ...]) -> np.ndarray:
        if math.prod(lead) % analysis.main.sizes.batch:
            raise Unproven("its products do not run over the batch")
        spread = np.broadcast_to(index, (*lead, *index.shape[-2:]))
        return spread.reshape(analysis.main.sizes.batch, -1, *index.shape[-2:])

    scores = np.broadcast_shapes(q.shape[:-2], k.shape[:-2])
    return [by_head(q, scores), by_head(k, scores), *(by_head(x, out.shape[:-2]) for x in (v, out))]


def _subscripts(node: ir.Node) -> list[list[str]]:
    equation = attribute(node, "equation").replace(" ", "").replace("...", "_")
    terms = [list(term) for term in equation.replace("->", ",").split(",")]
    if len(terms) != 3 or any(len(set(term)) != len(term) or len(term) < 3 for term in terms):
        raise Unproven(f"the Einsum '{equation}' is not over batch, heads and tokens")
    return terms


def _arrange(index: np.ndarray, subscripts: list[str], leading: list[str]) -> np.ndarray:
    """The axes in the order of `leading`, with a length of one for any it lacks, then channels."""
    channels = [letter for letter in subscripts if letter not in leading]
    if index.ndim != len(subscripts) or len(channels) != 1 or leading[-1] not in subscripts:
        raise Unproven("an Einsum of the block is not over batch, heads and tokens")
    subscripts = [letter for letter in leading if letter not in subscripts] + subscripts
    index = index.reshape((1,) * (len(subscripts) - index.ndim) + index.shape)
    return index.transpose([subscripts.index(letter) for letter in (*leading, *channels)])
