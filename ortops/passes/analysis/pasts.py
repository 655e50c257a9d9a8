"""Finds the inputs that are a KV cache, by the new tokens being appended to them."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from ortops.passes.graph.flow import OURS, RESHAPES, STOCK, Flow, attribute, operands, subgraphs

_PACKING = RESHAPES | {"Concat", "Transpose"}
_UNPACKING = frozenset({"Cast", "Gather", "Identity", "Split", "Squeeze", "Transpose"})
# The index of `past_key` in the operators that append to a cache themselves.
_FIRST_PAST = {
    (OURS, "GroupQueryAttention"): 3,
    (STOCK, "GroupQueryAttention"): 3,
    (STOCK, "MultiHeadAttention"): 6,
    ("", "Attention"): 4,
}


def rank(value: ir.Value) -> int:
    return len(value.shape or ())


def is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()


def find_pasts(flow: Flow, inputs: Sequence[ir.Value]) -> dict[ir.Value, int]:
    """The inputs that new tokens are appended to, each with its time axis."""
    known, pasts = {given for given in inputs if rank(given) >= 3}, {}
    inner = (node for outer in flow.nodes for g in subgraphs(outer) for node in g.all_nodes())
    for node in (*flow.nodes, *inner):
        if node.op_type == "Concat" and len(node.inputs) >= 2:
            past = uncast(cached_input(flow, node))
            if past in known and is_float(past):
                pasts[past] = attribute(node, "axis") % rank(past)
            elif (past := _unpacked_from(past)) in known and _is_returned(flow, node.outputs[0]):
                pasts[past] = (free_axes(past) or [rank(past) - 2])[-1]
        elif first := _FIRST_PAST.get((node.domain, node.op_type)):
            given = (uncast(value) for value in node.inputs[first : first + 2] if value)
            pasts.update({value: 2 for value in given if value in known})
    # Beside a cache that grows, a past of fixed length is the state of a convolution.
    growing = {v: axis for v, axis in pasts.items() if v.shape and v.shape.is_dynamic(axis)}
    return growing or pasts


def uncast(value: ir.Value) -> ir.Value:
    """The value before any casts. Models converted to fp16 often keep their fp32 inputs."""
    while (node := value.producer()) is not None and node.op_type in ("Cast", "Identity"):
        value = operands(node)[0]
    return value


def _unpacked_from(value: ir.Value) -> ir.Value:
    """The tensor that `value` is a rearranged part of, as when one input holds both K and V."""
    while (node := value.producer()) is not None and node.op_type in _UNPACKING:
        value = operands(node)[0]
    return value


def _is_returned(flow: Flow, value: ir.Value) -> bool:
    moves = (node for node in flow.readers[value] if node.op_type in _PACKING)
    return value.is_graph_output() or any(_is_returned(flow, node.outputs[0]) for node in moves)


def free_axes(value: ir.Value) -> list[int]:
    return [axis for axis, dim in enumerate(value.shape or ()) if not isinstance(dim, int)]


def appended(flow: Flow, concat: ir.Node) -> list[ir.Value]:
    """A Concat's inputs, less the empty constant that some caches start from."""

    def is_empty(value: ir.Value) -> bool:
        tensor = ir.convenience.get_const_tensor(value) if flow.is_constant(value) else None
        return tensor is not None and tensor.size == 0

    return [value for value in operands(concat) if not is_empty(value)]


def cached_input(flow: Flow, concat: ir.Node) -> ir.Value:
    """The first part of a Concat, seen through nodes that do nothing."""
    value = (appended(flow, concat) or operands(concat))[0]
    while (node := value.producer()) is not None:
        parts = appended(flow, node) if node.op_type in ("Concat", "Identity", "Cast") else []
        if len(parts) != 1 or (node.op_type == "Cast" and attribute(node, "to") != parts[0].dtype):
            break
        value = parts[0]
    return value
