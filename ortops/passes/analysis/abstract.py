"""Shape propagation at concrete sizes. Only shape arithmetic is really computed."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from ortops.passes.analysis.evaluator import IR_VERSION, Kernel, run, widen
from ortops.passes.graph.flow import Unproven

SMALL = 64
Shape = tuple[int, ...]


class AbstractValue(NamedTuple):
    """What is known of a tensor without running the model. Small ones carry their elements."""

    dtype: ir.DataType = ir.DataType.UNDEFINED
    shape: Shape | None = None
    data: bytes | None = None

    @classmethod
    def of(cls, array: np.ndarray, dtype: ir.DataType = ir.DataType.INT64) -> AbstractValue:
        return cls(dtype, array.shape, array.astype(widen(dtype).numpy()).tobytes())

    def array(self) -> np.ndarray:
        assert self.data is not None and self.shape is not None
        return np.frombuffer(self.data, widen(self.dtype).numpy()).reshape(self.shape)


UNKNOWN = AbstractValue()


def infer_outputs(kernel: Kernel, inputs: Sequence[AbstractValue]) -> list[AbstractValue]:
    """What is known of each output that the node has, given the same of its inputs."""
    count = sum(kernel.outputs)
    named = dict(zip((i for i, present in enumerate(kernel.inputs) if present), inputs))
    attributes = {a.name: onnx.helper.get_attribute_value(a) for a in kernel.proto().attribute}
    if kernel.op_type in ("Shape", "Size"):
        if (shape := inputs[0].shape) is None:
            return [AbstractValue(ir.DataType.INT64)]
        shape = shape[attributes.get("start") : attributes.get("end")]
        return [
            AbstractValue.of(np.array(shape if kernel.op_type == "Shape" else math.prod(shape)))
        ]
    if _schema(kernel) is None:
        rule = _CONTRIB_RULES.get(kernel.op_type)
        if rule is None or inputs[0].shape is None:
            return [UNKNOWN] * count
        results = [*rule(named, attributes), *[UNKNOWN] * len(kernel.outputs)]
        return [result for result, present in zip(results, kernel.outputs) if present]
    outputs = _infer(kernel, named) or [UNKNOWN] * count
    given, made = inputs[0].shape if inputs else None, outputs[0].shape
    if kernel.op_type == "Reshape" and given and made and math.prod(given) != math.prod(made):
        return [AbstractValue(outputs[0].dtype)]
    needed = inputs[:1] if kernel.op_type == "CastLike" else inputs
    random = "Random" in kernel.op_type or kernel.op_type in ("Bernoulli", "Multinomial")
    if random or any(s.data is None for s in needed) or not all(map(_worth_computing, outputs)):
        return outputs
    if kernel.op_type == "CastLike":
        return [AbstractValue.of(inputs[0].array(), outputs[0].dtype)]
    try:
        arrays = run(kernel, [abstract.array() for abstract in inputs])
    except Unproven:
        return outputs
    return [AbstractValue.of(array, abstract.dtype) for array, abstract in zip(arrays, outputs)]


def _worth_computing(abstract: AbstractValue) -> bool:
    """Sizes are sometimes read off a vector of positions, so those are kept at any length."""
    if abstract.shape is None:
        return False
    positions = len(abstract.shape) == 1 and abstract.dtype.is_integer()
    return positions or math.prod(abstract.shape) <= SMALL


@functools.cache
def _schema(kernel: Kernel) -> onnx.defs.OpSchema | None:
    try:
        schema = onnx.defs.get_schema(kernel.op_type, kernel.opset, kernel.domain)
        # Some operators gained their shape rule in a later opset.
        infers = schema.has_type_and_shape_inference_function
        return schema if infers else onnx.defs.get_schema(kernel.op_type, kernel.domain)
    except onnx.defs.SchemaError:
        return None


def _infer(kernel: Kernel, inputs: dict[int, AbstractValue]) -> list[AbstractValue] | None:
    schema, node = _schema(kernel), kernel.proto()
    if schema is None or any(s.dtype == ir.DataType.UNDEFINED for s in inputs.values()):
        return None
    types = {
        f"in{i}": onnx.helper.make_tensor_type_proto(abstract.dtype.value, abstract.shape)
        for i, abstract in inputs.items()
    }
    data = {
        f"in{i}": onnx.numpy_helper.from_array(abstract.array())
        for i, abstract in inputs.items()
        if abstract.data is not None and len(abstract.data) <= 8 * SMALL
    }
    opsets = [onnx.helper.make_opsetid(kernel.domain, kernel.opset)]
    try:
        found = onnx.shape_inference.infer_node_outputs(
            schema, node, types, data, opset_imports=opsets, ir_version=IR_VERSION
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return None
    return [_from_type(found.get(name, onnx.TypeProto())) for name in node.output if name]


def _from_type(proto: onnx.TypeProto) -> AbstractValue:
    tensor = proto.tensor_type
    known = tensor.HasField("shape") and all(d.HasField("dim_value") for d in tensor.shape.dim)
    shape = tuple(dim.dim_value for dim in tensor.shape.dim) if known else None
    return AbstractValue(ir.DataType(tensor.elem_type), shape)


# ONNX Runtime's own operators, which the onnx package has no schemas for.

_Inputs = dict[int, AbstractValue]
_Attributes = dict[str, Any]
_KV_SEQLENS = 19  # the input that makes PagedAttention read-only


def _with_width(like: AbstractValue, width: int) -> AbstractValue:
    return AbstractValue(like.dtype, (*(like.shape or ())[:-1], width))


def _width(abstract: AbstractValue) -> int:
    return abstract.shape[-1] if abstract.shape else 0


def _like_first(inputs: _Inputs, _: _Attributes) -> list[AbstractValue]:
    return [inputs[0]._replace(data=None)]


def _skip_norm(inputs: _Inputs, attributes: _Attributes) -> list[AbstractValue]:
    (same,) = _like_first(inputs, attributes)
    return [same, UNKNOWN, UNKNOWN, same]


def _quantized_gather(inputs: _Inputs, attributes: _Attributes) -> list[AbstractValue]:
    table, indices, scales = inputs[0], inputs[1], inputs[2]
    if indices.shape is None or attributes.get("gather_axis", 0) != 0:
        return []
    packing = 8 // attributes.get("bits", 4) if table.dtype == ir.DataType.UINT8 else 1
    return [AbstractValue(scales.dtype, (*indices.shape, _width(table) * packing))]


def _fused_product(inputs: _Inputs, attributes: _Attributes) -> list[AbstractValue]:
    if attributes.get("transBatchA") or attributes.get("transBatchB"):
        return []
    factors = {}
    for index, flag in enumerate(("transA", "transB")):
        dtype, shape, _ = inputs[index]
        if shape and attributes.get(flag):
            shape = (*shape[:-2], *shape[:-3:-1])
        factors[index] = AbstractValue(dtype, shape)
    return _infer(Kernel("MatMul", "", 13, (), (True, True), (True,)), factors) or []


def _attention(inputs: _Inputs, attributes: _Attributes) -> list[AbstractValue]:
    heads, kv_heads = attributes["num_heads"], attributes["kv_num_heads"]
    if attributes.get("v_head_size"):
        head_size = attributes["v_head_size"]
    elif 2 in inputs:
        head_size = _width(inputs[2]) // kv_heads
    else:
        packed = 1 not in inputs and _KV_SEQLENS not in inputs
        slots = heads * (1 + attributes.get("gated_query", 0)) + 2 * kv_heads * packed
        head_size = _width(inputs[0]) // slots
    return [_with_width(inputs[0], heads * head_size)]


_CONTRIB_RULES: dict[str, Callable[[_Inputs, _Attributes], list[AbstractValue]]] = {
    **dict.fromkeys(("BiasGelu", "FastGelu", "Gelu", "QuickGelu", "MoE", "QMoE"), _like_first),
    **dict.fromkeys(("LayerNormalization", "SimplifiedLayerNormalization"), _like_first),
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), _skip_norm),
    **dict.fromkeys(("GroupQueryAttention", "PagedAttention"), _attention),
    "FusedMatMul": _fused_product,
    "GatherBlockQuantized": _quantized_gather,
    "MatMulNBits": lambda inputs, attributes: [_with_width(inputs[0], attributes["N"])],
    "RotaryEmbedding": _like_first,
}
