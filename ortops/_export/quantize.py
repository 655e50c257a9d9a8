"""Quantizes weight matrices in blocks, with ONNX Runtime's own quantizer."""

import numpy as np
import onnx_ir as ir
from onnxruntime.quantization.matmul_nbits_quantizer import (
    DefaultWeightOnlyQuantConfig,
    DefaultWeightOnlyQuantizer,
)

from ortops._model.interface import is_cache
from ortops.passes.graph.builder import Builder
from ortops.passes.graph.flow import (
    STOCK,
    attribute,
    operand,
    operands,
    redirect,
    remove_dead_code,
    unprojected,
)

_BLOCK_SIZE = 32
_EXPERT_TILE = 64  # on CUDA, QMoE's inner sizes must be multiples of this
_INT8_ACTIVATIONS = 4  # `accuracy_level`. Without it the CPU widens 8-bit weights in every step.


def quantize_weights(model: ir.Model, bits: int) -> None:
    """Turn MatMul and Gemm into MatMulNBits, and MoE into QMoE."""
    graph, op = model.graph, Builder(model)
    choices = [operands(node)[0] for node in graph if node.op_type in ("TopK", "ArgMax")]
    # A router is small, and rounding it would change which experts are chosen.
    routers = {value.producer() for value in unprojected(choices)}
    for node in list(graph):
        if (node.domain, node.op_type) == (STOCK, "MoE"):
            result = _quantize_experts(op, node, bits)
        elif node.op_type in ("MatMul", "Gemm") and node not in routers:
            result = _quantize_product(op, node, bits)
        else:
            continue
        if result is not None:
            result.type, result.shape = node.outputs[0].type, node.outputs[0].shape
            redirect(node.outputs[0], result)
    op.commit(graph)
    remove_dead_code(graph)
    model.opset_imports.setdefault(STOCK, 1)


def _quantize_product(op: Builder, node: ir.Node, bits: int) -> ir.Value | None:
    x, weight, *bias = operands(node)
    transposed = bool(attribute(node, "transB"))
    if (source := weight.producer()) and source.op_type == "Transpose":  # a tied embedding
        weight, transposed = operands(source)[0], not transposed
    plain = (attribute(node, "alpha", 1), attribute(node, "beta", 1), attribute(node, "transA", 0))
    if weight.const_value is None or weight.const_value.shape.rank() != 2 or plain != (1, 1, 0):
        return None
    # A paged model absorbs the matrices that expand cached latents, so they stay exact.
    if any(is_cache(str(value.name)) for value in unprojected([x])):
        return None
    matrix = weight.const_value.numpy().T if transposed else weight.const_value.numpy()
    parts = _quantize(matrix, bits, symmetric=bits == 8)
    attributes = {"K": len(matrix), "N": matrix.shape[1], "bits": bits, "block_size": _BLOCK_SIZE}
    if bits == 8:
        attributes["accuracy_level"] = _INT8_ACTIVATIONS
    inputs = [x, *_store(node, weight, parts)]
    result = op.node("MatMulNBits", inputs, attributes, STOCK).outputs[0]
    return op("Add", result, *bias) if bias else result


def _quantize_experts(op: Builder, node: ir.Node, bits: int) -> ir.Value | None:
    inputs: list[ir.Value | None] = list(node.inputs[:2])
    projections = [(operand(node, index), operand(node, index + 1)) for index in (2, 4)]
    for weight, bias in projections:
        assert weight is not None and weight.const_value is not None
        matrices = weight.const_value.numpy()
        if matrices.shape[2] % _EXPERT_TILE:
            return None
        codes, scales = map(np.stack, zip(*(_quantize(m.T, bits, True) for m in matrices)))
        inputs += [*_store(node, weight, [codes.reshape(*codes.shape[:2], -1), scales]), bias]
    attributes = {name: given.value for name, given in node.attributes.items()}
    attributes.update(expert_weight_bits=bits, block_size=_BLOCK_SIZE, weights_prepacked=0)
    return op.node("QMoE", inputs, attributes, STOCK).outputs[0]


def _quantize(matrix_kn: np.ndarray, bits: int, symmetric: bool) -> list[np.ndarray]:
    """The codes, the scales and, unless they are symmetric, the zero points."""
    config = DefaultWeightOnlyQuantConfig(_BLOCK_SIZE, symmetric, bits=bits)
    wide = np.ascontiguousarray(matrix_kn, np.float32)
    codes, scales, zero_points = DefaultWeightOnlyQuantizer(config).qbits_block_quant(wide)
    return [codes, scales.astype(matrix_kn.dtype), *([] if symmetric else [zero_points])]


def _store(node: ir.Node, weight: ir.Value, parts: list[np.ndarray]) -> list[ir.Value]:
    assert node.graph is not None
    names = [f"{weight.name}.{part}" for part in ("codes", "scales", "zero_points")[: len(parts)]]
    for name, array in zip(names, parts):
        if name not in node.graph.initializers:  # layers may share a weight
            node.graph.register_initializer(ir.val(name, const_value=ir.tensor(array, name=name)))
    return [node.graph.initializers[name] for name in names]
