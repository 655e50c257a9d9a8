"""Puts the findings about one anchor together as descriptions of its block."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ortops.passes.analysis.evaluator import FLOATS
from ortops.passes.analysis.pasts import appended, cached_input, uncast
from ortops.passes.analysis.shapes import ShapeAnalysis
from ortops.passes.attention import choice
from ortops.passes.attention.block import (
    Alignment,
    Block,
    Cache,
    Form,
    OperandView,
    ScoreShape,
    Scoring,
    Term,
    Visibility,
)
from ortops.passes.attention.layout import Layout
from ortops.passes.attention.masks import MaskNamer
from ortops.passes.attention.operands import views_downstream, views_upstream, without_repeats
from ortops.passes.attention.scores import scoring
from ortops.passes.graph.flow import Unproven, attribute


@dataclass(frozen=True)
class _Source:
    """The views of K or V. Behind a cache they hold the new tokens, and `scale` comes after it."""

    views: list[OperandView]
    cache: Cache | None = None
    scale: float = 1.0


def describe(
    analysis: ShapeAnalysis,
    layout: Layout,
    masks: MaskNamer,
    taken: set[ir.Value | None],
    extended: bool,
) -> list[Block]:
    """Descriptions of the block, the one that absorbs most first.

    `taken` are the pasts that another node appends to already. `extended` allows what only the
    ortops operator can absorb.
    """
    anchor = layout.anchor
    query, key, value, output = layout.views(analysis)
    scores = scoring(analysis, anchor, query.heads, query.head_size)
    visibility, bias = _visibility(layout, masks, scores)
    form = _form(layout, visibility)
    keys, values = _sources(analysis, layout, form, key, value, taken, bias)
    caches = (keys.cache, values.cache) if keys.cache and values.cache else None
    if form is Form.OWN_TOKENS and layout.in_step and not caches:
        form = Form.SHARED_CACHE
    borrowed = form is Form.SHARED_CACHE and _past_of(analysis, keys.views[-1].value) in taken - {
        None
    }
    dtype = analysis.dtype((caches and caches[0].past) or values.views[-1].value)
    if dtype not in FLOATS:
        raise Unproven(f"it computes in {dtype}")

    common = functools.partial(
        Block,
        softcap=scores.softcap,
        sinks=scores.sinks,
        head_scales=scores.head_scales,
        visibility=visibility,
        bias=bias,
        masks=tuple(term.value for term in scores.terms),
        scores=ScoreShape.of(layout.heads, layout.sizes),
        dtype=dtype,
        caches=caches,
        form=form,
        in_step=layout.in_step and form is not Form.READ_ONLY,
        projection_bias=anchor.projection_bias,
    )
    queries = [query] if anchor.projection_bias else views_upstream(analysis, query)
    outputs = [view for view in views_downstream(analysis, output) if view.order]
    key_views = [view for view in keys.views if view.scale == 1 or not caches]
    value_views = [view for view in values.views if view.scale == 1]
    by_head = form is Form.SHARED_CACHE or (
        form is Form.READ_ONLY and bool(caches or choice.come_by_head(key_views, value_views))
    )
    adjusted = anchor.projection_bias is not None or scores.head_scales is not None
    may_absorb = extended and (borrowed or form is Form.OWN_TOKENS) and not adjusted
    blocks = []
    for rich in (True, False) if may_absorb else (False,):
        for sides in choice.agreeing(analysis, queries, key_views, value_views, rich, borrowed):
            q_views, k_views, v_views = (choice.usable(analysis, views, dtype) for views in sides)
            packed = choice.find_packed(analysis, q_views, k_views, v_views) if rich else None
            gate = (
                choice.find_gate(analysis, q_views, outputs, dtype) if rich and not packed else None
            )
            q, k, v = packed or (
                gate[0] if gate else choice.best(analysis, q_views),
                choice.best(analysis, k_views, by_head),
                choice.best(analysis, v_views, by_head),
            )
            if q and k and v and outputs:
                scale = scores.scale * q.scale * k.scale * keys.scale
                block = common(q, k, v, gate[1] if gate else outputs[-1], scale, by_head=by_head)
                blocks.append(replace(block, packed=bool(packed), gated=bool(gate)))
                break
    if not blocks:
        raise Unproven("its Q, K and V do not come as plain heads of one type")
    return blocks


def _visibility(
    layout: Layout, masks: MaskNamer, scores: Scoring
) -> tuple[Visibility, tuple[Term, ...]]:
    given = scores.given
    if layout.in_step and given.alignment is Alignment.AFTER_PAST:
        given = replace(given, alignment=Alignment.BOTTOM_RIGHT)
    if layout.in_step and not given.is_banded and {own.new for own in layout.sizes} == {1}:
        given = replace(given, ahead=0, alignment=Alignment.BOTTOM_RIGHT)  # there is no later token
    resolve = functools.partial(
        masks.resolve, given=given, heads=layout.heads, measure=layout.measure
    )
    found = resolve(scores.terms)
    if scores.zeroed and resolve((*scores.terms, *scores.zeroed)) != found:
        raise Unproven("it clears probabilities that its mask does not hide")
    return found


def _form(layout: Layout, seen: Visibility) -> Form:
    """OWN_TOKENS if the keys end with the queries' own tokens, and the node may count on that."""
    anchor, flow = layout.anchor, layout.analysis.flow
    if seen.lengths or (any(anchor.presents) and not anchor.pasts):
        return Form.READ_ONLY
    if layout.in_step:
        top_left = seen.is_banded and seen.alignment is Alignment.TOP_LEFT
        cached = all(uncast(past) in layout.analysis.interface.pasts for past in anchor.pasts)
        return Form.OWN_TOKENS if cached and not top_left else Form.READ_ONLY
    # Equal lengths are not enough: an export may give one name to the lengths of two inputs.
    content = layout.analysis.interface.content
    same_origin = flow.sources(anchor.query) & content == flow.sources(anchor.key) & content
    fixed = len({(sizes.new, sizes.total) for sizes in layout.sizes}) == 1
    alike = not anchor.pasts and not any(sizes.past for sizes in layout.sizes)
    return Form.OWN_TOKENS if alike and (same_origin or fixed) else Form.READ_ONLY


