"""The pass that turns a model with GroupQueryAttention nodes into a paged one."""

from __future__ import annotations

import onnx_ir as ir

from ortops._model.interface import WINDOW
from ortops.passes.analysis.readings import readings
from ortops.passes.analysis.shapes import Dim, ShapeAnalysis
from ortops.passes.fallbacks import define_fallbacks
from ortops.passes.graph.builder import Builder
from ortops.passes.graph.flow import (
    OURS,
    Flow,
    Unproven,
    is_grouped_attention,
    redirect,
    remove_dead_code,
    scopes,
)
from ortops.passes.outcome import Outcome
from ortops.passes.paged.cache import CacheFormat
from ortops.passes.paged.emit import LayerEmitter
from ortops.passes.paged.inputs import take_defaults
from ortops.passes.paged.layer import Layer, describe_layers, require_pageable
from ortops.passes.paged.outputs import pack_output, token_outputs
from ortops.passes.paged.packing import Packing
from ortops.passes.paged.states import StateLayer, is_stateful, put_channels_last
from ortops.passes.paged.verify import require_same_packed, sample_dense


class PagedPass(ir.passes.InPlacePass):
    """Gives a model PagedAttention nodes, and packed tokens in place of a padded batch.

    It raises `Unproven` where packing could change a result, and the model is then unusable.
    """

    def __init__(self, cache: CacheFormat, last_token_logits: bool, outcome: Outcome) -> None:
        self.cache, self.last_token_logits, self.outcome = cache, last_token_logits, outcome

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        self.outcome.in_place, self.outcome.notes = True, []
        try:
            if all(node.op_type != "PagedAttention" for node in model.graph):
                self._convert(model)
            elif self.cache.quantization or self.cache.windowed or self.last_token_logits:
                raise Unproven("it is paged already, so its cache and logits cannot be chosen")
            else:
                self.outcome.notes.append("The model was paged already, and keeps its block size.")
        except Unproven as reason:
            raise Unproven(f"it cannot become a paged model: {reason}") from reason
        return ir.passes.PassResult(model, modified=True)

    def _convert(self, model: ir.Model) -> None:
        graph = model.graph
        put_channels_last(model)
        defaults = take_defaults(graph)
        analysis = _analyze(model)
        attention = describe_layers(analysis)
        states = [StateLayer.of(node) for node in graph if is_stateful(node)]
        layers: list[Layer | StateLayer] = [*attention, *states]
        outputs = token_outputs(analysis, {value for layer in layers for value in layer.presents})
        op = Builder(model)
        packing = Packing(analysis, op, [*(v for x in layers for v in x.dependencies), *outputs])
        sample = sample_dense(packing, layers, outputs)
        analysis.finish()

        replaced, emitter = packing.replacements(), LayerEmitter(packing, self.cache, attention)
        replaced |= {layer.node.outputs[0]: emitter.emit(layer) for layer in attention}
        replaced |= {x.node.outputs[0]: x.emit(analysis, op, packing.cumulative) for x in states}
        caches = [cache for layer in layers for cache in layer.caches.values()]
        _declare_packed_shapes(analysis)
        names = [value.name for value in outputs]
        graph.outputs.clear()
        for old, new in replaced.items():
            redirect(old, new)
        inputs = [*packing.inputs, *emitter.inputs, *(cache.past for cache in caches)]
        for value in analysis.flow.inputs:
            graph.inputs.remove(value)
        graph.inputs.extend(inputs)
        op.commit(graph)
        graph.sort()
        require_same_packed(packing, layers, replaced, outputs, sample)

        for index, (name, value) in enumerate(zip(names, outputs)):
            last_only = self.last_token_logits and index == 0
            graph.outputs.append(pack_output(packing, value, replaced.get(value, value), last_only))
            value.name, graph.outputs[-1].name = f"{name}/dense", name
        for past, present, name in caches:
            present.name, present.type, present.shape = name, past.type, past.shape
            graph.outputs.append(present)
        packing.restore_defaults(defaults)
        op.commit(graph)
        remove_dead_code(graph)
        define_fallbacks(model)
        model.opset_imports.setdefault(OURS, 1)
        model.metadata_props["ortops.logits"] = "last" if self.last_token_logits else "all"
        if emitter.window:
            model.metadata_props[WINDOW] = str(emitter.window)
        if any(layer.latent for layer in attention):
            self.outcome.notes.append(
                "The cache holds latents, with their up-projections absorbed."
            )


def _analyze(model: ir.Model) -> ShapeAnalysis:
    for graph, parents in scopes(model.graph):
        if parents and any(map(is_grouped_attention, graph)):
            raise Unproven("its attention is inside a branch; export a single graph with a cache")
    nodes = list(filter(is_grouped_attention, model.graph))
    if not nodes:
        raise Unproven("it has no GroupQueryAttention node")
    for node in nodes:
        require_pageable(node)
    flow, first = Flow(model, model.graph), Layer(nodes[0]).inputs
    value = first.get("value", first["query"])
    value = value if flow.sources(value) else first["past_value"]
    interfaces = readings(flow, first["query"], value, [first["seqlens_k"]])
    return ShapeAnalysis(flow, interfaces, [node.outputs[0] for node in nodes])


def _declare_packed_shapes(analysis: ShapeAnalysis) -> None:
    """Restate the declared shapes of the dense graph's values for one row of packed tokens."""

    def packed(dim: Dim) -> int | str | None:
        if set(dim.factors) <= {"batch"}:
            return dim.scale + dim.offset
        return "num_tokens" if (dim.scale, dim.offset) == (1, 0) and "new" in dim.factors else None

    for node in analysis.flow.nodes:
        for value in node.outputs:
            if value.shape is not None:
                dims = analysis.dims(value)
                value.shape = None if dims is None else ir.Shape(list(map(packed, dims)))
