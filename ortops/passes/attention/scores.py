"""What happens between the two products: scale, softcap, masks, biases and sinks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ortops.passes.analysis.evaluator import run, widen
from ortops.passes.analysis.shapes import ShapeAnalysis
from ortops.passes.attention.anchors import Anchor
from ortops.passes.attention.block import HIDDEN, Scoring, Term
from ortops.passes.attention.operators import operator_scoring
from ortops.passes.graph.flow import (
    RESHAPES,
    Unproven,
    attribute,
    contents_read,
    operand,
    operands,
)

_ARITHMETIC = RESHAPES | {"Add", "Sub", "Mul", "Div", "Neg", "Tanh", "Sigmoid", "Expand"}
_CLAMPS = frozenset({"Clip", "Max", "Min"})
# Ways to zero a row that sees no key, and to drop a sink's column.
_CLEANUPS = RESHAPES | {
    *("Dropout", "Equal", "Expand", "IsInf", "IsNaN", "Not", "Slice", "Split", "Where"),
    *("ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum"),
}


def scoring(analysis: ShapeAnalysis, anchor: Anchor, heads: int, head_size: int) -> Scoring:
    if anchor.is_operator:
        return operator_scoring(analysis, anchor, heads, head_size)
    flow, softmax = analysis.flow, anchor.node
    product, mixer = anchor.scorers[0].outputs[0], anchor.mixers[0]
    region = flow.between(product, operands(mixer)[0])
    if softmax not in region:
        raise Unproven("its probabilities are the second factor of their product")
    _require_same_rows(analysis, [product, *(node.outputs[0] for node in region)], heads)
    rank = len(analysis.main.shape(operands(softmax)[0]))
    default = -1 if flow.model.opset_imports[""] >= 13 else 1
    if attribute(softmax, "axis", default) % rank != rank - 1:
        raise Unproven("its softmax does not run over the keys")
    _require_private(analysis, anchor, region)

    before = flow.between(product, operands(softmax)[0])
    inside = {product, *(value for node in region for value in node.outputs)}
    after = (node for node in region if node is not softmax and node not in before)
    zeroed = tuple(term for node in after for term in _cleanup(analysis, node, inside))
    logits, sinks = _peel(analysis, operands(softmax)[0], inside, heads)
    product, head_scales = _scaled_by_head(analysis, product, heads)
    path = flow.between(product, logits)
    terms = [term for node in path for term in _terms(analysis, node, inside)]
    if any(math.prod(term.lead) != analysis.main.sizes.batch * heads for term in (*terms, *zeroed)):
        raise Unproven("a mask or bias meets its scores with several heads in one matrix")
    found = _measure(analysis, product, path, terms)
    scale = found.scale * attribute(anchor.scorers[0], "alpha", 1)
    found = replace(found, head_scales=head_scales)
    return _without_repeated_masks(
        analysis, replace(found, scale=scale, sinks=sinks, zeroed=zeroed)
    )


def _without_repeated_masks(analysis: ShapeAnalysis, found: Scoring) -> Scoring:
    """Hiding scores and then clearing the same probabilities is hiding them with -inf."""

    def same(a: Term, b: Term) -> bool:
        alike = (a.hides_when, a.lead) == (b.hides_when, b.lead)
        return alike and analysis.identity(a.value) == analysis.identity(b.value)

    terms = (
        replace(term, fill=-math.inf) if any(same(term, z) for z in found.zeroed) else term
        for term in found.terms
    )
    rest = (z for z in found.zeroed if not any(same(term, z) for term in found.terms))
    return replace(found, terms=tuple(terms), zeroed=tuple(rest))


def _require_same_rows(analysis: ShapeAnalysis, values: Sequence[ir.Value], heads: int) -> None:
    """Each value has a row for each query of each head, and its columns follow the keys."""
    rows = [probe.sizes.batch * heads * probe.sizes.new for probe in analysis.probes]
    for value in values:
        analysis.require_shape(value)
        *lead, columns = analysis.lengths(value) or [()]
        extra = {own - keys for own, keys in zip(columns, analysis.sizes("total"))}
        if list(map(math.prod, zip(*lead))) != rows or 1 not in (len(extra), len(set(columns))):
            raise Unproven(f"'{value.name}' is cropped, or changes form with the length")


def _require_private(analysis: ShapeAnalysis, anchor: Anchor, region: Sequence[ir.Node]) -> None:
    """Scores and probabilities cease to exist, so nothing outside the block may read them."""
    members, what = {*region, *anchor.mixers}, "scores"
    for node in (*anchor.scorers, *region):
        what = "probabilities" if node is anchor.node else what
        for value in node.outputs:
            if value.is_graph_output() or not members.issuperset(analysis.flow.readers[value]):
                raise Unproven(f"something else also reads its {what}")


def _cleanup(analysis: ShapeAnalysis, node: ir.Node, inside: set[ir.Value]) -> list[Term]:
    """The masks by which a node after the softmax clears probabilities. It may do little else."""
    outside = [value for value in contents_read(node) if value not in inside]
    lead = analysis.main.shape(node.outputs[0])[:-2]
    masks = node.op_type == "Where" and len(outside) == 2 and outside[0] is node.inputs[0]
    if masks and analysis.scalar(outside[1]) == 0:
        return [Term(outside[0], lead, hides_when=outside[1] is node.inputs[1])]
    if node.op_type == "Mul" and outside and (condition := _as_condition(analysis, outside[0])):
        return [Term(condition, lead, hides_when=False)]
    constants = [value for value in outside if analysis.dtype(value) != ir.DataType.INT64]
    training = operand(node, 2) if node.op_type == "Dropout" else None
    harmless = node.op_type in _CLEANUPS and all(map(analysis.is_fixed, constants))
    if not harmless or (training is not None and analysis.scalar(training) != 0):
        raise Unproven(f"a {node.op_type} changes its probabilities")
    return []


def _as_condition(analysis: ShapeAnalysis, value: ir.Value) -> ir.Value | None:
    """The booleans that `value` is a cast of."""
    while analysis.dtype(value) != ir.DataType.BOOL:
        if (node := value.producer()) is None or node.op_type not in ("Cast", "CastLike"):
            return None
        value = operands(node)[0]
    return value


def _peel(
    analysis: ShapeAnalysis, value: ir.Value, inside: set[ir.Value], heads: int
) -> tuple[ir.Value, np.ndarray | None]:
    """The logits, from before the row maximum is subtracted and a sink's column is added."""
    while (node := value.producer()) is not None:
        first, *rest = operands(node)
        origin = rest[0].producer() if rest else None
        centred = node.op_type == "Sub" and origin is not None and origin.op_type == "ReduceMax"
        if node.op_type in ("Cast", "Identity") or (centred and rest[0] in inside):
            value = first
        elif node.op_type == "Concat" and len(rest) == 1:
            logits, column = (first, rest[0]) if first in inside else (rest[0], first)
            return logits, _sinks(analysis, column, heads)
        else:
            break
    return value, None


