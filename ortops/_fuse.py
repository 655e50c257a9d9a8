"""`ortops.fuse`: reads a model, runs the passes and writes the result."""

from __future__ import annotations

import functools
import gc
import os
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ortops._errors import OrtopsError
from ortops._model.folder import ModelFolder
from ortops._model.staging import staged_model
from ortops._report import Report
from ortops._runtime.schemas import refuse_unknown_attributes
from ortops.passes.adopt import AdoptNodesPass
from ortops.passes.attention.fuse import FuseAttentionPass
from ortops.passes.fallbacks import FALLBACK
from ortops.passes.graph import files
from ortops.passes.graph.flow import OURS, STOCK, Unproven
from ortops.passes.norms import FuseNormsPass
from ortops.passes.outcome import IN_PLACE, Outcome, RequireFusedPass
from ortops.passes.pack_qkv import PackQkvPass
from ortops.passes.paged.cache import FORMAT_BITS, CacheFormat
from ortops.passes.paged.convert import PagedPass
from ortops.passes.sequences import SliceSequencesPass

KV_CACHE_FORMATS = tuple(FORMAT_BITS)
# In nodes. Below this, collecting garbage frees little, and it is slow once torch is loaded.
_LARGE_GRAPH = 2000


def fuse(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    target: Literal["ortops", "com.microsoft"] = "ortops",
    strict: bool = False,
    paged: bool = False,
    block_size: int = 16,
    kv_cache: str | None = None,
    last_token_logits: bool = False,
    windowed_cache: bool = False,
    norms: bool = False,
    pack_qkv: bool = False,
    progress: Callable[[str, int, int], None] | None = None,
) -> Report:
    """Replace each attention block of an ONNX model with one node that gives the same results.

    Args:
        source: An ONNX file, or a folder that holds one. It is never changed.
        destination: The file to write, or a folder for `model.onnx`. External weights go beside
            it, with `.data` added to its name, and so do a folder's tokenizer and configuration.
        target: The domain of the new nodes. `com.microsoft` nodes need no ortops library.
        strict: Fail, and write nothing, if any block is left unfused.
        paged: Write a PagedAttention model over packed tokens.
        block_size: Tokens in each block of the paged cache.
        kv_cache: A group-quantized format for the paged cache, such as `uint4`.
        last_token_logits: Have the paged model compute logits for each sequence's last token only.
        windowed_cache: Give sliding-window layers a pool of blocks and a block table of their own.
        norms: Also apply onnxscript's fusions of norms and activations.
        pack_qkv: Also merge the Q, K and V projections of each block into one product.
        progress: Called with a stage ("fusing" or "writing"), the work done and the whole of it.

    Raises:
        OrtopsError: A file or an option is wrong, or the model cannot be converted as asked.
    """
    _check_options(target, paged, block_size, kv_cache, last_token_logits)
    if windowed_cache and not paged:
        raise OrtopsError("windowed_cache applies to a paged model only")
    if pack_qkv and target != OURS:
        raise OrtopsError(f"pack_qkv needs the target '{OURS}'")
    advance = progress or (lambda stage, done, total: None)
    outcome = Outcome()
    passes: list[ir.passes.PassBase] = [
        AdoptNodesPass(target, outcome),
        FuseAttentionPass(target, outcome, functools.partial(advance, "fusing"), paged),
    ]
    if strict or paged:
        passes.append(RequireFusedPass(outcome))
    if paged:
        cache = CacheFormat(block_size, kv_cache, windowed_cache)
        passes.append(PagedPass(cache, last_token_logits, outcome))
    if norms:
        passes.append(FuseNormsPass(outcome))
    if pack_qkv:
        passes.append(PackQkvPass(outcome))

    try:
        folder, path = ModelFolder(Path(source)), files.output_path(Path(destination))
        model = files.load(folder.graph)
        _refuse_overwrite({folder.graph, *files.data_files(model)}, path)
        with staged_model(path, folder) as draft:
            if _run(model, passes):
                model.metadata_props[IN_PLACE] = str(int(outcome.in_place))
            else:  # a model in which nothing is fused is written as it came
                del model
                model = files.load(folder.graph)
            files.save(model, draft, functools.partial(advance, "writing"))
    except Unproven as reason:
        raise OrtopsError(f"{folder.graph}: {reason}") from reason
    except OSError as error:
        raise OrtopsError(f"{error.filename or destination}: {error.strerror or error}") from error
    return Report(
        folder.graph,
        path,
        target,
        paged,
        outcome.in_place,
        tuple(outcome.blocks),
        tuple(outcome.notes),
        outcome.norm_fusions,
        outcome.packed_projections,
    )


def _run(model: ir.Model, passes: list[ir.passes.PassBase]) -> bool:
    """Bring the model into the form that the passes expect, run them, and say if any changed it."""
    refuse_unknown_attributes(model)
    files.inline_small_tensors(model)
    if model.functions:
        InlinePass(criteria=lambda function: function.domain != FALLBACK)(model)
    SliceSequencesPass()(model)
    modified, is_large = False, model.graph.num_nodes() > _LARGE_GRAPH
    for pass_ in passes:
        if pass_(model).modified:
            modified = True
            if is_large:
                gc.collect()  # a pass's analysis is full of cycles
    return modified


def _check_options(
    target: str, paged: bool, block_size: int, kv_cache: str | None, last_token_logits: bool
) -> None:
    if target not in (OURS, STOCK):
        raise OrtopsError(f"target is '{target}'; it must be '{OURS}' or '{STOCK}'")
    if paged and target != OURS:
        raise OrtopsError(f"a paged model needs the target '{OURS}'")
    if not isinstance(block_size, int) or block_size < 1:
        raise OrtopsError(f"block_size is {block_size!r}; it must be a positive whole number")
    if kv_cache not in (None, *KV_CACHE_FORMATS):
        raise OrtopsError(f"kv_cache is '{kv_cache}'; it must be one of {', '.join(FORMAT_BITS)}")
    if not paged and (kv_cache or last_token_logits):
        raise OrtopsError("kv_cache and last_token_logits apply to a paged model only")


def _refuse_overwrite(sources: set[Path], destination: Path) -> None:
    for written in (destination, files.data_path(destination)):
        if written.exists() and any(written.samefile(source) for source in sources):
            raise OrtopsError(f"{written} is part of the source model; choose another destination")
