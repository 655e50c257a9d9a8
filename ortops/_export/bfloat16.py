"""torch exports some operators, such as TopK, on bfloat16 where their schema forbids it."""

import onnx
import onnx_ir as ir

from ortops.passes.graph.flow import redirect

_BFLOAT16 = ir.DataType.BFLOAT16


def widen_forbidden_nodes(model: ir.Model) -> None:
    """Run those nodes in float32, between casts."""
    for node in list(model.graph.all_nodes()):
        if node.domain or not _is_forbidden(node, model.opset_imports[""]):
            continue
        for index, narrow in enumerate(node.inputs):
            if narrow is not None and narrow.dtype == _BFLOAT16:
                node.prepend(cast := _cast(narrow, ir.DataType.FLOAT))
                node.replace_input_with(index, cast.outputs[0])
        for wide in [value for value in node.outputs if value.dtype == _BFLOAT16]:
            node.append(cast := _cast(wide, _BFLOAT16))
            redirect(wide, cast.outputs[0])
            cast.replace_input_with(0, wide)  # it was redirected too
            wide.type = ir.TensorType(ir.DataType.FLOAT)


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
