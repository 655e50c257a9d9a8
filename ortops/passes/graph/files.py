"""Reads and writes model files without loading their external weights."""

from __future__ import annotations

import math
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from ortops._errors import OrtopsError, one_line
from ortops.passes.analysis.evaluator import widen
from ortops.passes.graph.flow import Unproven, scopes

DEFAULT_NAME = "model.onnx"
_LFS_POINTER = b"version https://git-lfs"
_CHUNK = 16 << 20
_PAGE = 1 << 16  # large tensors start on a boundary that any system can map
_INLINE_TENSOR = 1 << 10
_INLINE_MODEL = 1 << 30


def find_model(source: Path) -> Path:
    """`source` itself, or the model that the folder `source` holds."""
    if not source.exists():
        raise OrtopsError(f"{source}: no such file or folder")
    if not source.is_dir():
        return source
    found = sorted(source.glob("*.onnx")) or sorted(source.glob("onnx/*.onnx"))
    found = [path for path in found if path.name == DEFAULT_NAME] or found
    if not found:
        raise OrtopsError(f"{source}: the folder holds no .onnx file")
    if len(found) > 1:
        names = ", ".join(path.name for path in found)
        raise OrtopsError(f"{source}: the folder holds several models ({names}); name one")
    return found[0]


def output_path(destination: Path) -> Path:
    """`destination` itself, or `model.onnx` in it. The dot in `Qwen2.5-fused` starts no suffix."""
    is_file = destination.suffix[1:].isalpha() and not destination.is_dir()
    return destination if is_file else destination / DEFAULT_NAME


def load(path: Path) -> ir.Model:
    """The model, with its external tensors checked but left on disk."""
    model = _parse(path)
    checked: dict[Path, int] = {}
    for tensor, _ in _tensors(model):
        if not isinstance(tensor, ir.ExternalTensor):
            continue
        location = PurePosixPath(tensor.location)
        if location.is_absolute() or ".." in location.parts:
            raise OrtopsError(f"{path}: external data '{location}' lies outside the model's folder")
        # Beside the path as given: in the Hugging Face cache, links lead to nameless blobs.
        linked = not (path.parent / location).exists() and path.is_symlink()
        tensor.base_dir = path.resolve().parent if linked else path.parent
        data = _file(tensor)
        if data not in checked:
            checked[data] = _data_size(path, data)
        if (end := (tensor.offset or 0) + tensor.nbytes) > checked[data]:
            raise OrtopsError(
                f"{data}: external data is truncated ({checked[data]} bytes, of at least {end})"
            )
    return model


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


def _data_size(model: Path, data: Path) -> int:
    if not data.is_file():
        raise OrtopsError(f"{model}: its external data file {data} is missing")
    with data.open("rb") as file:
        _refuse_pointer(data, file.read(len(_LFS_POINTER)))
    return data.stat().st_size


def _file(tensor: ir.ExternalTensor) -> Path:
    return Path(tensor.base_dir, tensor.location)


def _tensors(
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
    return {_file(t) for t, _ in _tensors(model) if isinstance(t, ir.ExternalTensor)}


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
    """Write the model so that it appears whole or not at all. `model` is spent afterwards."""
    path.parent.mkdir(parents=True, exist_ok=True)
    data = data_path(path)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".ortops-") as folder:
        draft, draft_data = Path(folder, "model"), Path(folder, "data")
        external = data_files(model) or sum(t.nbytes for t, _ in _tensors(model)) > _INLINE_MODEL
        if external:
            with draft_data.open("wb") as file:
                _write_weights(model, file, data.name, progress)
        draft.write_bytes(ir.serde.serialize_model(model).SerializeToString())
        if external:
            path.unlink(missing_ok=True)  # an older model must never meet the new weights
            os.replace(draft_data, data)
        os.replace(draft, path)


def _write_weights(
    model: ir.Model, file: BinaryIO, location: str, progress: Callable[[int, int], None]
) -> None:
    tensors = [entry for entry in _tensors(model) if entry[0].dtype != ir.DataType.STRING]
    done, total = 0, sum(tensor.nbytes for tensor, _ in tensors)
    for tensor, replace in tensors:
        name, shape = tensor.name or "", ir.Shape(tensor.shape.numpy())
        if tensor.nbytes < _INLINE_TENSOR:  # shape inference cannot read an external tensor
            done += tensor.nbytes
            if isinstance(tensor, ir.ExternalTensor):
                content = b"".join(_chunks(tensor))
                proto = onnx.TensorProto(
                    name=name, dims=shape.numpy(), data_type=tensor.dtype.value, raw_data=content
                )
                replace(ir.serde.deserialize_tensor(proto))
            continue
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
