"""Applies onnxscript's fusions of norms and activations, which ORT misses in torch's exports."""

from __future__ import annotations

import onnx_ir as ir

from ortops._errors import OrtopsError
from ortops.passes.graph.builder import Builder
from ortops.passes.graph.flow import operands, remove_dead_code, scopes
from ortops.passes.outcome import Outcome


class FuseNormsPass(ir.passes.InPlacePass):
    def __init__(self, outcome: Outcome) -> None:
        try:
            from onnxscript.rewriter import ort_fusions  # slow to import, and optional
        except ImportError as error:
            raise OrtopsError(
                "fusing norms needs onnxscript: install the extra 'export'"
            ) from error
        self.outcome, self._fusions = outcome, ort_fusions

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        fusions = self._fusions
        count = fusions.rms_normalization.fuse_rms_normalization(model)
        _match_types(model)
        count += fusions.skip_normalization.fuse_skip_rms_normalization(model)
        count += fusions.skip_normalization.fuse_skip_layer_normalization(model)
        count += fusions.erfgelu.fuse_erfgelu(model)
        count += fusions.gelu.fuse_gelu(model)
        remove_dead_code(model.graph)
        self.outcome.norm_fusions = count
        return ir.passes.PassResult(model, modified=count > 0)


def _match_types(model: ir.Model) -> None:
    """Cast each fused norm's operands to the type of its result.

    onnxscript drops the casts around a norm. Where the gain is applied in fp32, as in Gemma, that
    leaves a mix of types for which ORT has no kernel.
    """
    for graph, _ in scopes(model.graph):
        op = Builder(model)
        for node in graph:
            if node.op_type != "SimplifiedLayerNormalization":
                continue
            dtype = node.outputs[0].dtype or operands(node)[1].dtype
            for index, value in enumerate(operands(node)):
                if dtype and value.dtype not in (None, dtype):
                    node.replace_input_with(index, op.cast(value, dtype))
        op.commit(graph)
    model.graph.sort()
