"""Turns each GroupQueryAttention node into a PagedAttention node with caches of its own."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ortops._model.interface import WINDOWED_TABLE, present_name
from ortops.passes.analysis.pasts import uncast
from ortops.passes.attention.extent import INT32
from ortops.passes.graph.flow import OURS, Unproven
from ortops.passes.paged.cache import CacheFormat, CacheTensor
from ortops.passes.paged.layer import CARRIED, Layer
from ortops.passes.paged.mla import Latent
from ortops.passes.paged.packing import Packing

_PAGED_INPUTS = (
    *("query", "key", "value", "key_cache", "value_cache"),
    *("cumulative_sequence_length", "past_seqlens", "block_table", "cos_cache", "sin_cache"),
    *("slot_mapping", "head_sink", "q_norm_weight", "k_norm_weight", "k_scale", "v_scale"),
    *("attention_metadata", "position_ids", "bidirectional_spans", "kv_seqlens"),
    *("k_group_params", "v_group_params", "q_scale", "out_scale", "rope_cache"),
)
_CACHE_OUTPUTS = {
    "key_cache": 1,
    "value_cache": 2,
    "k_group_params": 4,
    "v_group_params": 5,
    "rope_cache": 6,
}
_DENSE_ONLY = (
    "causal",
    "kv_cache_bit_width",
    "qk_output",
    "sliding_window_cache",
    "smooth_softmax",
)


class LayerEmitter:
    def __init__(self, packing: Packing, cache: CacheFormat, layers: Sequence[Layer]) -> None:
        self.packing, self.analysis, self.op = packing, packing.analysis, packing.op
        self._cache, self._layers = cache, layers
        # Blocks behind a window can be reused only if every layer that reads them has one.
        read_whole = {layer.donor or layer for layer in layers if not layer.window}
        self._windowed = {x for x in layers if cache.windowed and (x.donor or x) not in read_whole}
        #: The widest window of the layers in the windowed pool, or 0.
        self.window = max((layer.window or 0 for layer in self._windowed), default=0)
        self._windowed_table = ir.val(WINDOWED_TABLE, INT32, packing.block_table.shape)
        self._spans = ir.val("bidirectional_spans", INT32, ["batch_size", "max_num_spans", 2])

    @property
    def inputs(self) -> list[ir.Value]:
        """The graph inputs that only some models have, once their layers are emitted."""
        return [value for value in (self._windowed_table, self._spans) if value.uses()]

    def emit(self, layer: Layer) -> ir.Value:
        """The new node's output, as (1, tokens, width)."""
        op, shape, dense, latent = self.op, self.analysis.main.shape, layer.inputs, layer.latent
        attributes = {name: given.value for name, given in layer.node.attributes.items()}
        dtype, inputs = self.analysis.dtype(dense["query"]), self._shared_inputs(layer)
        if attributes.get("smooth_softmax") == 1:
            inputs.setdefault("head_sink", op.constant(np.zeros(attributes["num_heads"]), dtype))

        cache = replace(self._cache, windowed=layer in self._windowed)
        if latent:
            inputs.update(query=latent.query(op, dense["query"], dtype), key=latent.key(op))
            attributes.setdefault("scale", (latent.key_up_hdc.shape[1] + latent.positional) ** -0.5)
            attributes.update(kv_num_heads=1, kv_cache_layout="LATENT")
            attributes["v_head_size"] = latent.compressed
            pasts = self._latent_caches(layer, latent, dtype, cache)
        else:
            for name, value in zip(("query", "key", "value"), layer.token_values):
                inputs[name] = op("Reshape", value, [-1, shape(value)[-1]])
            pasts = {} if layer.donor else self._separate_caches(layer, cache)
        inputs.update(pasts)
        attributes.update((layer.donor or layer).cache_attributes)

        indices = {0, *(_CACHE_OUTPUTS[name] for name in pasts)}
        results = op.node(
            "PagedAttention",
            [inputs.get(name) for name in _PAGED_INPUTS],
            {name: value for name, value in attributes.items() if name not in _DENSE_ONLY},
            OURS,
            [index in indices for index in range(max(indices) + 1)],
        ).outputs
        for name, past in pasts.items():
            present = results[_CACHE_OUTPUTS[name]]
            layer.caches[name] = CacheTensor(past, present, present_name(str(past.name)))
        result = latent.output(op, results[0], dtype) if latent else results[0]
        return op("Reshape", result, [1, -1, shape(layer.node.outputs[0])[-1]])

    def _shared_inputs(self, layer: Layer) -> dict[str, ir.Value]:
        """The node's inputs, but for its tokens and the caches that it writes."""
        op, packing, dense = self.op, self.packing, layer.inputs
        inputs = {
            "cumulative_sequence_length": packing.cumulative,
            "past_seqlens": packing.past,
            "block_table": self._windowed_table if layer in self._windowed else packing.block_table,
            "attention_metadata": packing.metadata,
            **{name: dense[name] for name in CARRIED if name in dense},
        }
        if layer.spans:
            inputs["bidirectional_spans"] = self._spans
        if layer.donor:
            inputs["kv_seqlens"] = packing.totals
            inputs.update({name: cache.present for name, cache in layer.donor.caches.items()})
        if ids := dense.get("position_ids"):
            axes = [3] * (len(self.analysis.main.shape(ids)) == 3)
            inputs["position_ids"] = op("Reshape", ids, [*axes, -1])
        attributes = layer.node.attributes
        for side in "kv":
            if scale := dense.get(f"{side}_scale"):
                per_channel = attributes.get_string(f"{side}_quant_type") == "PER_CHANNEL"
                shape = [attributes["kv_num_heads"].as_int(), 1, -1] if per_channel else [1]
                inputs[f"{side}_scale"] = op("Reshape", scale, shape)
        return inputs

    def _prefix(self, layer: Layer) -> str:
        """Caches keep their numbers, which in a hybrid skip the other kinds of layer."""
        past = str(uncast(layer.inputs["past_key"]).name)
        named = re.fullmatch(r"(past_key_values\.\d+)\.key", past)
        return named[1] if named else f"past_key_values.{self._layers.index(layer)}"

    def _separate_caches(self, layer: Layer, cache: CacheFormat) -> dict[str, ir.Value]:
        dense, attributes, shape = layer.inputs, layer.node.attributes, self.analysis.main.shape
        heads = attributes["kv_num_heads"].as_int()
        value_size = shape(layer.node.outputs[0])[-1] // attributes["num_heads"].as_int()
        key_size = shape(dense["key"])[-1] // heads if "key" in dense else value_size
        if cache.quantization and "k_scale" in dense:
            raise Unproven("its cache is quantized already, so kv_cache cannot be chosen")
        pasts = {}
        for name, head_size in (("key", key_size), ("value", value_size)):
            dtype, side = self.analysis.dtype(dense[f"past_{name}"]), name[0]
            if dtype == ir.DataType.UINT8:
                head_size //= 2
                layer.cache_attributes[f"{side}_cache_dtype"] = "int4"
            rows, parameters = cache.tensors(
                f"{self._prefix(layer)}.{name}", dtype, heads, head_size
            )
            pasts[f"{name}_cache"] = rows
            if parameters is not None:
                pasts[f"{side}_group_params"] = parameters
            layer.cache_attributes.update(cache.attributes(side))
        return pasts

    def _latent_caches(
        self, layer: Layer, latent: Latent, dtype: ir.DataType, cache: CacheFormat
    ) -> dict[str, ir.Value]:
        name = f"{self._prefix(layer)}.key"
        width = latent.compressed if cache.quantization else sum(latent.widths)
        rows, parameters = cache.tensors(name, dtype, 1, width)
        pasts = {"key_cache": rows}
        layer.cache_attributes.update(cache.attributes("k"))
        if parameters is not None:
            pasts["k_group_params"] = parameters
            if latent.positional:  # these suffer most from quantization, and are few
                pasts["rope_cache"] = cache.plain(f"{name}_rope", dtype, 1, latent.positional)
        return pasts