def _sinks(analysis: ShapeAnalysis, column: ir.Value, heads: int) -> np.ndarray:
    sizes = analysis.main.sizes
    if analysis.is_fixed(column) and analysis.main.shape(column)[-2:] == (sizes.new, 1):
        sinks = analysis.main.steady(column).reshape(sizes.batch, heads, sizes.new)
        if (sinks == sinks[:1, :, :1]).all():
            return sinks[0, :, 0]
    raise Unproven("the columns added to its scores are not one constant for each head")


def _scaled_by_head(
    analysis: ShapeAnalysis, product: ir.Value, heads: int
) -> tuple[ir.Value, np.ndarray | None]:
    """The product after a fixed factor for each head, as in cosine attention, and those factors."""
    node, *others = analysis.flow.readers[product]
    factor = operands(node)[operands(node)[0] is product] if node.op_type == "Mul" else None
    if others or factor is None or not analysis.is_fixed(factor):
        return product, None
    shape = analysis.main.shape(factor)
    by_head = shape[-3:] == (heads, 1, 1) and math.prod(shape) == heads > 1
    if not by_head or analysis.main.shape(product)[1:-2] != (heads,):
        return product, None
    return node.outputs[0], analysis.main.steady(factor).ravel()


def _terms(analysis: ShapeAnalysis, node: ir.Node, inside: set[ir.Value]) -> list[Term]:
    """The masks and biases that one node of the score path applies."""
    lead = analysis.main.shape(node.outputs[0])[:-2]
    outside = [value for value in contents_read(node) if value not in inside]
    if node.op_type in RESHAPES or node.op_type == "Expand":
        return []
    if node.op_type == "Where" and len(outside) == 2 and outside[0] is node.inputs[0]:
        fill = analysis.scalar(outside[1])
        if fill is not None and fill <= HIDDEN:
            return [Term(outside[0], lead, hides_when=outside[1] is node.inputs[1], fill=fill)]
    scalars = list(map(analysis.scalar, outside))
    if node.op_type in _CLAMPS and all(s is not None and abs(s) >= -HIDDEN for s in scalars):
        return []
    if node.op_type in _ARITHMETIC and None not in scalars:
        return []
    if node.op_type in ("Add", "Sub"):
        return [Term(outside[0], lead)]
    raise Unproven(f"a {node.op_type} on its scores is no scale, softcap, mask or bias")


