"""`ortops doctor`: describe the installation, try it, and name what is wrong with it."""

import importlib.metadata
import platform
from collections.abc import Iterator
from typing import Any

import numpy as np

from ortops import __version__
from ortops._errors import OrtopsError, one_line
from ortops._runtime.library import build_info, cuda_architectures, get_library_path, register
from ortops._runtime.schemas import find_gaps

# These all install the same Python package, each over the last.
_RUNTIMES = ("onnxruntime", "onnxruntime-gpu", "onnxruntime-openvino", "onnxruntime-training")
_REINSTALL = "pip uninstall -y {} && pip install onnxruntime-gpu"


def doctor() -> int:
    faults = list(_examine())
    print()
    for fault in faults:
        print(f"Fault: {fault}")
    if not faults:
        print("No faults found.")
    return int(bool(faults))


def _show(label: str, value: object) -> None:
    print(f"{label:<20}{value}", flush=True)


def _installed_runtimes() -> list[str]:
    return [name for name in _RUNTIMES if any(importlib.metadata.distributions(name=name))]


def _examine() -> Iterator[str]:
    """Print each finding, and yield the faults."""
    _show("ortops", f"{__version__} on Python {platform.python_version()}, {platform.machine()}")
    runtimes = _installed_runtimes()
    remedy = _REINSTALL.format(" ".join(runtimes) or "onnxruntime-gpu")
    if len(runtimes) > 1:
        yield f"{' and '.join(runtimes)} are installed over each other; {remedy}"
    try:
        import onnxruntime as ort

        _show("ONNX Runtime", ort.__version__)
        _show("Providers", ", ".join(ort.get_available_providers()))
    except (ImportError, AttributeError) as error:  # what removing one of two leaves behind
        yield f"ONNX Runtime is broken ({one_line(error)}); {remedy}"
        return
    from ortops._runtime.device import cuda_obstacle, find_gpu  # it imports ONNX Runtime

    if gpu := find_gpu():
        major, minor = gpu.driver
        _show("GPU", f"{gpu.name}, {gpu.architecture}, driver for CUDA {major}.{minor}")
    else:
        _show("GPU", "none found")
    try:
        _show("Library", get_library_path())
        _show("CUDA architectures", ", ".join(cuda_architectures()) or "none (a CPU-only build)")
        _show("CPU kernels", build_info()["cpu_kernels"])
    except OrtopsError as error:
        yield str(error)
        return
    for gap in find_gaps(build_info()["operators"]):
        _show("Override", gap)
    obstacle = cuda_obstacle()
    if gpu and obstacle:
        yield f"the GPU cannot be used: {obstacle}"
    for device in ["cpu"] if obstacle else ["cpu", "cuda"]:
        try:
            _show(f"Self-test, {device}", f"passed, largest error {_self_test(device):.1e}")
        except Exception as error:
            _show(f"Self-test, {device}", "failed")
            yield f"the self-test failed on {device}: {one_line(error)}"


def _self_test(device: str) -> float:
    """A prompt and a decode step in fp16, against the float64 reference."""
    from onnx import TensorProto, helper

    from ortops import reference
    from ortops._runtime.device import open_session, quiet_options

    heads: dict[str, Any] = {"num_heads": 4, "kv_num_heads": 2}
    random, errors = np.random.default_rng(0), []
    for cached, new in (0, 200), (200, 1):
        shapes = {"query": (1, new, 256), "key": (1, new, 128), "value": (1, new, 128)}
        pasts = dict.fromkeys(("past_key", "past_value"), (1, 2, cached, 64))
        feed: dict[str, Any] = {
            name: random.normal(size=x).astype("f2") for name, x in {**shapes, **pasts}.items()
        }
        feed["seqlens_k"] = np.array([cached + new - 1], np.int32)
        feed["total_sequence_length"] = np.array([cached + new], np.int32)
        outputs = ["output", "present_key", "present_value"]
        graph = helper.make_graph(
            [helper.make_node("GroupQueryAttention", [*feed], outputs, domain="ortops", **heads)],
            "self-test",
            [
                helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
                for n, x in feed.items()
            ],
            [helper.make_tensor_value_info(name, TensorProto.FLOAT16, None) for name in outputs],
        )
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("ortops", 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        options = quiet_options()
        register(options)
        if device == "cuda":
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        output = open_session(model.SerializeToString(), options, device).run(None, feed)[0]
        expected = reference.group_query_attention(**feed, **heads)["output"]
        errors.append(np.abs(output - expected.astype(np.float64)).max())
    if not (error := float(np.max(errors))) < 1e-2:
        raise OrtopsError(f"the output is off by {error:.3g}")
    return error
