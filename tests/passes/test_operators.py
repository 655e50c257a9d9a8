"""The standard Attention operator, and ONNX Runtime's MultiHeadAttention."""

import warnings

import numpy as np
import onnx
import pytest
from devices import Buffer, open_session
from onnx.backend.test.case.node import collect_testcases

import ortops
from passes.decoder import Decoder
from passes.running import assert_close, attention_nodes, fuse_and_compare

TOLERANCES = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}


@pytest.fixture(scope="module")
def node_tests():
    """ONNX's own tests of the operator, less those that ask for its scores."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases("Attention")
    nodes = [case for case in cases if case.model.graph.node[0].op_type == "Attention"]
    return [case for case in nodes if not "".join(case.model.graph.node[0].output[3:])]


def run_bound(session, device, inputs, like):
    """`session.run` takes no bf16 arrays, so the tensors are bound by address."""
    binding = session.io_binding()
    given = [Buffer.of(device, array) for array in inputs]
    results = [Buffer(device, array.shape, array.dtype) for array in like]
    for value, buffer in zip(session.get_inputs(), given):
        buffer.bind(binding.bind_input, value.name)
    for value, buffer in zip(session.get_outputs(), results):
        buffer.bind(binding.bind_output, value.name)
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    return [buffer.read() for buffer in results]


def test_onnxs_node_tests_are_fused_and_right(node_tests, device, tmp_path):
    assert len(node_tests) >= 50
    for case in node_tests:
        onnx.save(case.model, source := tmp_path / f"{case.name}.onnx")
        fused = ortops.fuse(source, tmp_path / "fused.onnx", strict=True).destination
        inputs, expected = case.data_sets[0]
        results = run_bound(open_session(fused, device), device, inputs, expected)
        for got, want in zip(results, expected):
            error = np.abs(got.astype(np.float32) - want.astype(np.float32)).max()
            assert error <= TOLERANCES[want.dtype.name], case.name


STATIC_CACHE = """
<ir_version: 12, opset_import: ["": 24]>
step (float[b, 4, s, 16] q, float[b, 2, s, 16] k, float[b, 2, s, 16] v,
      float[b, 2, 200, 16] keys, float[b, 2, 200, 16] values, int64[b] starts, int64[b] lengths)
      => (float[b, 4, s, 16] y, float[b, 2, 200, 16] new_keys, float[b, 2, 200, 16] new_values) {
    new_keys = TensorScatter (keys, k, starts)
    new_values = TensorScatter (values, v, starts)
    y = Attention <is_causal = 1> (q, new_keys, new_values, , , , lengths)
}"""


@pytest.mark.parametrize("new", [1, 5])
def test_a_static_cache_is_read_in_place_up_to_each_length(tmp_path, device, new):
    onnx.save(onnx.parser.parse_model(STATIC_CACHE), source := tmp_path / "m.onnx")
    report = ortops.fuse(source, tmp_path / "fused.onnx", strict=True)
    assert {"causal mask", "key lengths"} <= set(report.blocks[0].absorbed)
    assert attention_nodes(report.destination)[0].input[3:5] == ["new_keys", "new_values"]

    random, starts = np.random.default_rng(0), np.array([0, 17, 195])
    sizes = {"q": (4, new), "k": (2, new), "v": (2, new), "keys": (2, 200), "values": (2, 200)}
    feed = {
        name: random.standard_normal((3, *size, 16), np.float32) for name, size in sizes.items()
    }
    feed |= {"starts": starts, "lengths": starts + new}
    expected = open_session(source, "cpu").run(None, feed)
    for got, want in zip(open_session(report.destination, device).run(None, feed), expected):
        assert_close(got, want)


def test_multi_head_attention_with_a_past_appends_in_place(tmp_path):
    class MultiHead(Decoder):
        def attention(self, x, layer, pasts):
            qkv = (self.linear(x, self.hidden, self.hidden) for _ in range(3))
            inputs = *qkv, None, self.op("Cast", self.mask, to=6), None, *pasts
            options = {"domain": "com.microsoft", "num_heads": self.heads, "unidirectional": 1}
            mixed, *presents = self.op("MultiHeadAttention", *inputs, outputs=3, **options)
            self.presents += presents
            return mixed

    report = fuse_and_compare(MultiHead(kv_heads=4).save(tmp_path / "m.onnx"), strict=True)
    assert set(report.blocks[0].absorbed) == {"cache append", "scale", "causal mask", "padding"}
    assert report.in_place
