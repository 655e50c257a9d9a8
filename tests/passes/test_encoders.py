"""Blocks with a batch, a query length and a key length of their own."""

import numpy as np
import onnx_ir as ir
import pytest
from devices import open_session

import ortops
from passes import encoders
from passes.running import assert_close, attention_nodes, open_without_copies, operators

FEATURES = {
    encoders.Encoder: {"padding"},
    encoders.ScaledByHead: {"padding"},
    encoders.Cross: {"padding"},
    encoders.CachedCross: {"padding"},
    encoders.Joint: set(),
    encoders.Resized: set(),
    encoders.ManyPatches: set(),
    encoders.Windows: {"bias"},
    encoders.TimeMajor: set(),
    encoders.LearnedQueries: set(),
    encoders.Standard: {"padding"},
    encoders.MultiHead: {"padding"},
}
SIZES = (1, 2, 9), (3, 37, 12)  # the batch and two lengths


@pytest.mark.parametrize(("dtype", "tolerance"), [("FLOAT", 1e-5), ("FLOAT16", 1e-2)])
@pytest.mark.parametrize("kind", FEATURES, ids=lambda kind: kind.__name__)
def test_a_block_gives_the_same_results_at_any_size(tmp_path, device, kind, dtype, tolerance):
    opset = 23 if kind is encoders.Standard else 18
    exact, model = kind(opset=opset), kind(opset=opset, dtype=ir.DataType[dtype])
    report = ortops.fuse(model.save(tmp_path / "m.onnx"), tmp_path / "fused.onnx", strict=True)
    assert all(set(block.absorbed) == {"scale", *FEATURES[kind]} for block in report.blocks)
    assert not {"Softmax", "Attention", "MultiHeadAttention"} & set(operators(report.destination))

    original = open_session(exact.save(tmp_path / "exact.onnx"), "cpu")
    fused = open_without_copies(report.destination, device)
    for sizes in SIZES:
        (got,) = fused.run(None, model.feed(*sizes))
        (want,) = original.run(None, exact.feed(*sizes))
        assert_close(got, want, None, tolerance * np.abs(want).max())


def test_cached_keys_and_values_are_read_in_place(tmp_path):
    report = ortops.fuse(encoders.CachedCross().save(tmp_path / "m.onnx"), tmp_path / "fused.onnx")
    (node,) = attention_nodes(report.destination)
    assert node.input[1:5] == ["", "", "keys", "values"] and len(node.output) == 1


def test_the_stock_operator_leaves_cross_attention(tmp_path):
    source = encoders.Cross().save(tmp_path / "m.onnx")
    (block,) = ortops.fuse(source, tmp_path / "fused.onnx", target="com.microsoft").blocks
    assert "only a sequence's own keys" in block.reason


def test_a_block_whose_axes_cannot_be_told_apart_is_left(tmp_path):
    class Coarse(encoders.TimeMajor):
        def patches(self, signal, _):
            pooled = self.op("MaxPool", signal, kernel_shape=[1], strides=[2000])
            return super().patches(pooled, 1)

    report = ortops.fuse(Coarse().save(tmp_path / "m.onnx"), tmp_path / "fused.onnx")
    assert "a single query or key" in report.blocks[0].reason


def test_the_runtimes_own_fusions_around_a_block_survive(tmp_path):
    class Normed(encoders.Encoder):
        def block(self, x, context, bias):
            for _ in range(2):
                mixed = self.mix(*map(self.by_head, (x, x, x)), bias)
                summed = self.op("Add", x, self.linear(mixed, self.hidden, self.hidden))
                gain = self.real(np.ones(self.hidden))
                x = self.op("LayerNormalization", summed, gain, gain)
            return x

    report = ortops.fuse(Normed().save(tmp_path / "m.onnx"), tmp_path / "fused.onnx", strict=True)
    open_without_copies(report.destination, "cpu")
    assert operators(tmp_path / "placed.onnx")["SkipLayerNormalization"] == 2
