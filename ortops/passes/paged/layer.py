"""The attention layers of a dense model, and where each finds its keys and values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from ortops.passes.analysis.pasts import uncast
from ortops.passes.analysis.shapes import ShapeAnalysis
from ortops.passes.attention.block import Term, Visibility
from ortops.passes.attention.emit import GROUPED_INPUTS
from ortops.passes.attention.masks import MaskNamer
from ortops.passes.graph.flow import Unproven, attribute, is_grouped_attention
from ortops.passes.paged.cache import CacheTensor
from ortops.passes.paged.mla import Latent, find_latent

_BIASED = "its attention needs a bias (such as ALiBi), and PagedAttention has none"
#: Inputs that PagedAttention takes as they are.
CARRIED = ("cos_cache", "sin_cache", "head_sink", "q_norm_weight", "k_norm_weight")


@dataclass(eq=False)
class Layer:
    """A GroupQueryAttention node, and what it becomes."""

    node: ir.Node
    latent: Latent | None = None
    donor: Layer | None = None  # the earlier layer whose cache this one reads
    caches: dict[str, CacheTensor] = field(default_factory=dict)  # by PagedAttention's input name
    cache_attributes: dict[str, Any] = field(default_factory=dict)

    @property
    def inputs(self) -> dict[str, ir.Value]:
        return {name: v for name, v in zip(GROUPED_INPUTS, self.node.inputs) if v is not None}

    @property
    def spans(self) -> ir.Value | None:
        return self.inputs.get("bidirectional_spans")

    @property
    def window(self) -> int | None:
        size = attribute(self.node, "local_window_size", -1)
        return size if size > 0 else None

    @property
    def presents(self) -> list[ir.Value]:
        """The dense model's cache after the step."""
        return [*self.node.outputs[1:], *(self.latent.presents if self.latent else ())]

    @property
    def token_values(self) -> list[ir.Value]:
        """What the layer reads of each new token, the rotary angle aside."""
        inputs = self.inputs
        if self.latent or self.donor:
            return [inputs["query"], *(self.latent.parts if self.latent else ())]
        return [inputs[name] for name in ("query", "key", "value") if name in inputs]

    @property
    def dependencies(self) -> list[ir.Value]:
        names = (*CARRIED, "position_ids", "k_scale", "v_scale")
        return [*self.token_values, *(v for name, v in self.inputs.items() if name in names)]


def require_pageable(node: ir.Node) -> None:
    inputs, attributes = Layer(node).inputs, node.attributes
    causal = attributes.get_int("causal", 1)
    if not causal and "attention_bias" in inputs:  # a mask without a name, causal or not
        raise Unproven(_BIASED)
    if not causal:
        raise Unproven("its attention is not causal, so it cannot be decoded from a cache")
    if "query_starts" in inputs:
        raise Unproven("its keys are not the sequence's own, appended to a cache")
    if attributes.get_int("qk_output", 0):
        raise Unproven("it outputs attention scores, which PagedAttention does not")
    if "past_key" not in inputs:
        raise Unproven("it has no KV cache; export it with one")


def describe_layers(analysis: ShapeAnalysis) -> list[Layer]:
    layers: dict[ir.Node, Layer] = {}
    masks = MaskNamer(analysis)
    for node in filter(is_grouped_attention, analysis.flow.graph):
        analysis.require_shape(node.outputs[0])
        _require_no_bias(masks, node)
        layers[node] = _describe(analysis, node, layers)
    if len({analysis.identity(layer.spans) for layer in layers.values() if layer.spans}) > 1:
        raise Unproven("its layers have different bidirectional spans")
    return list(layers.values())


def _require_no_bias(masks: MaskNamer, node: ir.Node) -> None:
    """A bias may hide padding, as stock nodes need it to, since packed tokens have none."""
    if (bias := Layer(node).inputs.get("attention_bias")) is not None:
        lead = masks.analysis.main.sizes.batch, node.attributes["num_heads"].as_int()
        seen, rest = masks.resolve([Term(bias, lead)], Visibility(ahead=0), heads=lead[1])
        if rest or seen.window not in (None, attribute(node, "local_window_size")):
            raise Unproven(_BIASED)


def _describe(analysis: ShapeAnalysis, node: ir.Node, earlier: Mapping[ir.Node, Layer]) -> Layer:
    inputs = Layer(node).inputs
    past = inputs["past_key"]
    if "key" not in inputs or analysis.main.shape(inputs["key"])[1]:
        if uncast(past) not in analysis.interface.pasts:
            raise Unproven("its cache is computed in the graph")
        return Layer(node)
    if (source := past.producer()) is not None and is_grouped_attention(source):
        return Layer(node, donor=earlier[source].donor or earlier[source])
    if "head_sink" in inputs:
        raise Unproven("the latent layout has no attention sinks")
    return Layer(node, latent=find_latent(analysis, past, inputs["past_value"]))
