"""Which inputs of a dense graph hold the tokens, and which their positions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ortops.passes.analysis.shapes import ShapeAnalysis
from ortops.passes.graph.flow import Unproven, operand


class TokenInputs(NamedTuple):
    tokens: ir.Value  # ids or embeddings
    positions: ir.Value | None
    features: list[ir.Value]  # further embeddings of each token, such as one for each layer


def take_defaults(graph: ir.Graph) -> dict[ir.Value, np.ndarray]:
    """Make optional embeddings required, so that they are packed and checked like the others."""
    defaults = {}
    for value in graph.inputs:
        shape, tensor = value.shape, value.const_value
        if tensor is not None and shape and len(shape) > 2 and all(map(shape.is_dynamic, (0, 1))):
            defaults[value], value.const_value = tensor.numpy(), None
            del graph.initializers[str(value.name)]
    return defaults


def classify_inputs(
    analysis: ShapeAnalysis, used: Sequence[ir.Value], derives_positions: bool
) -> TokenInputs:
    """`used` are the inputs that the graph reads outside its attention and its states."""
    for value in used:
        if value is analysis.interface.mask:
            raise Unproven("it uses the attention mask outside its attention")
        if "new" not in analysis.interface.axes.get(value, ()):
            raise Unproven(
                f"it carries state from token to token in '{value.name}', in a kind of layer "
                "that has no packed form, so packing would mix its sequences"
            )
    tokens = max(used, key=lambda value: _rank_as_tokens(analysis, value))
    features = [v for v in used if v is not tokens and analysis.dtype(v).is_floating_point()]
    others = [value for value in used if value is not tokens and value not in features]

    def is_position(value: ir.Value) -> bool:
        """An id that is embedded is a position if it says so, or if nothing else can be."""
        embedded = analysis.is_activation(value) and derives_positions
        return analysis.dtype(value).is_integer() and ("pos" in str(value.name) or not embedded)

    batched = all(analysis.interface.axes[value][:2] == ("batch", "new") for value in features)
    if len(others) > 1 or not batched or not all(map(is_position, others)):
        names = ", ".join(f"'{value.name}'" for value in (*others, *features))
        raise Unproven(f"a paged model takes only tokens and positions, and it has {names}")
    return TokenInputs(tokens, next(iter(others), None), features)


def _rank_as_tokens(analysis: ShapeAnalysis, value: ir.Value) -> tuple[bool, int, bool, int]:
    """Highest for plain embeddings, and then for ids that are embedded by a large table."""
    flow, rows = analysis.flow, 0
    for node in flow.nodes:
        index = operand(node, 1) if node.op_type.startswith("Gather") else None
        if index is not None and flow.sources(index) == flow.sources(value):
            rows = max(rows, (analysis.main.abstract(node.inputs[0] or index).shape or (0,))[0])
    embedded = analysis.is_activation(value) and "pos" not in str(value.name)
    floating = analysis.dtype(value).is_floating_point()
    return floating, -len(analysis.main.shape(value)), embedded, rows
