"""The standard ONNX that stands for CUDA's operators, against NumPy. On a GPU, those too."""

from itertools import pairwise

import numpy as np
import onnx_ir as ir
import pytest
from devices import open_session

from ortops.passes.fallbacks import FALLBACK, define_fallbacks, use_cuda_kernels


def run(device, operator, arrays, outputs=1, **attributes):
    """The results of the fallback and, on CUDA, of ORT's kernel."""
    values = [
        None if x is None else ir.val(f"in{i}", ir.DataType.from_numpy(x.dtype), x.shape)
        for i, x in enumerate(arrays)
    ]
    node = ir.node(operator, values, attributes, domain=FALLBACK, num_outputs=outputs)
    for output in node.outputs:
        output.dtype = ir.DataType.FLOAT
    graph = ir.Graph(filter(None, values), node.outputs, nodes=[node], opset_imports={"": 18})
    graph.name, model = "one node", ir.Model(graph, ir_version=10)
    define_fallbacks(model)
    feed = {value.name: x for value, x in zip(values, arrays) if value}
    options = {"use_tf32": 0} if device == "cuda" else {}
    yield open_session(ir.to_proto(model), device, **options).run(None, feed)
    if device == "cuda":
        use_cuda_kernels(model)
        yield open_session(ir.to_proto(model), device, **options).run(None, feed)


def normal(*shapes):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


@pytest.mark.parametrize("activation", ["none", "silu"])
def test_a_convolution_reads_each_sequences_own_state(device, activation):
    edges = np.int32([0, 1, 7, 9, 12])  # shorter than the state, longer, and just as long
    x, weight, bias, state = normal((12, 8), (8, 1, 4), (8,), (4, 8, 3))
    histories = [np.hstack([past, x[a:b].T]) for past, (a, b) in zip(state, pairwise(edges))]
    windows = np.hstack([np.lib.stride_tricks.sliding_window_view(h, 4, 1) for h in histories])
    want = (windows * weight).sum(-1).T + bias
    want = want / (1 + np.exp(-want)) if activation == "silu" else want
    inputs = [x, weight, edges, bias, state]
    for got, kept in run(device, "VarlenCausalConvWithState", inputs, 2, activation=activation):
        np.testing.assert_allclose(got, want, atol=1e-5)
        np.testing.assert_array_equal(kept, [history[:, -3:] for history in histories])


def test_experts_with_gelu(device):
    x, logits, gate_up, down = normal((5, 32), (5, 6), (6, 64, 32), (6, 32, 32))
    gate_up, down = gate_up / 6, down / 6
    chosen = np.argsort(logits)[:, -2:]
    weights = np.exp(np.take_along_axis(logits, chosen, 1))
    projected = np.einsum("tkoi,ti->tko", gate_up[chosen], x)
    gate, up = projected[..., ::2], projected[..., 1::2]
    hidden = up * gate * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) / 2
    want = np.einsum("tkoi,tki,tk->to", down[chosen], hidden, weights / weights.sum(1)[:, None])
    settings = {"activation_type": "geglu", "swiglu_fusion": 1, "normalize_routing_weights": 1}
    for (got,) in run(device, "MoE", [x, logits, gate_up, None, down], k=2, **settings):
        np.testing.assert_allclose(got, want, atol=1e-4)
