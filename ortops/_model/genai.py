"""Make a model's folder run in onnxruntime-genai, with its attention on these kernels."""

import json
import shutil
import warnings
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ortops._errors import OrtopsError
from ortops._model.folder import GENAI_CONFIG, ModelFolder, read_json, section
from ortops._model.genai_config import describe
from ortops._model.interface import has_stock_attention, is_paged, is_state
from ortops._model.staging import staged
from ortops._runtime.device import choose_device, cuda_obstacle, find_gpu
from ortops._runtime.library import cuda_architectures, get_library_path
from ortops._runtime.schemas import refuse_unknown_attributes
from ortops.passes.graph import files

_CPU_CACHE_TOKENS = 16384
_GPU_CACHE_SHARE = 0.6  # of the free memory, as genai's builder has it


def prepare_folder(path: Path, device: str | None = None) -> str:
    """Copy the libraries in and name them in the configuration; return what was done.

    A folder from `ortops fuse` gets a configuration first, for `device` or else for this machine.
    onnxruntime-genai loads a library only from a few folders, and the model's is one of them.
    """
    folder, file = ModelFolder(path), path / GENAI_CONFIG
    if not path.is_dir() or not (folder.graphs or file.is_file()):
        raise OrtopsError(f"{path} is no folder from `ortops fuse` or from genai's model builder")
    config, done, override, captures = read_json(file), f"{file} now loads", True, False
    if folder.graphs:
        model = files.load(folder.graph)
        refuse_unknown_attributes(model)
        override, captures = has_stock_attention(model), _can_capture(model)
        if not _describes(config, folder, model):
            config, done = _new_config(config, folder, model), f"Wrote {file}, which loads"
            device = device or choose_device(None)
            _warn_of_padding(model)
    if not section(config, "model", "decoder"):
        raise OrtopsError(f"{file} has no section model.decoder")
    options = config["model"]["decoder"].setdefault("session_options", {})
    if device:
        _set_device(config, device, captures)
    library = Path(get_library_path(override)).name
    _require_usable(options)
    options["custom_ops_library"] = library
    # New files replace the old by renaming, so a running server keeps the library that it mapped.
    with staged(path) as scratch:
        for source in {get_library_path(), get_library_path(override)}:
            shutil.copy(source, scratch)
    with staged(path) as scratch:
        (scratch / GENAI_CONFIG).write_text(json.dumps(config, indent=4) + "\n")
    return f"{done} {library}; the model itself is unchanged"


def _describes(config: dict[str, Any], folder: ModelFolder, model: ir.Model) -> bool:
    """A configuration that came along from a model's source may be for another interface."""
    decoder = section(config, "model", "decoder")
    same_file = folder.path / decoder.get("filename", "") == folder.graph
    return same_file and is_paged(model) == ("block_table" in section(decoder, "inputs"))


def _new_config(old: dict[str, Any], folder: ModelFolder, model: ir.Model) -> dict[str, Any]:
    config = describe(folder, model)
    config["search"] = section(old, "search") | config["search"]
    config["model"]["decoder"]["session_options"] = section(
        old, "model", "decoder", "session_options"
    )
    return config


def _warn_of_padding(model: ir.Model) -> None:
    """genai's Generator pads prompts on the right, which only full attention can skip."""
    names = [str(value.name) for value in model.graph.inputs]
    windows = (node.attributes.get_int("local_window_size", 0) for node in model.graph)
    if not is_paged(model) and (any(map(is_state, names)) or max(windows, default=0) > 0):
        warnings.warn(
            "padding passes through this model's states or windows, so genai's Generator cannot "
            "batch prompts of unequal length; for that, fuse it with --paged and use the Engine",
            stacklevel=3,
        )


def _can_capture(model: ir.Model) -> bool:
    """Whether genai can replay the model's steps from CUDA graphs.

    To do so it pads a dense model's mask, whose width an export reads as its length. ORT captures
    no control flow, nor the functions that stand in for operators which lack a CPU kernel.
    """
    return (
        is_paged(model) and not model.functions and not any(True for _ in model.graph.subgraphs())
    )


def _set_device(config: dict[str, Any], device: str, captures: bool) -> None:
    options = config["model"]["decoder"]["session_options"]
    if device == "cpu":
        options["provider_options"] = []
    elif not _asks_for_cuda(options):
        # TF32 would make an fp32 model's tokens depend on the size of the batch.
        cuda = {"enable_cuda_graph": str(int(captures)), "use_tf32": "0"}
        options["provider_options"] = [{"cuda": cuda}]
    batching = config.get("engine", {}).get("dynamic_batching", {})
    if batching and "num_blocks" not in batching:
        # genai sizes the cache by a GPU's free memory, and cannot do that on the CPU.
        if device == "cuda":
            batching.setdefault("gpu_utilization_factor", _GPU_CACHE_SHARE)
        else:
            batching.pop("gpu_utilization_factor", None)
            batching["num_blocks"] = -(-_CPU_CACHE_TOKENS // batching["block_size"])


def _asks_for_cuda(options: dict[str, Any]) -> bool:
    entries = options.get("provider_options", [])
    return any(name.lower() == "cuda" for entry in entries for name in entry)


def _require_usable(options: dict[str, Any]) -> None:
    other = options.get("custom_ops_library")
    if other and not Path(other).name.startswith("libortops"):
        raise OrtopsError(f"{GENAI_CONFIG} already loads {other}, and it can name only one library")
    if not _asks_for_cuda(options):
        return
    if not cuda_architectures():
        raise OrtopsError(
            f"{GENAI_CONFIG} asks for CUDA, and this is a CPU-only build of ortops; "
            "reinstall it with nvcc on the PATH"
        )
    # With no GPU here, the folder is meant for another machine.
    if find_gpu() and (obstacle := cuda_obstacle()):
        raise OrtopsError(f"{GENAI_CONFIG} asks for CUDA, and {obstacle}")
