"""What happens between the two products: scale, softcap, masks, biases and sinks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ortops.passes.analysis.shapes import ShapeAnalysis
from ortops.passes.attention.anchors import Anchor
from ortops.passes.attention.block import Term
from ortops.passes.graph.flow import (
    RESHAPES,
    Unproven,
    attribute,
    contents_read,
    operand,
    operands,
)

#: A score this low counts as hidden. Older exports add -10000, which bf16 rounds to this.
HIDDEN = -9984.0
_ARITHMETIC = RESHAPES | {"Add", "Sub", "Mul", "Div", "Neg", "Tanh", "Sigmoid", "Expand"}
_CLAMPS = frozenset({"Clip", "Max", "Min"})
# Ways to zero a row that sees no key, and to drop a sink's column.
_CLEANUPS = RESHAPES | {
    *("Dropout", "Equal", "Expand", "IsInf", "IsNaN", "Not", "Slice", "Split", "Where"),
    *("ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum"),
}


@dataclass(frozen=True)
class Scoring:
    scale: float
    softcap: float
    terms: tuple[Term, ...]
    sinks: np.ndarray | None = None
    causal: bool = False  # by an attribute, whatever the terms say
    zeroed: tuple[Term, ...] = ()  # conditions that clear probabilities, after the softmax


def scoring(analysis: ShapeAnalysis, anchor: Anchor, heads: int, head_size: int) -> Scoring:
    if anchor.is_standard:
        return _standard_scoring(analysis, anchor.node, heads, head_size)
    flow, softmax = analysis.flow, anchor.node
    product, mixer = anchor.scorers[0].outputs[0], anchor.mixers[0]
    region = flow.between(product, operands(mixer)[0])
    if softmax not in region:
        raise Unproven("its probabilities are the second factor of their product")
    analysis.require_regular([product, *(node.outputs[0] for node in region)])
    for probe in analysis.probes:
        if probe.shape(product)[-1] != probe.sizes.total:
            raise Unproven("its keys are not the sequence's past and new tokens")
        if math.prod(probe.shape(product)[:-1]) != probe.sizes.batch * heads * probe.sizes.new:
            raise Unproven("its queries are not the step's tokens")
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
    path = flow.between(product, logits)
    terms = [term for node in path for term in _terms(analysis, node, inside)]
    if any(math.prod(term.lead) != analysis.main.sizes.batch * heads for term in (*terms, *zeroed)):
        raise Unproven("a mask or bias meets its scores with several heads in one matrix")
    found = _measure(analysis, product, logits, terms)
    scale = found.scale * attribute(anchor.scorers[0], "alpha", 1)
    return replace(found, scale=scale, sinks=sinks, zeroed=zeroed)


def _standard_scoring(
    analysis: ShapeAnalysis, node: ir.Node, heads: int, head_size: int
) -> Scoring:
    if len(node.outputs) > 3 and (node.outputs[3].uses() or node.outputs[3].is_graph_output()):
        raise Unproven("something else also reads its scores")
    known = {"is_causal", "scale", "softcap", "softmax_precision", "qk_matmul_output_mode"}
    if unknown := sorted(set(node.attributes) - known - {"q_num_heads", "kv_num_heads"}):
        raise Unproven(f"it has the attribute {unknown[0]}")
    if operand(node, 6) is not None:
        raise Unproven("it reads a static cache through nonpad_kv_seqlen")
    causal = bool(attribute(node, "is_causal", 0))
    if causal and operand(node, 4) is None and analysis.main.sizes.past:
        raise Unproven("is_causal without past_key aligns its mask top-left")
    terms = []
    if (mask := operand(node, 3)) is not None:
        hides_when = False if analysis.dtype(mask) == ir.DataType.BOOL else None
        terms.append(Term(mask, (analysis.main.sizes.batch, heads), hides_when=hides_when))
    scale, softcap = attribute(node, "scale", head_size**-0.5), attribute(node, "softcap", 0.0)
    return Scoring(scale, max(softcap, 0.0), tuple(terms), causal=causal)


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


def _terms(analysis: ShapeAnalysis, node: ir.Node, inside: set[ir.Value]) -> list[Term]:
    """The masks and biases that one node of the score path applies."""
    lead = analysis.main.shape(node.outputs[0])[:-2]
    outside = [value for value in contents_read(node) if value not in inside]
    if node.op_type in RESHAPES or node.op_type == "Expand":
        return []
    if node.op_type == "Where" and len(outside) == 2 and outside[0] is node.inputs[0]:
        fill = analysis.scalar(outside[1])
        if fill is not None and fill <= HIDDEN:
            return [Term(outside[0], lead, hides_when=outside[1] is node.inputs[1])]
    scalars = list(map(analysis.scalar, outside))
    if node.op_type in _CLAMPS and all(s is not None and abs(s) >= -HIDDEN for s in scalars):
        return []
    if node.op_type in _ARITHMETIC and None not in scalars:
        return []
    if node.op_type in ("Add", "Sub"):
        return [Term(outside[0], lead)]
    raise Unproven(f"a {node.op_type} on its scores is no scale, softcap, mask or bias")


def _measure(
    analysis: ShapeAnalysis, product: ir.Value, logits: ir.Value, terms: Sequence[Term]
) -> Scoring:
    """Send plain numbers down the score path, and fit a scale, a softcap and each term's gain."""
    probe = analysis.main
    if len({term.value for term in terms}) < len(terms):
        terms = list({term.value: term for term in terms}.values())  # the gain counts each use
    neutral = {
        term.value: np.zeros(probe.shape(term.value), np.float32)
        if term.hides_when is None
        else np.full(probe.shape(term.value), not term.hides_when)
        for term in terms
    }

    def response(x: float, changed: dict[ir.Value, np.ndarray] | None = None) -> float:
        seeds = {
            product: np.full(probe.shape(product), x, np.float32),
            **neutral,
            **(changed or {}),
        }
        return float(probe.evaluate([logits], seeds)[0].flat[0])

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
            gain, applied = (
                1.0,
                response(0, {term.value: np.logical_not(neutral[term.value])}) <= HIDDEN,
            )
        else:
            gain = response(0, {term.value: neutral[term.value] + 1})
            lowered = response(0, {term.value: neutral[term.value] - 32 * large})
            applied = math.isclose(lowered, -32 * large * gain, rel_tol=1e-5)
        if not applied:
            raise Unproven("a mask or bias is applied before its softcap")
        measured.append(replace(term, gain=gain))
    return Scoring(scale, softcap, tuple(measured))
