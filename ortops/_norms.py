"""Apply onnxscript's fusions of norms and activations, which ORT misses in torch's exports."""

import tempfile
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass


def fuse_norms(path: Path) -> int:
    """Rewrite the graph in this file, leaving external weights alone; return the fusion count."""
    from onnxscript.rewriter.ort_fusions import erfgelu, gelu, rms_normalization, skip_normalization

    model = ir.load(path)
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
    with tempfile.TemporaryDirectory(prefix=".ortops-", dir=path.parent) as scratch:
        ir.save(model, Path(scratch, "model.onnx"))
        Path(scratch, "model.onnx").replace(path)
    return count
