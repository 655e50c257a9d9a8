"""The ONNX graph of one step of a model, with batch size and all lengths left open."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxscript.optimizer
import onnxscript.rewriter
import torch
from onnx_ir.passes import common
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ortops._errors import OrtopsError, one_line
from ortops._export.bfloat16 import widen_forbidden_nodes
from ortops._export.cache import TracedCache, grows, past_name
from ortops._export.decoder import (
    DEEPSTACK,
    TOKEN_TYPES,
    WHOLE_SEQUENCE,
    Decoder,
    Tensors,
    step_inputs,
    token_axis,
)
from ortops._export.experts import expert_forwards
from ortops._export.operators import Respellings, replaced
from ortops._export.repeats import expand_repeats, find_templates, marked_layers
from ortops._export.states import require_known_states, state_kernels
from ortops._export.weights import arrange_weights, weights_as_inputs
from ortops.passes.fallbacks import define_fallbacks
from ortops.passes.graph.builder import Builder
from ortops.passes.graph.flow import remove_dead_code

# Sizes that differ from each other and from 1, or the tracer ties them together.
_BATCH, _CACHED, _NEW = 3, 5, 4
_BRANCHES = "its Python code branches on its inputs' values, as a dynamic rotary scaling does"
# The fusion of RMS norms knows only the second spelling.
_RSQRT = onnxscript.rewriter.pattern.RewriteRule(
    lambda op, x: op.Pow(x, -0.5), lambda op, x: op.Reciprocal(op.Sqrt(x))
)


class _Step(torch.nn.Module):
    """The decoder with its cache as tensors, and ORT's operators in place of the model's."""

    def __init__(self, decoder: Decoder, inputs: Tensors) -> None:
        super().__init__()
        self.model, self._decoder = decoder.model, decoder
        self._experts = expert_forwards(self.model)
        with self._new_cache({}) as cache:
            decoder.run(step_inputs(inputs, 0, _CACHED), cache)
        self.past = {name: tensor.contiguous() for name, tensor in cache.read().items()}
        if not any(map(grows, self.past)):
            raise OrtopsError(
                f"its {self.model.config.model_type} layers keep no keys and values, "
                "so it is an encoder, or has a recurrent state that is not supported"
            )
        self.inputs = step_inputs(inputs, _CACHED, _CACHED + _NEW)
        with self._new_cache(self.past) as cache:
            self._calls = find_templates(self.model, cache, lambda: decoder.run(self.inputs, cache))

    def forward(self, inputs: list[torch.Tensor], past: list[torch.Tensor]) -> Any:
        with (
            self._new_cache(dict(zip(self.past, past))) as cache,
            replaced(marked_layers(self.model, cache, self._calls)),
            Respellings(),
        ):
            logits = self._decoder.run(dict(zip(self.inputs, inputs)), cache)
        return logits, *map(cache.read().get, self.past)

    @contextlib.contextmanager
    def _new_cache(self, past: Tensors) -> Iterator[TracedCache]:
        cache = TracedCache(self.model)
        cache.write(past)
        with replaced(self._experts | state_kernels(self.model, cache)):
            yield cache


def trace(decoder: Decoder) -> ir.Model:
    """The graph. Its weights are the torch model's own tensors, and no copies."""
    require_known_states(decoder.model)
    try:
        with torch.no_grad():
            step = _Step(decoder, decoder.sample(_BATCH, _CACHED + _NEW))
            model = _translate(step)
    except OrtopsError:
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        kind = decoder.model.config.model_type
        reason = _BRANCHES if isinstance(cause, GuardOnDataDependentSymNode) else one_line(cause)
        raise OrtopsError(f"torch cannot trace this {kind} model: {reason}") from error
    graph = model.graph
    # The stack traces on the nodes are larger than the graph and name local paths.
    common.ClearMetadataAndDocStringPass()(model)
    with weights_as_inputs(graph):
        onnxscript.optimizer.optimize(model)
        onnxscript.rewriter.rewrite(model, [_RSQRT])
    widen_forbidden_nodes(model)
    expand_repeats(graph)
    _make_optional(model, DEEPSTACK)
    remove_dead_code(graph)
    arrange_weights(graph)
    remove_dead_code(graph)
    for value in [v for v in graph.inputs if v.name in TOKEN_TYPES and not v.uses()]:
        graph.inputs.remove(value)
    common.RemoveUnusedOpsetsPass()(model)
    define_fallbacks(model)
    return common.NameFixPass()(model).model


def _translate(step: _Step) -> ir.Model:
    def open_axes(name: str) -> dict[int, str]:
        axis = token_axis(name, step.inputs[name])
        length = "total_sequence_length" if name in WHOLE_SEQUENCE else "sequence_length"
        return {axis - 1: "batch_size", axis: length}

    past_axes = [
        {0: "batch_size", 2: "past_sequence_length"} if grows(name) else {0: "batch_size"}
        for name in step.past
    ]
    program = torch.onnx.export(
        step.eval(),
        (list(step.inputs.values()), list(step.past.values())),
        dynamo=True,
        # ORT has bfloat16 kernels for the operators of opset 22 and later.
        opset_version=22 if step.model.dtype == torch.bfloat16 else 18,
        dynamic_shapes=(list(map(open_axes, step.inputs)), past_axes),
        input_names=[*step.inputs, *map(past_name, step.past)],
        output_names=["logits", *(f"present.{name}" for name in step.past)],
        optimize=False,
        verbose=False,
    )
    return program.model


def _make_optional(model: ir.Model, name: str) -> None:
    """Give an input with a row for each token a default of zeros, if the model has it."""
    graph = model.graph
    if (value := next((given for given in graph.inputs if given.name == name), None)) is None:
        return
    assert value.shape is not None and value.dtype is not None
    uses, op, tokens = value.uses(), Builder(model), graph.inputs[0]
    whole = op("Expand", value, op.vector(op.length(tokens, 0), op.length(tokens, 1), 1, 1))
    for node, index in uses:
        node.replace_input_with(index, whole)
    op.commit(graph)
    row = ir.Shape(value.shape[2:]).numpy()
    value.const_value = ir.Tensor(np.zeros((1, 1, *row), value.dtype.numpy()))
    graph.register_initializer(value)
