"""The pass that turns a model with GroupQueryAttention nodes into a paged one."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from ortops.passes.analysis.interface import readings
from ortops.passes.analysis.shapes import Dim, ShapeAnalysis
from ortops.passes.attention.masks import MaskNamer
from ortops.passes.attention.step import INT32
from ortops.passes.graph.builder import Builder
from ortops.passes.graph.flow import (
    OURS,
    PROJECTIONS,
    RESHAPES,
    Flow,
    Unproven,
    contents_read,
    is_grouped_attention,
    redirect,
    remove_dead_code,
    scopes,
)
from ortops.passes.outcome import Outcome
from ortops.passes.paged.cache import CacheFormat
from ortops.passes.paged.layer import (
    Layer,
    describe_layer,
    emit_layer,
    require_no_bias,
    require_pageable,
)
from ortops.passes.paged.packing import Packing
from ortops.passes.paged.verify import require_same_packed, sample_dense

_TOKEN_AXES = (Dim(1, ("batch",), 0), Dim(1, ("new",), 0))
_ELEMENTWISE = frozenset({"Add", "Cast", "Div", "Identity", "Mul", "Sub", "Tanh"})


class PagedPass(ir.passes.InPlacePass):
    def __init__(self, cache: CacheFormat, last_token_logits: bool, outcome: Outcome) -> None:
        self.cache, self.last_token_logits, self.outcome = cache, last_token_logits, outcome

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        try:
            self.outcome.notes = convert_to_paged(model, self.cache, self.last_token_logits)
        except Unproven as reason:
            raise Unproven(f"it cannot become a paged model: {reason}") from reason
        self.outcome.in_place = True
        return ir.passes.PassResult(model, modified=True)


def convert_to_paged(model: ir.Model, cache: CacheFormat, last_token_logits: bool) -> list[str]:
    """Convert the model, and return notes for the report. On failure the model is spoilt."""
    graph = model.graph
    if any(node.op_type == "PagedAttention" for node in graph):
        if cache.quantization or last_token_logits:
            raise Unproven("it is paged already, so its cache and logits cannot be chosen")
        return ["The model was paged already, and keeps its block size."]
    analysis, layers = _describe(model)
    outputs = _token_outputs(analysis, layers)
    op = Builder(model)
    packing = Packing(
        analysis, op, [*(v for layer in layers for v in layer.dependencies), *outputs]
    )
    sample = sample_dense(analysis, packing, layers, outputs)
    analysis.finish()

    batch = {
        "cumulative_sequence_length": packing.cumulative,
        "past_seqlens": packing.past,
        "block_table": packing.block_table,
        "attention_metadata": packing.metadata,
        "kv_seqlens": op("Add", packing.past, op("Sub", packing.ends, packing.starts)),
    }
    replaced = packing.replacements()
    for index, layer in enumerate(layers):
        prefix = f"past_key_values.{index}"
        replaced[layer.node.outputs[0]] = emit_layer(analysis, op, layer, prefix, cache, batch)
    _declare_packed_shapes(analysis)
    names = [value.name for value in outputs]
    dense_inputs = list(analysis.flow.inputs)
    graph.outputs.clear()
    for old, new in replaced.items():
        redirect(old, new)
    _replace_inputs(graph, dense_inputs, packing, layers)
    op.commit(graph)
    graph.sort()
    require_same_packed(model, packing, layers, replaced, outputs, sample)

    for index, (name, value) in enumerate(zip(names, outputs)):
        last_only = last_token_logits and index == 0
        result = _pack_output(analysis, op, packing, value, replaced.get(value, value), last_only)
        value.name = f"{name}/dense"
        result.name = name
        graph.outputs.append(result)
    for layer in layers:
        for past, present in layer.caches.values():
            present.name = str(past.name).replace("past_key_values", "present")
            present.type, present.shape = past.type, past.shape
            graph.outputs.append(present)
    op.commit(graph)
    remove_dead_code(graph)
    model.opset_imports.setdefault(OURS, 1)
    model.metadata_props["ortops.logits"] = "last" if last_token_logits else "all"
    latent = any(layer.latent for layer in layers)
    return ["The cache holds latents, with their up-projections absorbed."] * latent


def _describe(model: ir.Model) -> tuple[ShapeAnalysis, list[Layer]]:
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
    analysis = ShapeAnalysis(flow, interfaces, [node.outputs[0] for node in nodes])
    layers: dict[ir.Node, Layer] = {}
    masks = MaskNamer(analysis)
    for node in nodes:
        analysis.require_shape(node.outputs[0])
        require_no_bias(masks, node)
        layers[node] = describe_layer(analysis, node, layers)
    return analysis, list(layers.values())


def _token_outputs(analysis: ShapeAnalysis, layers: Sequence[Layer]) -> list[ir.Value]:
    """The graph's outputs other than its caches, logits first."""
    caches = {value for layer in layers for value in layer.node.outputs[1:]}
    caches.update(value for layer in layers if layer.latent for value in layer.latent.presents)

    def is_cache(value: ir.Value) -> bool:
        node = value.producer()
        copied = contents_read(node)[:1] if node and node.op_type in RESHAPES else []
        return value in caches or any(map(is_cache, copied))

    outputs = [value for value in analysis.flow.graph.outputs if not is_cache(value)]
    for value in outputs:
        analysis.require_shape(value)
        dims = analysis.dims(value) or ()
        if dims[:2] != _TOKEN_AXES or any(dim.factors for dim in dims[2:]):
            raise Unproven(
                f"its output '{value.name}' does not have a row for each token; if it is the state "
                "of a convolution or a recurrent layer, packing would mix its sequences"
            )
    return sorted(outputs, key=lambda value: value.name != "logits")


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


def _replace_inputs(
    graph: ir.Graph, dense: Sequence[ir.Value], packing: Packing, layers: Sequence[Layer]
) -> None:
    for value in dense:
        graph.inputs.remove(value)
    graph.inputs.extend(packing.inputs)
    graph.inputs.extend(past for layer in layers for past, _ in layer.caches.values())


def _pack_output(
    analysis: ShapeAnalysis,
    op: Builder,
    packing: Packing,
    dense: ir.Value,
    value: ir.Value,
    last_only: bool,
) -> ir.Value:
    """An output without its batch axis, and with `last_only` for each sequence's last token."""
    if last_only:
        last = op("Sub", packing.ends, op.constant(1, INT32))
        if (head := _head(analysis, dense)) is None:
            value = op("Gather", value, last, axis=1)
        else:
            head.replace_input_with(0, op("Gather", head.inputs[0], last, axis=1))
    rest = analysis.main.shape(dense)[2:]
    result = op.node("Reshape", [value, [-1, *rest]], {}).outputs[0]
    result.dtype = analysis.dtype(dense)
    result.shape = ir.Shape(["batch_size" if last_only else "num_tokens", *rest])
    return result


def _head(analysis: ShapeAnalysis, logits: ir.Value) -> ir.Node | None:
    """The projection onto the vocabulary, if only arithmetic that nothing else reads follows it."""
    value, passed = logits, []
    while (node := value.producer()) and len(analysis.flow.readers[value]) == (value is not logits):
        passed.append(value)
        varying = [v for v in contents_read(node) if not analysis.flow.is_constant(v)]
        if len(varying) != 1 or (value is not logits and value.is_graph_output()):
            break
        if node.op_type in PROJECTIONS and varying[0] is node.inputs[0]:
            for shortened in passed:
                shortened.shape = None
            return node
        if node.op_type not in _ELEMENTWISE:
            break
        value = varying[0]
    return None