def _sources(
    analysis: ShapeAnalysis,
    layout: Layout,
    form: Form,
    key: OperandView,
    value: OperandView,
    taken: set[ir.Value | None],
    bias: Sequence[Term],
) -> tuple[_Source, _Source]:
    anchor, own = layout.anchor, form is Form.OWN_TOKENS
    if anchor.pasts or any(anchor.presents) or anchor.projection_bias:
        caches = list(map(Cache, anchor.pasts or (None, None), anchor.presents))
        sides = [
            [view]
            if anchor.projection_bias
            else views_upstream(analysis, view, own and view is key)
            for view in (key, value)
        ]
        if not anchor.pasts and not any(anchor.presents):
            return _Source(sides[0]), _Source(sides[1])
        sides = [[view for view in views if view.heads == key.heads] for views in sides]
        return _Source(sides[0], caches[0]), _Source(sides[1], caches[1])
    keys = _Source(views_upstream(analysis, without_repeats(key), own and not layout.in_step))
    values = _Source(views_upstream(analysis, without_repeats(value), arithmetic=False))
    if not (own and layout.in_step):
        return keys, values
    new_keys, new_values = (_behind_cache(analysis, s.views[-1], s is keys) for s in (keys, values))
    if not (new_keys and new_keys.cache and new_values and new_values.cache):
        return keys, values
    # The node's other operands cannot wait for a cache that it appends to.
    needs = [anchor.query, *(term.value for term in bias)]
    needs += [new_keys.views[0].value, new_values.views[0].value]
    presents = (source.views[-1].value for source in (keys, values))
    if any(analysis.flow.between(present, need) for present in presents for need in needs):
        return keys, values
    pasts = {new_keys.cache.past, new_values.cache.past} - taken
    alike = new_keys.views[0].heads == new_values.views[0].heads and new_values.scale == 1
    if alike and len(pasts) == 2 and len({analysis.dtype(past) for past in pasts if past}) == 1:
        return new_keys, new_values
    return keys, values


def _past_of(analysis: ShapeAnalysis, value: ir.Value) -> ir.Value | None:
    node = value.producer()
    return cached_input(analysis.flow, node) if node and node.op_type == "Concat" else None


def _behind_cache(analysis: ShapeAnalysis, view: OperandView, arithmetic: bool) -> _Source | None:
    """The new tokens' views, if `view` is a past with them appended."""
    node, shape = view.value.producer(), analysis.main.shape(view.value)
    if node is None or node.op_type != "Concat" or len(parts := appended(analysis.flow, node)) != 2:
        return None
    past, sizes = cached_input(analysis.flow, node), analysis.main.sizes
    if uncast(past) not in analysis.interface.pasts:
        return None
    for reader in analysis.flow.readers[view.value]:
        if reader.op_type == "Slice" and analysis.dims(reader.outputs[0]) is None:
            raise Unproven("the export crops its cache to a window")
    by_head = shape == view.index_bhsd.shape and view.has_order("bhsd")
    if not by_head or attribute(node, "axis") % 4 != 2:
        return None
    index = np.arange(view.size // sizes.total * sizes.new).reshape(*shape[:2], sizes.new, -1)
    views = views_upstream(analysis, OperandView(parts[1], index, index.size), arithmetic)
    return _Source([t for t in views if t.heads == view.heads], Cache(past, view.value), view.scale)
