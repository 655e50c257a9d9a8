"""Runs single nodes on ONNX Runtime's CPU provider, with narrow floats widened to fp32."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from ortops._errors import one_line
from ortops.passes.graph.flow import OURS, Unproven

NARROW_FLOATS = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
FLOATS = (ir.DataType.FLOAT, *NARROW_FLOATS)
IR_VERSION = 10


class Kernel(NamedTuple):
    """What a node computes, apart from its names: equal for like nodes of every layer."""

    op_type: str
    domain: str
    opset: int
    attributes: tuple[bytes, ...]
    inputs: tuple[bool, ...]
    outputs: tuple[bool, ...]

    @classmethod
    def of(cls, node: ir.Node, opsets: Mapping[str, int]) -> Kernel:
        return cls(
            node.op_type,
            node.domain,
            opsets.get(node.domain, 1),
            tuple(_serialize(node.attributes[name]) for name in sorted(node.attributes)),
            tuple(value is not None for value in node.inputs),
            tuple(bool(value.name) for value in node.outputs),
        )

    def proto(self) -> onnx.NodeProto:
        node = onnx.helper.make_node(
            self.op_type,
            [f"in{i}" if present else "" for i, present in enumerate(self.inputs)],
            [f"out{i}" if present else "" for i, present in enumerate(self.outputs)],
            domain=self.domain,
        )
        node.attribute.extend(map(onnx.AttributeProto.FromString, self.attributes))
        return node


def _serialize(attribute: ir.Attr) -> bytes:
    proto = ir.serde.serialize_attribute(attribute)
    if proto.HasField("t"):
        proto.t.ClearField("name")
    return bytes(proto.SerializeToString())


def widen(dtype: ir.DataType) -> ir.DataType:
    return ir.DataType.FLOAT if dtype in NARROW_FLOATS else dtype


@functools.lru_cache(maxsize=1024)
def _session(kernel: Kernel, dtypes: tuple[np.dtype, ...]) -> ort.InferenceSession:
    node = kernel.proto()
    for attribute in node.attribute:
        if attribute.name in ("to", "softmax_precision") and attribute.i in NARROW_FLOATS:
            attribute.i = onnx.TensorProto.FLOAT
        if attribute.t.data_type in NARROW_FLOATS:
            wide = onnx.numpy_helper.to_array(attribute.t).astype(np.float32)
            attribute.t.CopyFrom(onnx.numpy_helper.from_array(wide))
    inputs = [
        onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(dtype), None)
        for name, dtype in zip(filter(None, node.input), dtypes)
    ]
    outputs = [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name]
    opsets = {"": 18, kernel.domain: kernel.opset}
    model = onnx.helper.make_model(
        onnx.helper.make_graph([node], "probe", inputs, outputs),
        opset_imports=[onnx.helper.make_opsetid(*entry) for entry in opsets.items()],
        ir_version=IR_VERSION,
    )
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if kernel.domain == OURS:
        from ortops._runtime.library import register

        register(options)
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def run(kernel: Kernel, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The node's outputs, given the inputs that it has."""
    if (kernel.op_type, kernel.domain) == ("Attention", "") and any(kernel.inputs[3:4]):
        arrays = [*arrays[:3], _full_mask(kernel, arrays), *arrays[4:]]
    names = [f"in{i}" for i, present in enumerate(kernel.inputs) if present]
    feed = {name: np.asarray(array, order="C") for name, array in zip(names, arrays)}
    try:
        return list(_session(kernel, tuple(a.dtype for a in arrays)).run(None, feed))
    except Exception as error:
        if not type(error).__module__.startswith("onnxruntime"):
            raise
        raise Unproven(f"{kernel.op_type} does not run: {one_line(error, 240)}") from error


def _full_mask(kernel: Kernel, arrays: Sequence[np.ndarray]) -> np.ndarray:
    """The standard operator's mask at full size. ORT's kernel neither pads nor stretches one."""
    query, key, _, mask = arrays[:4]
    keys = key.shape[-2] + (arrays[4].shape[-2] if any(kernel.inputs[4:5]) else 0)
    full = np.full(
        (*mask.shape[:-2], query.shape[-2], keys), 0 if mask.dtype == bool else -np.inf, mask.dtype
    )
    full[..., : mask.shape[-1]] = mask
    return full
