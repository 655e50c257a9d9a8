"""Shape propagation at concrete sizes. Only shape arithmetic is really computed."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir

from ortops.passes.analysis import contrib
from ortops.passes.analysis.evaluator import IR_VERSION, Kernel, run
from ortops.passes.analysis.value import UNKNOWN, AbstractValue
from ortops.passes.graph.flow import Unproven

SMALL = 64
_LONGEST_VECTOR = 1 << 22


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
        rule = contrib.RULES.get(kernel.op_type)
        if rule is None or inputs[0].shape is None:
            return [UNKNOWN] * count
        results = [*rule(named, attributes), *[UNKNOWN] * len(kernel.outputs)]
        return [result for result, present in zip(results, kernel.outputs) if present]
    outputs = _infer(kernel, named) or [UNKNOWN] * count
    given, made = inputs[0].shape if inputs else None, outputs[0].shape
    if kernel.op_type == "Reshape" and given and made and math.prod(given) != math.prod(made):
        return [AbstractValue(outputs[0].dtype)]
    if kernel.op_type == "Attention" and not _mask_fits(named):
        return [AbstractValue(output.dtype) for output in outputs]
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


def _mask_fits(inputs: dict[int, AbstractValue]) -> bool:
    """ONNX's shape rule for Attention does not look at the mask."""
    query, key, mask, past = (inputs.get(index, UNKNOWN).shape for index in (0, 1, 3, 4))
    if not (query and key and mask):
        return True
    batch, _, rows, columns = (1, 1, 1, *mask)[-4:]
    keys = key[-2] + (past[-2] if past else 0)
    return batch in (1, query[0]) and rows in (1, query[-2]) and columns <= keys


def _worth_computing(abstract: AbstractValue) -> bool:
    """Sizes are sometimes read off a vector of positions, so even long ones are kept."""
    if abstract.shape is None:
        return False
    positions = len(abstract.shape) == 1 and abstract.dtype.is_integer()
    return math.prod(abstract.shape) <= (_LONGEST_VECTOR if positions else SMALL)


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
    shape = tuple(dim.dim_value for dim in tensor.shape.dim)
    # A convolution of an input that is too small comes out with a negative length.
    possible = known and min(shape, default=0) >= 0
    return AbstractValue(ir.DataType(tensor.elem_type), shape if possible else None)
