"""Reads and writes model files without loading their external weights."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from ortops._errors import OrtopsError, one_line
from ortops._model.folder import DEFAULT_GRAPH
from ortops.passes.analysis.evaluator import widen
from ortops.passes.graph.flow import Unproven, scopes

_LFS_POINTER = b"version https://git-lfs"
_CHUNK = 16 << 20
_PAGE = 1 << 16  # large tensors start on a boundary that any system can map
_INLINE_TENSOR = 1 << 10
_INLINE_MODEL = 1 << 30


def output_path(destination: Path) -> Path:
    """`destination` itself, or `model.onnx` in it. The dot in `Qwen2.5-fused` starts no suffix."""
    is_file = destination.suffix[1:].isalpha() and not destination.is_dir()
    return destination if is_file else destination / DEFAULT_GRAPH


def load(path: Path) -> ir.Model:
    """The model, with its external weights checked but left on disk."""
    model = _parse(path)
    locate = functools.cache(functools.partial(_locate, path))
    for tensor, _ in all_tensors(model):
        if not isinstance(tensor, ir.ExternalTensor):
            continue
        tensor.base_dir, size = locate(str(tensor.location))
        if (end := (tensor.offset or 0) + tensor.nbytes) > size:
            raise OrtopsError(
                f"{_file(tensor)}: external data is truncated ({size} bytes, of at least {end})"
            )
    return model


def _locate(model: Path, location: str) -> tuple[Path, int]:
    """The folder that an external file's location counts from, and the file's size.

    As in ONNX Runtime, links may lead anywhere within the model's folder, or within the folder of
    the file that the model itself links to. That admits the Hugging Face cache.
    """
    real = model.resolve().parent
    folder = model.parent if (model.parent / location).exists() else real
    data = folder / location
    inside = any(map(data.resolve().is_relative_to, (model.parent.resolve(), real)))
    if Path(location).is_absolute() or not inside:
        raise OrtopsError(f"{model}: external data '{location}' lies outside the model's folder")
    if not data.is_file():
        raise OrtopsError(f"{model}: its external data file {data} is missing")
    with data.open("rb") as file:
        _refuse_pointer(data, file.read(len(_LFS_POINTER)))
    return folder, data.stat().st_size


def inline_small_tensors(model: ir.Model) -> None:
    """Read in the small external tensors, since shape inference and rewriters need their values."""
    for tensor, replace in all_tensors(model):
        if isinstance(tensor, ir.ExternalTensor) and tensor.nbytes < _INLINE_TENSOR:
            proto = onnx.TensorProto(
                name=tensor.name,
                dims=tensor.shape.numpy(),
                data_type=tensor.dtype.value,
                raw_data=b"".join(_chunks(tensor)),
            )
            replace(ir.serde.deserialize_tensor(proto))


def _parse(path: Path) -> ir.Model:
    if path.stat().st_size >= 1 << 31:
        raise OrtopsError(f"{path}: not an ONNX model, which is under 2 GB without external data")
    content = path.read_bytes()
    if not content:
        raise OrtopsError(f"{path}: the file is empty")
    _refuse_pointer(path, content)
    try:
        proto = onnx.ModelProto.FromString(content)
    except DecodeError:
        proto = onnx.ModelProto()
    if not (proto.HasField("graph") and proto.opset_import):
        starts_like_onnx = content[0] == 0x08  # the tag of ir_version
        cause = "the ONNX file is truncated or damaged" if starts_like_onnx else "not an ONNX model"
        raise OrtopsError(f"{path}: {cause}")
    del content
    try:
        model = ir.serde.deserialize_model(proto)
        model.graph.sort()
    except (ir.serde.SerdeError, ValueError) as error:
        cause = one_line(error.__cause__ or error)
        raise OrtopsError(f"{path}: not a valid ONNX model: {cause}") from error
    return model


def _refuse_pointer(path: Path, head: bytes) -> None:
    if head.startswith(_LFS_POINTER):
        raise OrtopsError(f"{path}: a Git LFS pointer, not the file itself; run 'git lfs pull'")


def _file(tensor: ir.ExternalTensor) -> Path:
    return Path(tensor.base_dir, tensor.location)


def all_tensors(
    model: ir.Model,
) -> Iterator[tuple[ir.TensorProtocol, Callable[[ir.TensorProtocol], None]]]:
    """Each tensor of the model, with a function that replaces it."""

    def in_value(value: ir.Value) -> Callable[[ir.TensorProtocol], None]:
        return lambda tensor: setattr(value, "const_value", tensor)

    def in_node(node: ir.Node, name: str) -> Callable[[ir.TensorProtocol], None]:
        return lambda tensor: node.attributes.add(ir.AttrTensor(name, tensor))

    for root in (model.graph, *(function.graph for function in model.functions.values())):
        for graph, _ in scopes(root):
            for value in graph.initializers.values():
                if value.const_value is not None:
                    yield value.const_value, in_value(value)
            for node in graph:
                for attribute in list(node.attributes.values()):
                    if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                        yield attribute.value, in_node(node, attribute.name)


def data_files(model: ir.Model) -> set[Path]:
    return {_file(t) for t, _ in all_tensors(model) if isinstance(t, ir.ExternalTensor)}


def data_path(model: Path) -> Path:
    return model.with_name(f"{model.name}.data")


def read_tensor(tensor: ir.TensorProtocol) -> np.ndarray:
    """A tensor's elements, with narrow floats as fp32. No file stays mapped."""
    if tensor.dtype == ir.DataType.STRING or tensor.dtype.bitwidth < 8:
        raise Unproven(f"a constant of type {tensor.dtype} cannot be probed")
    if isinstance(tensor, ir.ExternalTensor):
        shape = tensor.shape.numpy()
        flat = np.fromfile(
            _file(tensor), tensor.dtype.numpy(), math.prod(shape), offset=tensor.offset or 0
        )
        array = flat.reshape(shape)
    else:
        array = tensor.numpy()
    return array.astype(widen(tensor.dtype).numpy(), copy=False)


