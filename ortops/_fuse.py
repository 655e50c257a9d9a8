"""`ortops.fuse`: reads a model, runs the passes and writes the result."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from onnx_ir.passes.common import InlinePass

from ortops._errors import OrtopsError
from ortops._report import Report
from ortops.passes.adopt import adopt_nodes, adopted_growing_reason, has_cache
from ortops.passes.attention.fuse import fuse_attention
from ortops.passes.graph import files
from ortops.passes.graph.flow import OURS, STOCK, Unproven
from ortops.passes.paged.cache import FORMAT_BITS, CacheFormat
from ortops.passes.paged.convert import convert_to_paged

KV_CACHE_FORMATS = tuple(FORMAT_BITS)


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
    progress: Callable[[str, int, int], None] | None = None,
) -> Report:
    """Replace each attention block of an ONNX model with one node that gives the same results.

    Args:
        source: An ONNX file, or a folder that holds one. It is never changed.
        destination: The file to write, or a folder for `model.onnx`. External weights go beside
            it, with `.data` added to its name.
        target: The domain of the new nodes. `com.microsoft` nodes need no ortops library.
        strict: Fail, and write nothing, if any block is left unfused.
        paged: Write a PagedAttention model over packed tokens.
        block_size: Tokens in each block of the paged cache.
        kv_cache: A group-quantized format for the paged cache, such as `uint4`.
        last_token_logits: Have the paged model compute logits for each sequence's last token only.
        progress: Called with a stage ("fusing" or "writing"), the work done and the whole of it.

    Raises:
        OrtopsError: A file or an option is wrong, or the model cannot be converted as asked.
    """
    _check_options(target, paged, block_size, kv_cache, last_token_logits)
    advance = progress or (lambda stage, done, total: None)
    try:
        origin, path = files.find_model(Path(source)), files.output_path(Path(destination))
        model = files.load(origin)
        _refuse_overwrite({origin, *files.data_files(model)}, path)
        if model.functions:
            InlinePass()(model)

        blocks, changed = adopt_nodes(model, target)
        outcome = fuse_attention(model, target, functools.partial(advance, "fusing"), paged)
        rewritten = any(block.fused for block in outcome.blocks)
        changed |= rewritten
        blocks += outcome.blocks
        if not rewritten and any(block.fused for block in blocks):
            outcome.settle_cache(adopted_growing_reason(model, blocks), has_cache(model))
        left = [block for block in blocks if not block.fused]
        if (strict or paged) and (left or not blocks):
            cause = "it has no attention block"
            if left:
                count = f"{len(left)} of {len(blocks)} attention blocks cannot be fused"
                cause = f"{count}; '{left[0].name}' because {left[0].reason}"
            raise OrtopsError(f"{origin}: {cause}")

        if paged:
            cache = CacheFormat(block_size, kv_cache)
            try:
                outcome.notes = convert_to_paged(model, cache, last_token_logits)
            except Unproven as reason:
                raise OrtopsError(f"{origin} cannot become a paged model: {reason}") from reason
            outcome.in_place = changed = True
        if changed:
            model.metadata_props["ortops.in_place"] = str(int(outcome.in_place))
        else:
            del model
            model = files.load(origin)
        files.save(model, path, functools.partial(advance, "writing"))
    except OSError as error:
        raise OrtopsError(f"{error.filename or destination}: {error.strerror or error}") from error
    notes = tuple(outcome.notes)
    return Report(origin, path, target, paged, outcome.in_place, tuple(blocks), notes)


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
