"""What the operators that are a whole block do to their scores, by their specifications."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from ortops.passes.analysis.pasts import uncast
from ortops.passes.analysis.shapes import ShapeAnalysis
from ortops.passes.attention.anchors import Anchor
from ortops.passes.attention.block import HIDDEN, Alignment, KeyMask, Scoring, Term, Visibility
from ortops.passes.graph.flow import Unproven, attribute, operand

_STANDARD_ATTRIBUTES = frozenset(
    {
        *("is_causal", "left_window_size", "right_window_size", "q_num_heads", "kv_num_heads"),
        *("scale", "softcap", "softmax_precision", "qk_matmul_output_mode"),
    }
)
_MULTI_HEAD_ATTRIBUTES = frozenset({"mask_filter_value", "num_heads", "scale", "unidirectional"})


def operator_scoring(
    analysis: ShapeAnalysis, anchor: Anchor, heads: int, head_size: int
) -> Scoring:
    node, standard = anchor.node, anchor.node.op_type == "Attention"
    if any(output.uses() or output.is_graph_output() for output in node.outputs[3:]):
        raise Unproven("something else also reads its scores")
    known = _STANDARD_ATTRIBUTES if standard else _MULTI_HEAD_ATTRIBUTES
    if unknown := sorted(set(node.attributes) - known):
        raise Unproven(f"it has the attribute {unknown[0]}")
    if len(anchor.pasts) == 1:
        raise Unproven("it has a past for only one of K and V")
    scale = attribute(node, "scale", None)
    if scale is None or (not standard and not scale):
        scale = head_size**-0.5
    if scale <= 0:
        raise Unproven("its scores are not scaled by a positive number")
    lead = analysis.main.sizes.batch, heads
    seen, terms = (_standard_masks if standard else _multi_head_masks)(analysis, anchor, lead)
    return Scoring(scale, max(attribute(node, "softcap", 0.0), 0.0), tuple(terms), given=seen)


def _standard_masks(
    analysis: ShapeAnalysis, anchor: Anchor, lead: tuple[int, int]
) -> tuple[Visibility, list[Term]]:
    node = anchor.node
    left, right = (attribute(node, f"{side}_window_size", -1) for side in ("left", "right"))
    lengths = operand(node, 6)
    if lengths and anchor.pasts:
        raise Unproven("it has both a past and nonpad_kv_seqlen")
    seen = Visibility(
        window=left + 1 if left >= 0 else None,
        ahead=0 if attribute(node, "is_causal") else right if right >= 0 else None,
        alignment=Alignment.BOTTOM_RIGHT if lengths else _own_alignment(anchor),
        lengths=lengths,
    )
    if (mask := operand(node, 3)) is None:
        return seen, []
    if analysis.dtype(mask) != ir.DataType.BOOL:
        return seen, [Term(mask, lead, may_be_short=True)]
    *_, heads, rows, _ = (1, 1, 1, *(max(axis) for axis in analysis.lengths(mask) or ()))
    if mask.is_graph_input() and heads == rows == 1:
        return replace(seen, padding=KeyMask(mask, may_be_short=True)), []
    return seen, [Term(mask, lead, hides_when=False, fill=-float("inf"), may_be_short=True)]


def _multi_head_masks(
    analysis: ShapeAnalysis, anchor: Anchor, lead: tuple[int, int]
) -> tuple[Visibility, list[Term]]:
    node = anchor.node
    if operand(node, 8) or operand(node, 9):
        raise Unproven("it shares its cache between beams, or updates it in place")
    causal = bool(attribute(node, "unidirectional"))
    seen = Visibility(ahead=0 if causal else None, alignment=_own_alignment(anchor))
    terms = [Term(bias, lead)] if (bias := operand(node, 5)) else []
    if (mask := operand(node, 4)) is None:
        return seen, terms
    if attribute(node, "mask_filter_value", HIDDEN) > HIDDEN:
        raise Unproven("its mask_filter_value is too small to hide a key")
    shape = analysis.main.shape(mask)
    if len(shape) == 3:
        return seen, [*terms, Term(mask, lead[:1], hides_when=False)]
    if len(shape) == 2:
        # Each layer may cast the model's mask for itself.
        source = mask if analysis.dtype(uncast(mask)).is_floating_point() else uncast(mask)
        return replace(seen, padding=KeyMask(source, "positive")), terms
    if shape != lead[:1]:
        raise Unproven("its key_padding_mask holds more than a length for each sequence")
    return replace(seen, lengths=mask), terms


def _own_alignment(anchor: Anchor) -> Alignment:
    """Both operators put the first query at the first key that is not from the past."""
    return Alignment.AFTER_PAST if anchor.pasts else Alignment.TOP_LEFT
