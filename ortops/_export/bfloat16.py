"""Runs nodes in float32 where bfloat16 is not allowed, or has no kernels."""

import onnx
import onnx_ir as ir

from ortops.passes.graph.flow import redirect

_BFLOAT16 = ir.DataType.BFLOAT16


def widen_forbidden_nodes(model: ir.Model) -> None:
    """torch exports some operators, such as TopK, on bfloat16 where their schema forbids it."""
    for node in list(model.graph.all_nodes()):
        if node.domain or not _is_forbidden(node, model.opset_imports[""]):
            continue
        for index, narrow in enumerate(node.inputs):
            if narrow is not None and narrow.dtype == _BFLOAT16:
                node.prepend(cast := _cast(narrow, ir.DataType.FLOAT))
                node.replace_input_with(index, cast.outputs[0])
        for wide in [value for value in node.outputs if value.dtype == _BFLOAT16]:
            node.append(_cast_readers(wide, _BFLOAT16))
            wide.type = ir.TensorType(ir.DataType.FLOAT)


def widen_model(model: ir.Model) -> None:
    """Compute everything in float32. Stored weights are cast as they are used."""
    graph, wide = model.graph, ir.TensorType(ir.DataType.FLOAT)
    for value in (*graph.inputs, *(value for node in graph.all_nodes() for value in node.outputs)):
        if value.dtype == _BFLOAT16:
            value.type = wide
            if value.const_value is not None:  # an input's default
                value.const_value = _widened(value.const_value)
    for node in graph.all_nodes():
        for name, attribute in list(node.attributes.items()):
            if name == "to" and attribute.value == _BFLOAT16:
                node.attributes.add(ir.AttrInt64(name, wide.dtype))
            elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == _BFLOAT16:
                node.attributes.add(ir.AttrTensor(name, _widened(attribute.value)))
    for weight in graph.initializers.values():
        if weight.dtype == _BFLOAT16:
            graph.append(_cast_readers(weight, wide.dtype))
    graph.sort()


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.tensor(tensor.numpy().astype("float32"), name=tensor.name)


def _is_forbidden(node: ir.Node, opset: int) -> bool:
    if all(value is None or value.dtype != _BFLOAT16 for value in node.inputs):
        return False
    formals = onnx.defs.get_schema(node.op_type, opset).inputs
    return any(
        value is not None and value.dtype == _BFLOAT16 and "tensor(bfloat16)" not in formal.types
        for formal, value in zip(formals, node.inputs)
    )


def _cast(value: ir.Value, dtype: ir.DataType) -> ir.Node:
    node = ir.node("Cast", [value], {"to": int(dtype)})
    node.outputs[0].type, node.outputs[0].shape = ir.TensorType(dtype), value.shape
    return node


def _cast_readers(value: ir.Value, dtype: ir.DataType) -> ir.Node:
    """A Cast of `value`, which all its readers now read."""
    cast = _cast(value, dtype)
    redirect(value, cast.outputs[0])
    cast.replace_input_with(0, value)  # it was redirected too
    return cast
