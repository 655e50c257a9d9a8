"""Runs short convolutions and gated delta layers on packed tokens.

Their states keep their names and shapes: a row for each sequence of the step, in its order.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from ortops.passes.analysis.shapes import ShapeAnalysis
from ortops.passes.fallbacks import FALLBACK
from ortops.passes.graph.builder import Builder
from ortops.passes.graph.flow import STOCK, Unproven, attribute, operand, redirect
from ortops.passes.paged.cache import CacheTensor

_CONVOLUTION, _DELTA_RULE = "CausalConvWithState", "GatedDeltaNet"
_STATE_INPUT = {_CONVOLUTION: 3, _DELTA_RULE: 6}
_TOKEN_INPUTS = {_CONVOLUTION: (0,), _DELTA_RULE: (0, 1, 2, 4, 5)}
_CUMULATIVE_INPUT = 3  # of GatedDeltaNet
_PLAIN_CONVOLUTION = {"ndim": 1, "dilation": 1, "channels_last": 0, "state_window": 0}


def is_stateful(node: ir.Node) -> bool:
    return node.domain == STOCK and node.op_type in _STATE_INPUT


@dataclass
class StateLayer:
    """A node that carries a state from token to token, and what it becomes."""

    node: ir.Node
    past: ir.Value
    caches: dict[str, CacheTensor] = field(default_factory=dict)

    @classmethod
    def of(cls, node: ir.Node) -> StateLayer:
        past, presents = operand(node, _STATE_INPUT[node.op_type]), node.outputs[1:]
        if not (past and past.is_graph_input() and presents and presents[0].is_graph_output()):
            raise Unproven(f"the state of {node.op_type} '{node.name}' is no input and output")
        return cls(node, past)

    @property
    def presents(self) -> list[ir.Value]:
        return [self.node.outputs[1]]

    @property
    def token_values(self) -> list[ir.Value]:
        given = (operand(self.node, index) for index in _TOKEN_INPUTS[self.node.op_type])
        return [value for value in given if value is not None]

    @property
    def dependencies(self) -> list[ir.Value]:
        return [value for value in self.node.inputs if value and value is not self.past]

    def emit(self, analysis: ShapeAnalysis, op: Builder, cumulative: ir.Value) -> ir.Value:
        """The new node's output, as (1, tokens, ...)."""
        node, shape = self.node, analysis.main.shape
        inputs = [
            op("Reshape", x, [-1, *shape(x)[2:]]) if x and x in self.token_values else x
            for x in node.inputs
        ]
        if node.op_type == _CONVOLUTION:
            x, weight, bias, past = inputs
            bias = bias or op.constant(np.zeros(shape(self.past)[1]), analysis.dtype(self.past))
            inputs = [x, weight, cumulative, bias, past]
            attributes = {"activation": attribute(node, "activation", "none")}
            kind, domain = "VarlenCausalConvWithState", FALLBACK
        else:
            inputs[_CUMULATIVE_INPUT] = cumulative
            attributes = {name: given.value for name, given in node.attributes.items()}
            kind, domain = _DELTA_RULE, STOCK
        output, present = op.node(kind, inputs, attributes, domain, (True, True)).outputs
        self.caches["state"] = CacheTensor(self.past, present, str(node.outputs[1].name))
        return op("Reshape", output, [1, -1, *shape(node.outputs[0])[2:]])


def put_channels_last(model: ir.Model) -> None:
    """Let convolutions read (batch, tokens, channels), as the other layers do.

    ORT cancels these transposes against the model's own when it loads the graph.
    """
    op = Builder(model)
    for node in [n for n in model.graph if is_stateful(n) and n.op_type == _CONVOLUTION]:
        for name, given in node.attributes.items():
            if name != "activation" and given.value != _PLAIN_CONVOLUTION.get(name):
                raise Unproven(f"its convolution '{node.name}' has {name} = {given.value}")
        output = node.outputs[0]
        node.replace_input_with(0, op("Transpose", node.inputs[0], perm=[0, 2, 1]))
        restore = op.node("Transpose", [output], {"perm": [0, 2, 1]})
        redirect(output, restore.outputs[0])
        restore.replace_input_with(0, output)  # it was redirected too
        output.shape = None
    op.commit(model.graph)
    model.graph.sort()
