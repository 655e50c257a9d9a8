"""Tensors on a session's device, and the small graphs that work on them there."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime as ort
from numpy.typing import NDArray

from ortops._errors import OrtopsError, one_line
from ortops._runtime.device import CUDA_PROVIDER, open_session, quiet_options
from ortops._runtime.library import register

_ALIGNMENT = 256


class Device(NamedTuple):
    kind: str  # "cpu" or "cuda"
    id: int = 0

    @classmethod
    def of(cls, session: ort.InferenceSession) -> "Device":
        if session.get_providers()[0] != CUDA_PROVIDER:
            return cls("cpu")
        return cls("cuda", int(session.get_provider_options()[CUDA_PROVIDER]["device_id"]))

    def empty(self, shape: Sequence[int], element: int | type) -> ort.OrtValue:
        try:
            return ort.OrtValue.ortvalue_from_shape_and_type(list(shape), element, *self)
        except Exception as error:  # ORT's exceptions share no narrower base
            raise OrtopsError(
                f"no memory for a tensor of shape {list(shape)}; ask for a smaller cache or batch "
                f"({one_line(error, 160)})"
            ) from error

    def zeros(self, shape: Sequence[int], element: int) -> ort.OrtValue:
        """Zeros of any ONNX type, bfloat16 included."""
        bits = np.zeros(shape, f"u{onnx.helper.tensor_dtype_to_np_dtype(element).itemsize}")
        tensor = self.empty(shape, element)
        tensor.update_inplace(ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, element))
        return tensor

    def open_graph(self, text: str) -> ort.InferenceSession:
        """A session for a small graph in ONNX's text format."""
        header = '<ir_version: 9, opset_import: ["": 18, "ortops": 1]>'
        model = onnx.parser.parse_model(header + text)
        options = quiet_options()
        options.intra_op_num_threads = 1
        register(options)
        return open_session(model.SerializeToString(), options, self.kind, device_id=self.id)


def element_type(declared: ort.NodeArg) -> int:
    return onnx.TensorProto.DataType.Value(declared.type.removeprefix("tensor(")[:-1].upper())


def numpy_type(declared: ort.NodeArg) -> np.dtype[Any]:
    return onnx.helper.tensor_dtype_to_np_dtype(element_type(declared))


def fixed_shape(declared: ort.NodeArg, sizes: Mapping[int, int]) -> list[int]:
    """An input's shape, with `sizes` in place of those axes."""
    shape = [sizes.get(axis, size) for axis, size in enumerate(declared.shape)]
    if not all(isinstance(size, int) for size in shape):
        raise OrtopsError(f"cannot allocate {declared.name}: its shape {declared.shape} is open")
    return shape


class PackedTensors:
    """Tensors at fixed addresses in one buffer, so that one copy moves them all."""

    def __init__(self, device: Device, fields: Mapping[str, tuple[type, tuple[int, ...]]]) -> None:
        self._device = device
        self._offsets, end = {}, 0
        for name, (dtype, shape) in fields.items():
            self._offsets[name] = end
            end += -(-np.dtype(dtype).itemsize * math.prod(shape) // _ALIGNMENT) * _ALIGNMENT
        self._staging = np.zeros(end, np.uint8)
        self._buffer = device.empty([end], np.uint8)
        self.host: dict[str, NDArray[Any]] = {
            name: np.ndarray(shape, dtype, self._staging.data, self._offsets[name])
            for name, (dtype, shape) in fields.items()
        }

    def upload(self) -> None:
        self._buffer.update_inplace(self._staging)

    def download(self) -> None:
        self._staging[:] = self._buffer.numpy()

    def bind(self, binder: Callable[..., None]) -> None:
        """`binder` is an IOBinding's `bind_input` or `bind_output`."""
        for name, view in self.host.items():
            address = self._buffer.data_ptr() + self._offsets[name]
            binder(name, *self._device, view.dtype.type, view.shape, address)
