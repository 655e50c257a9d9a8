"""From whatever the user names to a model that the generator runs well, converted only once."""

import functools
import importlib.util
import sys
from pathlib import Path

from ortops._errors import OrtopsError
from ortops._export.checkpoint import locate
from ortops._export.export import export
from ortops._fuse import fuse
from ortops._model.cache import cached_conversion
from ortops._model.folder import DEFAULT_GRAPH, ModelFolder
from ortops._model.interface import is_paged
from ortops._model.staging import scratch_folder
from ortops._progress import fusion_progress
from ortops.passes.graph import files


def prepare(
    name: str, *, device: str, dtype: str | None, weights: str | None, kv_cache: str | None
) -> Path:
    """The converted model for an ONNX file or folder, a checkpoint folder or a Hugging Face id."""
    if not _means_onnx(Path(name)):
        # ORT's CPU provider computes in float32 alone.
        dtype = dtype or ("auto" if device == "cuda" else "float32")
        return _prepare_checkpoint(name, dtype, weights, kv_cache)
    if dtype or weights:
        option = "--dtype" if dtype else "--weights"
        raise OrtopsError(f"{option} applies to an export, and {name} is already an ONNX model")
    return _prepare_onnx(ModelFolder(Path(name)), kv_cache)


def _means_onnx(path: Path) -> bool:
    if not path.is_dir():
        return path.exists() or path.suffix == ".onnx"
    folder = ModelFolder(path)
    # Some checkpoints bring exports of their own in onnx/.
    return any(path.glob("*.onnx")) or bool(folder.graphs and not folder.checkpoint_weights)


def _prepare_checkpoint(name: str, dtype: str, weights: str | None, kv_cache: str | None) -> Path:
    checkpoint = ModelFolder(locate(name))

    def export_and_convert(destination: Path) -> None:
        with scratch_folder(destination) as scratch:
            graph = export(str(checkpoint.path), scratch, dtype, weights=weights)
            _convert(graph, kv_cache, destination)

    source = Path(name).resolve() if Path(name).is_dir() else Path(name)
    sources = [*checkpoint.checkpoint_weights, *checkpoint.companions]
    identity = f"{source} {dtype} {weights} {kv_cache}"
    return cached_conversion(source.name, identity, sources, export_and_convert)


def _prepare_onnx(folder: ModelFolder, kv_cache: str | None) -> Path:
    model = files.load(folder.graph)
    if not kv_cache and is_paged(model):
        return folder.graph
    sources = [folder.graph, *files.data_files(model), *folder.companions]
    del model  # its inline weights are about to be loaded again
    identity = f"{folder.graph.parent.resolve() / folder.graph.name} {kv_cache}"
    convert = functools.partial(_convert, folder.graph, kv_cache)
    return cached_conversion(folder.root.resolve().name, identity, sources, convert)


def _convert(graph: Path, kv_cache: str | None, destination: Path) -> None:
    with fusion_progress() as progress:
        convert = functools.partial(
            fuse,
            graph,
            destination / DEFAULT_GRAPH,
            norms=importlib.util.find_spec("onnxscript") is not None,
            pack_qkv=True,
            progress=progress,
        )
        try:
            report = convert(
                paged=True, last_token_logits=True, windowed_cache=True, kv_cache=kv_cache
            )
        except OrtopsError as refusal:
            if kv_cache:
                raise
            report = convert()
            reason = str(refusal).removeprefix(f"{graph}: ")
            print(f"Prompts will run one at a time: {reason}", file=sys.stderr)
    print(report.summary, file=sys.stderr)
