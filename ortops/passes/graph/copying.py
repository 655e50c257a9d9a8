"""Copies a stretch of a graph onto other inputs."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from ortops.passes.graph.flow import reads, subgraphs


def copy_dependents(nodes: Iterable[ir.Node], values: dict[ir.Value, ir.Value]) -> list[ir.Node]:
    """Unnamed copies of those `nodes`, given in order, that depend on a key of `values`.

    The copies read its values instead, and `values` gains their outputs.
    """
    copies = []
    for node in nodes:
        if not values.keys().isdisjoint(reads(node)):
            copies.append(copy := _copy(node))
            inner = (child for graph in subgraphs(copy) for child in graph.all_nodes())
            for reader in (copy, *inner):
                for index, value in enumerate(reader.inputs):
                    if value is not None and value in values:
                        reader.replace_input_with(index, values[value])
            values.update(zip(node.outputs, copy.outputs))
    return copies


def _copy(node: ir.Node) -> ir.Node:
    attributes = [
        ir.AttrGraph(attribute.name, attribute.value.clone(allow_outer_scope_values=True))
        if attribute.type == ir.AttributeType.GRAPH
        else attribute
        for attribute in node.attributes.values()
    ]
    outputs = [ir.Value(type=value.type, shape=value.shape) for value in node.outputs]
    return ir.Node(node.domain, node.op_type, node.inputs, attributes, outputs=outputs)
