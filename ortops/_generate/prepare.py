"""From whatever the user names to a model that the generator runs well, converted only once."""

import functools
import hashlib
import importlib.util
import re
import sys
import tempfile
from pathlib import Path

from ortops import __version__
from ortops._errors import OrtopsError
from ortops._export.export import export
from ortops._fuse import fuse
from ortops._generate.runner import is_paged, load_graph
from ortops._model.folder import ModelFolder
from ortops._model.folders import cache_folder, copy_companions, staged
from ortops._progress import fusion_progress


def prepare(name: str, dtype: str | None) -> Path:
    """The converted model for an ONNX file or folder, a checkpoint folder or a Hugging Face id."""
    source = Path(name)
    if _means_onnx(source):
        if dtype:
            raise OrtopsError(f"--dtype applies to an export, and {name} is already an ONNX model")
        return _prepare_onnx(ModelFolder(source).graph)
    dtype = dtype or "float32"
    identity = _fingerprint(source) if source.is_dir() else name
    cached = _cache_entry(source.resolve().name, f"{identity} {dtype}")
    if not cached.exists():
        with staged(cached) as folder, tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            _convert(export(name, Path(scratch), dtype), folder)
    return cached / "model.onnx"


def _means_onnx(path: Path) -> bool:
    return path.is_file() or path.suffix == ".onnx" or any(path.glob("*.onnx"))


def _prepare_onnx(path: Path) -> Path:
    graph = load_graph(path)
    if is_paged(graph) and any(node.domain == "ortops" for node in graph.graph.node):
        return path
    cached = _cache_entry(path.absolute().parent.name, f"{path.name} {_fingerprint(path.parent)}")
    if not cached.exists():
        with staged(cached) as folder:
            _convert(path, folder)
    return cached / "model.onnx"


def _convert(source: Path, folder: Path) -> None:
    destination = folder / "model.onnx"
    norms = importlib.util.find_spec("onnxscript") is not None
    convert = functools.partial(fuse, source, destination, norms=norms, pack_qkv=True)
    with fusion_progress() as progress:
        try:
            report = convert(paged=True, last_token_logits=True, progress=progress)
        except OrtopsError as refusal:
            report = convert(progress=progress)
            reason = str(refusal).replace(str(source), "this")
            print(f"Prompts will run one at a time: {reason}", file=sys.stderr)
    print(report.summary, file=sys.stderr)
    copy_companions(source.parent, folder)


def _fingerprint(folder: Path) -> str:
    """Changes when any file that may belong to the model changes."""
    kinds = re.compile(r"onnx|\.(safetensors|bin|data|json|jinja|model)$")
    files = sorted(f for f in folder.iterdir() if f.is_file() and kinds.search(f.name))
    stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return f"{folder.resolve()} {stamps}"


def _cache_entry(label: str, identity: str) -> Path:
    digest = hashlib.sha256(f"{__version__} {identity}".encode(errors="replace")).hexdigest()
    return cache_folder() / "models" / f"{label}-{digest[:12]}"
