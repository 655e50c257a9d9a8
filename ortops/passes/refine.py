"""Optional rewrites around the attention of a fused model. Each leaves external weights alone."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from ortops.passes.pack_qkv import pack_projections


def fuse_norms(path: Path) -> int:
    """Apply onnxscript's fusions of norms and activations, which ORT misses in torch's exports."""
    return _rewrite(path, _fuse_norms)


def pack_qkv(path: Path) -> int:
    return _rewrite(path, pack_projections)


def _fuse_norms(model: ir.Model) -> int:
    from onnxscript.rewriter.ort_fusions import erfgelu, gelu, rms_normalization, skip_normalization

    count = 0
    for fusion in (
        rms_normalization.fuse_rms_normalization,
        skip_normalization.fuse_skip_rms_normalization,
        skip_normalization.fuse_skip_layer_normalization,
        erfgelu.fuse_erfgelu,
        gelu.fuse_gelu,
    ):
        count += fusion(model)
    RemoveUnusedNodesPass()(model)
    return count


def _rewrite(path: Path, change: Callable[[ir.Model], int]) -> int:
    """Change the graph in this file, and return the count of changes."""
    model = ir.load(path)
    count = change(model)
    with tempfile.TemporaryDirectory(prefix=".ortops-", dir=path.parent) as scratch:
        ir.save(model, Path(scratch, "model.onnx"))
        Path(scratch, "model.onnx").replace(path)
    return count
