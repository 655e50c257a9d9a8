"""Find the GPU, choose a device, and open sessions that never move to another one in silence."""

import contextlib
import ctypes
import functools
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnxruntime as ort

from ortops._errors import OrtopsError, one_line
from ortops._runtime.library import cuda_architectures

CUDA_PROVIDER = "CUDAExecutionProvider"
CPU_PROVIDER = "CPUExecutionProvider"
_OLDEST_CAPABILITY = (8, 0)


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    driver: str  # the newest CUDA version that the driver runs


@functools.cache
def find_gpu() -> Gpu | None:
    """The first visible GPU. Asks the driver, so it works with no CUDA libraries installed."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device, major, minor, version = (ctypes.c_int() for _ in range(4))
    if driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0):
        return None
    name = ctypes.create_string_buffer(256)
    driver.cuDeviceGetName(name, len(name), device)
    driver.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), device)
    driver.cuDriverGetVersion(ctypes.byref(version))
    cuda = f"{version.value // 1000}.{version.value % 1000 // 10}"
    return Gpu(name.value.decode(), (major.value, minor.value), cuda)


@functools.cache
def missing_cuda_library() -> str | None:
    """The loader's complaint about a library that ORT's CUDA provider needs, if there is one."""
    with contextlib.redirect_stdout(None):  # it prints its failures where our output goes
        ort.preload_dlls()
    major = (ort.cuda_version or "13").split(".")[0]
    for name in (f"libcudart.so.{major}", f"libcublas.so.{major}"):
        try:
            ctypes.CDLL(name)
        except OSError as error:
            return str(error)
    return None


def cuda_obstacle() -> str | None:
    """Why our operators cannot run on a GPU here, with the remedy; None when they can."""
    gpu = find_gpu()
    if gpu is None:
        return "no NVIDIA GPU was found"
    if gpu.capability < _OLDEST_CAPABILITY:
        return f"the {gpu.name} is older than sm_80, the oldest architecture that ortops supports"
    if not cuda_architectures():
        return "this is a CPU-only build of ortops; reinstall it with nvcc on the PATH"
    if CUDA_PROVIDER not in ort.get_available_providers():
        return "this ONNX Runtime has no CUDA provider; install onnxruntime-gpu in its place"
    if missing := missing_cuda_library():
        return f"a CUDA library is missing ({missing}); pip install 'onnxruntime-gpu[cuda,cudnn]'"
    return None


def choose_device(requested: str | None) -> str:
    """Return "cpu" or "cuda". With no request that is the GPU, where one can be used."""
    if requested not in (None, "cpu", "cuda"):
        raise OrtopsError(f"device must be 'cpu' or 'cuda', not {requested!r}")
    if requested == "cpu":
        return "cpu"
    obstacle = cuda_obstacle()
    if obstacle is None:
        return "cuda"
    if requested == "cuda":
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
