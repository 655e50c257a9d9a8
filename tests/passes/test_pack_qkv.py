"""Packing Q, K and V, and the near misses that must stay apart."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from devices import open_session

import ortops
from ortops.passes.outcome import Outcome
from ortops.passes.pack_qkv import PackQkvPass
from passes.decoder import INT64
from passes.encoders import Encoder
from passes.running import assert_close

PRODUCTS = "q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)"
BIASED = "q0 = MatMul(x, wq) k0 = MatMul(x, wk) v0 = MatMul(x, wv) q = Add(q0, bq) k = Add(bk, k0)"
SHAPES = {"wq": (6, 16), "wk": (6, 8), "wv": (6, 8), "wide": (6, 16), "bq": 16, "bk": 8, "bv": 8}


def pack_projections(model):
    PackQkvPass(outcome := Outcome())(model)
    return outcome.packed_projections


def layer(body, inputs="", outputs="", dtype=np.float32):
    element = "float" if dtype == np.float32 else "float16"
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 18, "ortops": 1]>
        layer ({element}[1, 5, 6] x {inputs}) => ({element}[1, 5, w] y {outputs})
        <int32[1] last = {{4}}, int32 total = {{5}}> {{
            {body}
            y = ortops.GroupQueryAttention<num_heads=2, kv_num_heads=1>(q, k, v, , , last, total)
        }}""")
    rng = np.random.default_rng(0)
    for name, shape in SHAPES.items():
        weights = rng.standard_normal(shape).astype(dtype)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return model


@pytest.mark.parametrize(
    ("model", "packs"),
    [
        pytest.param(layer(PRODUCTS), True, id="plain"),
        pytest.param(layer(f"{BIASED} v = Add(v0, bv)"), True, id="biases"),
        pytest.param(layer(BIASED.replace("v0", "v")), False, id="some-biases"),
        pytest.param(layer(PRODUCTS.replace("wv", "wide")), False, id="wider-values"),
        pytest.param(layer("z = Neg(x) " + PRODUCTS.replace("x, wk", "z, wk")), False, id="source"),
        pytest.param(layer(PRODUCTS, outputs=", float[1, 5, 8] k"), False, id="also-an-output"),
        pytest.param(layer(PRODUCTS, inputs=", float[6, 8] wv"), False, id="replaceable-weight"),
    ],
)
def test_results_stay_the_same(model, packs):
    graph = ir.from_proto(onnx.load_from_string(model.SerializeToString()))
    assert pack_projections(graph) == packs
    assert sum(node.op_type == "MatMul" for node in graph.graph) == (1 if packs else 3)
    assert pack_projections(graph) == 0
    feed = {"x": np.random.default_rng(1).standard_normal((1, 5, 6), np.float32)}
    want, got = (open_session(m, "cpu").run(["y"], feed)[0] for m in (model, ir.to_proto(graph)))
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_weights_are_joined_at_load_and_not_in_each_step(dtype, device, tmp_path):
    graph = ir.from_proto(layer(f"{BIASED} v = Add(v0, bv)", dtype=dtype))
    assert pack_projections(graph) == 1
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
    open_session(ir.to_proto(graph), device, options=options)
    assert "Concat" not in {node.op_type for node in onnx.load(tmp_path / "loaded.onnx").graph.node}


def test_a_node_that_only_reads_its_keys_keeps_three_projections(tmp_path):
    class Lengths(Encoder):
        def forward(self):
            x, lengths = self.tokens("x", "n"), self.input("lengths", INT64, "batch")
            qkv = (self.linear(x, self.hidden, self.hidden) for _ in range(3))
            heads = {"q_num_heads": self.heads, "kv_num_heads": self.heads}
            return self.op("Attention", *qkv, None, None, None, lengths, **heads)

    source = Lengths(opset=24).save(tmp_path / "m.onnx")
    report = ortops.fuse(source, tmp_path / "fused.onnx", strict=True, pack_qkv=True)
    x = np.random.default_rng(0).standard_normal((2, 5, 64), np.float32)
    feed = {"x": x, "lengths": np.array([5, 3])}
    want, got = (open_session(p, "cpu").run(None, feed)[0] for p in (source, report.destination))
    assert_close(got, want)
