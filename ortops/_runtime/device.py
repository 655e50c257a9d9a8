"""Find the GPU, choose a device, and open sessions that never move to another one in silence."""

import contextlib
import ctypes
import functools
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnxruntime as ort

from ortops._errors import OrtopsError, one_line
from ortops._runtime.library import build_info, cuda_architectures

CUDA_PROVIDER = "CUDAExecutionProvider"
CPU_PROVIDER = "CPUExecutionProvider"
_OLDEST_CAPABILITY = (8, 0)


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    driver: tuple[int, int]  # the newest CUDA version that the driver runs

    @property
    def architecture(self) -> str:
        return "sm_{}{}".format(*self.capability)

    def runs(self, architecture: str) -> bool:
        """Whether it can load machine code such as `sm_80` or `sm_90a`, or PTX (`compute_80`)."""
        number = int(re.sub(r"\D", "", architecture))
        built = divmod(number, 10)
        if architecture.endswith("a"):
            return built == self.capability
        portable = architecture.startswith("compute") or built[0] == self.capability[0]
        return portable and built <= self.capability


@functools.cache
def find_gpu(index: int = 0) -> Gpu | None:
    """A visible GPU. This asks the driver, so it works with no CUDA libraries installed."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device, major, minor, version = (ctypes.c_int() for _ in range(4))
    if driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), index):
        return None
    name = ctypes.create_string_buffer(256)
    driver.cuDeviceGetName(name, len(name), device)
    driver.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), device)
    driver.cuDriverGetVersion(ctypes.byref(version))
    cuda = divmod(version.value // 10, 100)  # 12040 is 12.4
    return Gpu(name.value.decode(), (major.value, minor.value), cuda)


def _ort_cuda_major() -> int:
    return int((ort.cuda_version or "13").split(".")[0])


@functools.cache
def missing_cuda_library() -> str | None:
    """The loader's complaint about a library that ORT's CUDA provider needs, if there is one."""
    with contextlib.redirect_stdout(None):  # it prints its failures where our output goes
        ort.preload_dlls()
    major = _ort_cuda_major()
    for name in (f"libcudart.so.{major}", f"libcublas.so.{major}"):
        try:
            ctypes.CDLL(name)
        except OSError as error:
            return str(error)
    return None


def cuda_obstacle(index: int = 0) -> str | None:
    """Why our operators cannot run on that GPU, with the remedy; None when they can."""
    gpu = find_gpu(index)
    if gpu is None:
        return f"there is no GPU number {index}" if index else "no NVIDIA GPU was found"
    if gpu.capability < _OLDEST_CAPABILITY:
        return f"the {gpu.name} is older than sm_80, the oldest architecture that ortops supports"
    if CUDA_PROVIDER not in ort.get_available_providers():
        return "this ONNX Runtime has no CUDA provider; install onnxruntime-gpu in its place"
    # A driver runs every release of its own major version of CUDA, and of earlier ones.
    if gpu.driver[0] < _ort_cuda_major():
        return _old_driver(gpu, f"this ONNX Runtime needs CUDA {_ort_cuda_major()}")
    if obstacle := _build_obstacle(gpu):
        return obstacle
    if missing := missing_cuda_library():
        return f"a CUDA library is missing ({missing}); pip install 'onnxruntime-gpu[cuda,cudnn]'"
    return None


def _build_obstacle(gpu: Gpu) -> str | None:
    if not (built := cuda_architectures()):
        return "this is a CPU-only build of ortops; reinstall it with nvcc on the PATH"
    if not (usable := list(filter(gpu.runs, built))):
        return (
            f"ortops was built for {', '.join(built)}, and the {gpu.name} is {gpu.architecture}; "
            "reinstall it with ORTOPS_CUDA_ARCHITECTURES=native"
        )
    toolkit = build_info()["cuda_version"]
    major, minor = map(int, toolkit.split(".")[:2])
    # The driver compiles PTX itself, and cannot read that of a later minor release.
    needs_ptx = all(name.startswith("compute") for name in usable)
    if gpu.driver < (major, minor if needs_ptx else 0):
        return _old_driver(gpu, f"ortops was built with CUDA {toolkit}")
    return None


def _old_driver(gpu: Gpu, need: str) -> str:
    return "the NVIDIA driver runs CUDA up to {}.{}, and {}; update the driver".format(
        *gpu.driver, need
    )


def choose_device(requested: str | None, index: int = 0) -> str:
    """Return "cpu" or "cuda". With no request that is the GPU `index`, where it can be used."""
    if requested not in (None, "cpu", "cuda"):
        raise OrtopsError(f"device must be 'cpu' or 'cuda', not {requested!r}")
    if requested == "cpu":
        return "cpu"
    obstacle = cuda_obstacle(index)
    if obstacle is None:
        return "cuda"
    if requested == "cuda" or index:
        raise OrtopsError(f"cannot run on the GPU: {obstacle}")
    if find_gpu():
        warnings.warn(f"running on the CPU although there is a GPU: {obstacle}", stacklevel=2)
    return "cpu"


def open_session(
    model: bytes | Path, options: ort.SessionOptions, device: str, **cuda_options: Any
) -> ort.InferenceSession:
    """A session on exactly that device. ORT by itself falls back to the CPU with a warning."""
    provider = (CUDA_PROVIDER, cuda_options) if device == "cuda" else (CPU_PROVIDER, {})
    if device == "cuda":
        missing_cuda_library()  # loads the libraries that pip installed
    try:
        session = ort.InferenceSession(model, options, providers=[provider], enable_fallback=0)
    except Exception as error:  # ORT's exceptions share no narrower base
        raise OrtopsError(f"ONNX Runtime cannot load the model: {one_line(error)}") from error
    if session.get_providers()[0] != provider[0]:
        raise OrtopsError("ONNX Runtime could not start its CUDA provider; run `ortops doctor`")
    return session


def quiet_options() -> ort.SessionOptions:
    """Options under which ORT does not also log the errors that it raises."""
    options = ort.SessionOptions()
    options.log_severity_level = 4
    return options
