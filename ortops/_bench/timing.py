"""Sessions over torch's tensors, the clock, and the ceilings of the device."""

import contextlib
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import onnx
import onnxruntime as ort
import torch
from onnx import TensorProto, helper

from ortops._errors import OrtopsError
from ortops._runtime.device import open_session, quiet_options
from ortops._runtime.library import register

Run = Callable[[], object]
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
_SECONDS = {"cuda": 0.15, "cpu": 1.0}


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def median_us(run: Run, device: str) -> float:
    """The median wall-clock time of a call, from an idle device to an idle device."""
    return medians_in_turns([run], device)[0]


def medians_in_turns(runs: Sequence[Run], device: str) -> list[float]:
    """`median_us` of each. A busy GPU's clock drifts by several percent, and turns share that."""
    for run in [*runs] * 3:
        run()
    seconds: list[list[float]] = [[] for _ in runs]
    deadline = time.perf_counter() + _SECONDS[device] * len(runs)
    while len(seconds[0]) < 3 or time.perf_counter() < deadline:
        for run, times in zip(runs, seconds):
            run()  # the caches then hold what they would without turns
            times += [_seconds(run, device) for _ in range(3)]
    return [statistics.median(times) * 1e6 for times in seconds]


def _seconds(run: Run, device: str) -> float:
    synchronize(device)
    start = time.perf_counter()
    run()
    synchronize(device)
    return time.perf_counter() - start


def ceilings(device: str) -> dict[str, float]:
    """A large copy in TB/s, counting reads and writes, and a large matrix product in TFLOP/s."""
    dtype, count, size = (
        (torch.bfloat16, 1 << 30, 8192) if device == "cuda" else (torch.float32, 1 << 26, 1024)
    )
    source = torch.randn(count, dtype=dtype, device=device)
    target = torch.empty_like(source)
    left, right = source[: 2 * size * size].view(2, size, size)
    return {
        "copy_tb_s": 2 * source.nbytes / median_us(lambda: target.copy_(source), device) / 1e6,
        "matmul_tflop_s": 2 * size**3 / median_us(lambda: left @ right, device) / 1e6,
    }


def require_close(what: str, got: torch.Tensor, expected: torch.Tensor, tolerance: float) -> float:
    """The worst relative error of any row. A result beyond the tolerance is not worth timing."""
    got, expected = got.flatten(1).float(), expected.flatten(1).float()
    error = ((got - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-6)).max().item()
    if not error <= tolerance:
        raise OrtopsError(f"wrong {what}: a relative error of {error:.3g}, above {tolerance}")
    return float(error)


@contextlib.contextmanager
def environment(settings: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)


def bound_run(
    session: ort.InferenceSession, inputs: Tensors, outputs: Tensors, graph_id: int = 0
) -> Run:
    """A call that runs the session on these very tensors, and keeps them alive."""
    binding = session.io_binding()
    for bind, tensors in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
        for name, tensor in tensors.items():
            synchronize(tensor.device.type)  # binding may copy, and ORT has a stream of its own
            address = tensor.data_ptr() or tensor.untyped_storage().data_ptr()
            element = _ONNX_TYPES[tensor.dtype]
            bind(name, tensor.device.type, 0, element, list(tensor.shape), address)
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    return lambda _alive=(inputs, outputs): session.run_with_iobinding(binding, options)  # type: ignore[misc]


def nodes_run(
    nodes: Sequence[onnx.NodeProto], inputs: Tensors, outputs: Tensors, device: str
) -> Run:
    """A call that runs these nodes: on CUDA, as the replay of one graph."""
    graph = helper.make_graph(
        nodes,
        "bench",
        [
            helper.make_tensor_value_info(n, _ONNX_TYPES[x.dtype], x.shape)
            for n, x in inputs.items()
        ],
        [helper.make_tensor_value_info(n, _ONNX_TYPES[x.dtype], None) for n, x in outputs.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(nodes[0].domain, 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = quiet_options()
    if nodes[0].domain == "ortops":
        register(options)
    session = open_session(model.SerializeToString(), options, device, enable_cuda_graph=1)
    return bound_run(session, inputs, outputs)
