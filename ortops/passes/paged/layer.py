"""Turns one GroupQueryAttention node into a PagedAttention node with caches of its own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from ortops.passes.analysis.interface import uncast
from ortops.passes.analysis.shapes import ShapeAnalysis
from ortops.passes.attention.block import Term
from ortops.passes.attention.emit import GROUPED_INPUTS
from ortops.passes.attention.masks import MaskNamer
from ortops.passes.graph.builder import Builder
from ortops.passes.graph.flow import OURS, Unproven, attribute, is_grouped_attention
from ortops.passes.paged.cache import CacheFormat
from ortops.passes.paged.mla import Latent, find_latent

_PAGED_INPUTS = (
    *("query", "key", "value", "key_cache", "value_cache"),
    *("cumulative_sequence_length", "past_seqlens", "block_table", "cos_cache", "sin_cache"),
    *("slot_mapping", "head_sink", "q_norm_weight", "k_norm_weight", "k_scale", "v_scale"),
    *("attention_metadata", "position_ids", "bidirectional_spans", "kv_seqlens"),
    *("k_group_params", "v_group_params", "q_scale", "out_scale", "rope_cache"),
)
_BIASED = "its attention needs a bias (such as ALiBi), and PagedAttention has none"
_CACHE_OUTPUTS = {
    "key_cache": 1,
    "value_cache": 2,
    "k_group_params": 4,
    "v_group_params": 5,
    "rope_cache": 6,
}
_CARRIED = ("cos_cache", "sin_cache", "head_sink", "q_norm_weight", "k_norm_weight")
_DENSE_ONLY = (
    "causal",
    "kv_cache_bit_width",
    "qk_output",
    "sliding_window_cache",
    "smooth_softmax",
)


@dataclass
class Layer:
    """A GroupQueryAttention node, and what it becomes."""

    node: ir.Node
    latent: Latent | None = None
    donor: Layer | None = None  # the earlier layer whose cache this one reads
    #: By the operator's input name: the graph input, and the same cache after the step.
    caches: dict[str, tuple[ir.Value, ir.Value]] = field(default_factory=dict)
    cache_attributes: dict[str, Any] = field(default_factory=dict)

    @property
    def inputs(self) -> dict[str, ir.Value]:
        return {name: v for name, v in zip(GROUPED_INPUTS, self.node.inputs) if v is not None}

    @property
    def token_values(self) -> list[ir.Value]:
        """What the layer reads of each new token, the rotary angle aside."""
        inputs = self.inputs
        if self.latent or self.donor:
            return [inputs["query"], *(self.latent.parts if self.latent else ())]
        return [inputs[name] for name in ("query", "key", "value") if name in inputs]

    @property
    def dependencies(self) -> list[ir.Value]:
        names = (*_CARRIED, "position_ids", "k_scale", "v_scale")
        return [*self.token_values, *(v for name, v in self.inputs.items() if name in names)]


def require_pageable(node: ir.Node) -> None:
    inputs, attributes = Layer(node).inputs, node.attributes
    causal = attributes.get_int("causal", 1) and not any(node.inputs[len(GROUPED_INPUTS) :])
    if not causal and "attention_bias" in inputs:  # a mask without a name, causal or not
        raise Unproven(_BIASED)
    if not causal:
        raise Unproven("its attention is not causal, so it cannot be decoded from a cache")
    if attributes.get_int("qk_output", 0):
        raise Unproven("it outputs attention scores, which PagedAttention does not")
    if "past_key" not in inputs:
        raise Unproven("it has no KV cache; export it with one")


def require_no_bias(masks: MaskNamer, node: ir.Node) -> None:
    """A bias may hide padding, as stock nodes need it to, since packed tokens have none."""
    if (bias := Layer(node).inputs.get("attention_bias")) is not None:
        lead = masks.analysis.main.sizes.batch, node.attributes["num_heads"].as_int()
        seen, rest = masks.resolve([Term(bias, lead)], causal=True)
        if rest or seen.window not in (None, attribute(node, "local_window_size")):
            raise Unproven(_BIASED)


def describe_layer(
    analysis: ShapeAnalysis, node: ir.Node, earlier: Mapping[ir.Node, Layer]
) -> Layer:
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


def emit_layer(
    analysis: ShapeAnalysis,
    op: Builder,
    layer: Layer,
    prefix: str,
    cache: CacheFormat,
    batch: Mapping[str, ir.Value],
) -> ir.Value:
    """The new node's output, as (1, tokens, width). `batch` holds what all layers share."""
    dense, latent = layer.inputs, layer.latent
    attributes = {name: a.value for name, a in layer.node.attributes.items()}
    dtype, output = analysis.dtype(dense["query"]), layer.node.outputs[0]
    inputs = {**batch, **{name: dense[name] for name in _CARRIED if name in dense}}
    if not layer.donor:
        del inputs["kv_seqlens"]
    if "position_ids" in dense:
        axes = [3] * (len(analysis.main.shape(dense["position_ids"])) == 3)
        inputs["position_ids"] = op("Reshape", dense["position_ids"], [*axes, -1])
    if attributes.get("smooth_softmax") == 1:
        inputs.setdefault("head_sink", op.constant(np.zeros(attributes["num_heads"]), dtype))

    if latent:
        inputs.update(query=latent.query(op, dense["query"], dtype), key=latent.key(op))
        attributes.setdefault("scale", (latent.key_up_hdc.shape[1] + latent.positional) ** -0.5)
        attributes.update(kv_num_heads=1, kv_cache_layout="LATENT", v_head_size=latent.compressed)
        pasts = _latent_caches(layer, latent, prefix, dtype, cache)
    else:
        for name, value in zip(("query", "key", "value"), layer.token_values):
            inputs[name] = op("Reshape", value, [-1, analysis.main.shape(value)[-1]])
        pasts = {} if layer.donor else _separate_caches(analysis, layer, prefix, cache)
        for name in ("k_scale", "v_scale"):
            if name in dense:
                per_channel = attributes.get(f"{name[0]}_quant_type") == "PER_CHANNEL"
                shape = [attributes["kv_num_heads"], 1, -1] if per_channel else [1]
                inputs[name] = op("Reshape", dense[name], shape)
    inputs.update(pasts)
    if layer.donor:
        inputs.update({name: after for name, (_, after) in layer.donor.caches.items()})
    attributes.update((layer.donor or layer).cache_attributes)

    indices = {0, *(_CACHE_OUTPUTS[name] for name in pasts)}
    node = op.node(
        "PagedAttention",
        [inputs.get(name) for name in _PAGED_INPUTS],
        {name: value for name, value in attributes.items() if name not in _DENSE_ONLY},
        OURS,
        [index in indices for index in range(max(indices) + 1)],
    )
    layer.caches = {name: (v, node.outputs[_CACHE_OUTPUTS[name]]) for name, v in pasts.items()}
    result = latent.output(op, node.outputs[0], dtype) if latent else node.outputs[0]
    return op("Reshape", result, [1, -1, analysis.main.shape(output)[-1]])