def _measure(
    analysis: ShapeAnalysis, product: ir.Value, path: Sequence[ir.Node], terms: Sequence[Term]
) -> Scoring:
    """Send single numbers down the score path, and fit a scale, a softcap and each term's gain."""
    terms = list({term.value: term for term in terms}.values())  # the gain counts each use
    neutral = {term.value: float(term.hides_when is False) for term in terms}

    def response(x: float, changed: dict[ir.Value, float] | None = None) -> float:
        known = {product: x, **neutral, **(changed or {})}
        for node in path:
            inputs = operands(node)
            if node.op_type != "Cast" and node.op_type in (*RESHAPES, "Expand"):
                x = known[inputs[0]]
            else:
                numbers = (known[v] if v in known else analysis.scalar(v) for v in inputs)
                types = (widen(analysis.dtype(value)).numpy() for value in inputs)
                x = run(analysis.tracer.kernel(node), list(map(np.array, numbers, types)))[0].item()
            known[node.outputs[0]] = x
        return x

    tiny, large = 2.0**-16, 2.0**8
    scale = response(tiny) / tiny
    if not (math.isfinite(scale) and scale > 0):
        raise Unproven("its scores are not scaled by a positive number")
    saturated = response(32 * large / scale)
    softcap = 0.0 if math.isclose(saturated, 32 * large, rel_tol=1e-5) else saturated
    for x in (0, -0.5, 3, -20, large):
        expected = softcap * math.tanh(x / softcap) if softcap > 0 else x
        if not math.isclose(response(x / scale), expected, rel_tol=1e-5, abs_tol=1e-9):
            raise Unproven("its scores pass through a function that is no scale or softcap")

    measured = []
    for term in terms:
        if term.hides_when is not None:
            gain, applied = 1.0, response(0, {term.value: term.hides_when}) <= HIDDEN
        else:
            gain = response(0, {term.value: 1})
            lowered = response(0, {term.value: -32 * large})
            applied = math.isclose(lowered, -32 * large * gain, rel_tol=1e-5)
        if not applied:
            raise Unproven("a mask or bias is applied before its softcap")
        measured.append(replace(term, gain=gain))
    return Scoring(scale, softcap, tuple(measured))
