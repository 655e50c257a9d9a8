"""Sessions and memory on either device. GPU memory comes straight from the driver, not torch."""

import ctypes
import functools
import os
import weakref

import numpy as np
import onnx
import onnxruntime as ort

import ortops


@functools.cache
def _driver():
    """The CUDA driver with device 0's primary context, or None without a usable GPU."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    context = ctypes.c_void_p()
    if library.cuInit(0) or library.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0):
        return None
    ort.preload_dlls()
    return library, context


def has_gpu():
    return _driver() is not None


def driver_status(function, *arguments):
    """Call the driver. Python integers go as 64-bit values: they are pointers and sizes."""
    library, context = _driver()
    library.cuCtxSetCurrent(context)
    wide = [ctypes.c_uint64(x) if isinstance(x, int) else x for x in arguments]
    return getattr(library, function)(*wide)


def driver(function, *arguments):
    if status := driver_status(function, *arguments):
        raise RuntimeError(f"{function} failed with CUDA error {status}")


def open_session(model, device, *, options=None, library=True, override=False, **cuda_options):
    """A session whose nodes all run on `device`. `model` is a ModelProto or a path."""
    options = options or ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = options.intra_op_num_threads or 2
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if library:
        other_build = None if override else os.environ.get("ORTOPS_TEST_LIBRARY")
        options.register_custom_ops_library(other_build or ortops.get_library_path(override))
    provider = ("CPUExecutionProvider", {})
    if device == "cuda":
        provider = ("CUDAExecutionProvider", {k: str(v) for k, v in cuda_options.items()})
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else os.fspath(model)
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = ort.InferenceSession(source, options, providers=[provider], enable_fallback=0)
    assert session.get_providers()[0] == provider[0], f"the session is not on {device}"
    for part in session.get_provider_graph_assignment_info():
        strays = [node.op_type for node in part.get_nodes() if "Attention" in node.op_type]
        assert part.ep_name == provider[0] or not strays, f"{strays} fell to {part.ep_name}"
    return session


class Buffer:
    """A tensor at a fixed address on a device, filled with `byte` (0xFF reads as NaN)."""

    def __init__(self, device, shape, dtype, byte=0xFF):
        self.device, self.shape, self.dtype = device, tuple(shape), np.dtype(dtype)
        size = max(int(np.prod(shape)) * self.dtype.itemsize, 1)
        if device == "cpu":
            # Zeros cost no memory until they are touched.
            self._bytes = np.full(size, byte, np.uint8) if byte else np.zeros(size, np.uint8)
            self.address = self._bytes.ctypes.data
            return
        address = ctypes.c_uint64()
        driver("cuMemAlloc_v2", ctypes.byref(address), size)
        self.address = address.value
        weakref.finalize(self, driver_status, "cuMemFree_v2", self.address)
        if byte is not None:
            driver("cuMemsetD8_v2", self.address, byte, size)
            driver("cuStreamSynchronize", None)

    @classmethod
    def of(cls, device, array):
        buffer = cls(device, array.shape, array.dtype, byte=None)
        buffer.write(array)
        return buffer

    def _address_of(self, index):
        index = (*index, *[0] * (len(self.shape) - len(index))) if index else None
        offset = int(np.ravel_multi_index(index, self.shape)) if index else 0
        return self.address + offset * self.dtype.itemsize

    def write(self, array, at=()):
        """Copy `array` to the memory that starts at the index `at`."""
        array = np.ascontiguousarray(array, self.dtype)
        if self.device == "cpu":
            ctypes.memmove(self._address_of(at), array.ctypes.data, array.nbytes)
        elif array.size:
            driver("cuMemcpyHtoD_v2", self._address_of(at), array.ctypes.data, array.nbytes)
            driver("cuStreamSynchronize", None)  # the copy may return before it has landed

    def read(self, shape=None, at=()):
        array = np.empty(self.shape if shape is None else shape, self.dtype)
        if self.device == "cpu":
            ctypes.memmove(array.ctypes.data, self._address_of(at), array.nbytes)
        elif array.size:
            driver("cuMemcpyDtoH_v2", array.ctypes.data, self._address_of(at), array.nbytes)
        return array

    def bind(self, binder, name):
        element = onnx.helper.np_dtype_to_tensor_dtype(self.dtype)
        binder(name, self.device, 0, int(element), list(self.shape), self.address)