def save(model: ir.Model, path: Path, progress: Callable[[int, int], None]) -> None:
    """Write the model, and stream its external weights to one file. `model` is spent afterwards."""
    inline_small_tensors(model)
    if data_files(model) or sum(tensor.nbytes for tensor, _ in all_tensors(model)) > _INLINE_MODEL:
        with data_path(path).open("wb") as file:
            _write_weights(model, file, data_path(path).name, progress)
    path.write_bytes(ir.serde.serialize_model(model).SerializeToString())


def _write_weights(
    model: ir.Model, file: BinaryIO, location: str, progress: Callable[[int, int], None]
) -> None:
    tensors = [
        (tensor, replace)
        for tensor, replace in all_tensors(model)
        if tensor.dtype != ir.DataType.STRING and tensor.nbytes >= _INLINE_TENSOR
    ]
    done, total = 0, sum(tensor.nbytes for tensor, _ in tensors)
    for tensor, replace in tensors:
        name, shape = tensor.name or "", ir.Shape(tensor.shape.numpy())
        file.write(bytes(-file.tell() % (_PAGE if tensor.nbytes >= _CHUNK // 16 else 64)))
        start = file.tell()
        for chunk in _chunks(tensor):
            done += file.write(chunk)
            progress(done, total)
        length = tensor.nbytes
        replace(ir.ExternalTensor(location, start, length, tensor.dtype, shape=shape, name=name))
    progress(total, total)


def _chunks(tensor: ir.TensorProtocol) -> Iterator[bytes]:
    if not isinstance(tensor, ir.ExternalTensor):
        yield tensor.tobytes()
        return
    with _file(tensor).open("rb") as file:
        file.seek(tensor.offset or 0)
        for start in range(0, tensor.nbytes, _CHUNK):
            size = min(_CHUNK, tensor.nbytes - start)
            if len(chunk := file.read(size)) < size:
                raise OrtopsError(f"{file.name}: external data shrank while it was being read")
            yield chunk