def _separate_caches(
    analysis: ShapeAnalysis, layer: Layer, prefix: str, cache: CacheFormat
) -> dict[str, ir.Value]:
    dense, attributes = layer.inputs, layer.node.attributes
    heads = attributes["kv_num_heads"].as_int()
    value_size = analysis.main.shape(layer.node.outputs[0])[-1] // attributes["num_heads"].as_int()
    key_size = analysis.main.shape(dense["key"])[-1] // heads if "key" in dense else value_size
    if cache.quantization and "k_scale" in dense:
        raise Unproven("its cache is quantized already, so kv_cache cannot be chosen")
    pasts = {}
    for name, head_size in (("key", key_size), ("value", value_size)):
        dtype, side = analysis.dtype(dense[f"past_{name}"]), name[0]
        if dtype == ir.DataType.UINT8:
            head_size //= 2
            layer.cache_attributes[f"{side}_cache_dtype"] = "int4"
        rows, parameters = cache.tensors(f"{prefix}.{name}", dtype, heads, head_size)
        pasts[f"{name}_cache"] = rows
        if parameters is not None:
            pasts[f"{side}_group_params"] = parameters
        layer.cache_attributes.update(cache.attributes(side))
    return pasts


def _latent_caches(
    layer: Layer, latent: Latent, prefix: str, dtype: ir.DataType, cache: CacheFormat
) -> dict[str, ir.Value]:
    width = latent.compressed if cache.quantization else sum(latent.widths)
    rows, parameters = cache.tensors(f"{prefix}.key", dtype, 1, width)
    pasts = {"key_cache": rows}
    layer.cache_attributes.update(cache.attributes("k"))
    if parameters is not None:
        pasts["k_group_params"] = parameters
        if latent.positional:  # these suffer most from quantization, and are few
            pasts["rope_cache"] = cache.plain(f"{prefix}.key_rope", dtype, 1, latent.positional)
    return pasts
