"""Shape rules for ONNX Runtime's own operators, which the onnx package has no schemas for.

A rule gives the leading outputs of a node, from its inputs by index and its attributes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from ortops.passes.analysis.value import UNKNOWN, AbstractValue

Inputs = dict[int, AbstractValue]
Attributes = dict[str, Any]
Rule = Callable[[Inputs, Attributes], list[AbstractValue]]

# The inputs that make GroupQueryAttention and PagedAttention read-only both have this index.
READ_ONLY = 19


def _with_width(like: AbstractValue, width: int) -> AbstractValue:
    return AbstractValue(like.dtype, (*(like.shape or ())[:-1], width))


def _width(abstract: AbstractValue) -> int:
    return abstract.shape[-1] if abstract.shape else 0


def _like(*indices: int | None) -> Rule:
    """The rule of a node whose outputs have the types and shapes of these inputs."""
    return lambda inputs, _: [
        UNKNOWN if index is None else inputs.get(index, UNKNOWN)._replace(data=None)
        for index in indices
    ]


def _embedding(inputs: Inputs, _: Attributes) -> list[AbstractValue]:
    ids, table = inputs[0].shape or (), inputs[2]
    hidden = AbstractValue(table.dtype, (*ids, _width(table)))
    return [hidden, AbstractValue(ir.DataType.INT32, ids[:1]), hidden]


def _quantized_gather(inputs: Inputs, attributes: Attributes) -> list[AbstractValue]:
    table, indices, scales = inputs[0], inputs[1], inputs[2]
    if indices.shape is None or attributes.get("gather_axis", 0) != 0:
        return []
    packing = 8 // attributes.get("bits", 4) if table.dtype == ir.DataType.UINT8 else 1
    return [AbstractValue(scales.dtype, (*indices.shape, _width(table) * packing))]


def _fused_product(inputs: Inputs, attributes: Attributes) -> list[AbstractValue]:
    a, b = inputs[0].shape or (), inputs[1].shape or ()
    if min(len(a), len(b)) < 2 or attributes.get("transBatchA") or attributes.get("transBatchB"):
        return []
    rows, depth = a[-2:][:: -1 if attributes.get("transA") else 1]
    inner, columns = b[-2:][:: -1 if attributes.get("transB") else 1]
    if depth != inner or any(1 != x != y != 1 for x, y in zip(a[-3::-1], b[-3::-1])):
        return []
    return [AbstractValue(inputs[0].dtype, (*np.broadcast_shapes(a[:-2], b[:-2]), rows, columns))]


def _grouped_attention(inputs: Inputs, attributes: Attributes) -> list[AbstractValue]:
    heads, kv_heads = attributes["num_heads"], attributes["kv_num_heads"]
    if attributes.get("v_head_size"):
        head_size = attributes["v_head_size"]
    elif 2 in inputs:
        head_size = _width(inputs[2]) // kv_heads
    elif READ_ONLY in inputs and len(inputs[0].shape or ()) == 3:
        head_size = _width(inputs[4])
    else:
        packed = 1 not in inputs and READ_ONLY not in inputs
        slots = heads * (1 + attributes.get("gated_query", 0)) + 2 * kv_heads * packed
        head_size = _width(inputs[0]) // slots
    return [_with_width(inputs[0], heads * head_size)]


def _multi_head_attention(inputs: Inputs, attributes: Attributes) -> list[AbstractValue]:
    query, heads = inputs[0], attributes["num_heads"]
    assert query.shape is not None
    if len(query.shape) == 5:  # Q, K and V packed
        return [AbstractValue(query.dtype, (*query.shape[:2], heads * query.shape[4]))]
    if 2 not in inputs:
        return [query._replace(data=None)]
    if (value := inputs[2].shape) is None:
        return []
    keys, size = (value[1], value[2] // heads) if len(value) == 3 else value[2:]
    keys += (inputs.get(6, UNKNOWN).shape or (0, 0, 0))[2]
    presents = [(query.shape[0], heads, keys, d) for d in (query.shape[2] // heads, size)]
    return [_with_width(query, heads * size), *(AbstractValue(query.dtype, p) for p in presents)]


RULES: dict[str, Rule] = {
    **dict.fromkeys(("BiasGelu", "FastGelu", "Gelu", "QuickGelu", "MoE", "QMoE"), _like(0)),
    **dict.fromkeys(("LayerNormalization", "SimplifiedLayerNormalization"), _like(0)),
    **dict.fromkeys(("BiasAdd", "GroupNorm", "RotaryEmbedding"), _like(0)),
    **dict.fromkeys(("GroupQueryAttention", "PagedAttention"), _grouped_attention),
    "CausalConvWithState": _like(0, 3),
    "EmbedLayerNormalization": _embedding,
    "FusedMatMul": _fused_product,
    "GatedDeltaNet": _like(2, 6),
    "GatherBlockQuantized": _quantized_gather,
    "GroupedMatMul": lambda inputs, _: [_with_width(inputs[0], (inputs[2].shape or (0, 0))[1])],
    "MatMulNBits": lambda inputs, attributes: [_with_width(inputs[0], attributes["N"])],
    "MultiHeadAttention": _multi_head_attention,
    "SkipLayerNormalization": _like(0, None, None, 0),
    "SkipSimplifiedLayerNormalization": _like(0, None, None, 0),
    "VarlenCausalConvWithState": _like(0, 4),
}
