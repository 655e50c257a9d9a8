"""Recognises an RMS norm over each head's channels, and the gain that follows it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from ortops.passes.analysis.shapes import ShapeAnalysis
from ortops.passes.attention.block import Norm, OperandView
from ortops.passes.graph.flow import RESHAPES

_OPERATORS = RESHAPES | {
    *("Add", "Div", "Expand", "Mul", "Pow", "Reciprocal", "Sqrt"),
    *("ReduceMean", "ReduceSum", "ReduceSumSquare"),
    *("RMSNormalization", "SimplifiedLayerNormalization"),
}


def _function(
    analysis: ShapeAnalysis, view: OperandView, source: ir.Value
) -> Callable[[np.ndarray | float], np.ndarray]:
    def apply(x_bhsd: np.ndarray | float) -> np.ndarray:
        seed = view.scatter(np.asarray(x_bhsd), analysis.main.shape(source))
        return view.gather(analysis.main.evaluate([view.value], {source: seed})[0])

    return apply


def find_gain(
    analysis: ShapeAnalysis, view: OperandView, source: ir.Value, nodes: Sequence[ir.Node]
) -> np.ndarray | None:
    """The factor for each channel, if `nodes` multiply all heads and tokens by the same ones."""
    if [node.op_type for node in nodes] != ["Mul"]:
        return None
    apply, x = _function(analysis, view, source), view.gather(analysis.main.noise(source))
    gain = apply(1.0)[0, 0, 0]
    return gain if np.array_equal(apply(x), x * gain) else None


def find_norm(
    analysis: ShapeAnalysis, view: OperandView, source: ir.Value, nodes: Sequence[ir.Node]
) -> Norm | None:
    if not _OPERATORS.issuperset(node.op_type for node in nodes):
        return None
    apply, x = _function(analysis, view, source), view.gather(analysis.main.noise(source))
    # Constant inputs far above and far below epsilon give the gain, and then epsilon.
    tiny, gain = 2.0**-40, apply(2.0**20)[0, 0, 0]
    channel = np.abs(gain).argmax()
    with np.errstate(all="ignore"):
        epsilon = float((tiny * np.float64(gain[channel]) / apply(tiny)[0, 0, 0, channel]) ** 2)
    if not 0 < epsilon < 1:
        return None
    for magnitude in (1e-3, 1.0, 1e3):
        scaled = x * np.float32(magnitude)
        expected = scaled * gain / np.sqrt((scaled**2).mean(-1, keepdims=True) + epsilon)
        if not np.allclose(apply(scaled), expected, rtol=1e-5, atol=0):
            return None
    return Norm(gain, float(f"{epsilon:.6g}"))
