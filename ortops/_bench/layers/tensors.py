"""Run ONNX nodes on torch's tensors, and compare tensors."""

from collections.abc import Mapping, Sequence

import onnx
import torch
from onnx import TensorProto, helper

from ortops._bench.machine import Machine, Run
from ortops._errors import OrtopsError

Tensors = Mapping[str, torch.Tensor]

_ONNX_TYPES = {
    torch.bfloat16: TensorProto.BFLOAT16,
    torch.bool: TensorProto.BOOL,
    torch.float16: TensorProto.FLOAT16,
    torch.float32: TensorProto.FLOAT,
    torch.float8_e4m3fn: TensorProto.FLOAT8E4M3FN,
    torch.int8: TensorProto.INT8,
    torch.int32: TensorProto.INT32,
    torch.int64: TensorProto.INT64,
    torch.uint8: TensorProto.UINT8,
}


def require_close(what: str, got: torch.Tensor, expected: torch.Tensor, tolerance: float) -> float:
    """The worst relative error of any row. A result beyond the tolerance is not worth timing."""
    got, expected = got.flatten(1).float(), expected.flatten(1).float()
    error = ((got - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-6)).max().item()
    if not error <= tolerance:
        raise OrtopsError(f"wrong {what}: a relative error of {error:.3g}, above {tolerance}")
    return float(error)


def nodes_run(
    nodes: Sequence[onnx.NodeProto], inputs: Tensors, outputs: Tensors, machine: Machine
) -> Run:
    """A call that runs these nodes on these very tensors: on CUDA, as the replay of one graph."""
    declare = helper.make_tensor_value_info
    graph = helper.make_graph(
        nodes,
        "bench",
        [declare(name, _ONNX_TYPES[x.dtype], x.shape) for name, x in inputs.items()],
        [declare(name, _ONNX_TYPES[x.dtype], None) for name, x in outputs.items()],
    )
    domain = nodes[0].domain
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(domain, 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    session = machine.open(model.SerializeToString(), domain == "ortops", enable_cuda_graph=1)
    binding = session.io_binding()
    machine.synchronize()  # binding may copy, and ORT has a stream of its own
    for bind, tensors in (binding.bind_input, inputs), (binding.bind_output, outputs):
        for name, x in tensors.items():
            bind(name, x.device.type, 0, _ONNX_TYPES[x.dtype], list(x.shape), x.data_ptr())
    # The binding holds only addresses, so the call keeps the tensors alive.
    return lambda _alive=(inputs, outputs): session.run_with_iobinding(binding)  # type: ignore[misc]
