"""Output types and shapes, as ONNX Runtime's optimizers get to see them."""

import numpy as np
import onnxruntime as ort
import pytest
from devices import open_session
from onnx import helper, numpy_helper
from operators.builders import build
from operators.cases import Case
from operators.nodes import Node, ints, make_model

STEP = ((5, 2), (1, 2))


def gradient():
    forward = build(Case("paged", STEP, "fp16", v_dim=32, read_only=True, lse=True))
    results = forward.run("cpu")
    inputs = forward.inputs | {name: results[name] for name in ("output", "lse")}
    inputs.pop("attention_metadata", None)
    sources = {f"{name}_grad": inputs[name] for name in ("query", "key_cache", "value_cache")}
    outputs = {name: (x.shape, x.dtype) for name, x in sources.items()}
    inputs["output_grad"] = results["output"]
    return Node("PagedAttentionGrad", inputs, forward.attributes, outputs)


def merge(*tokens):
    output, lse = np.ones((*tokens, 16), np.float16), np.zeros((*tokens, 2), np.float32)
    inputs = {"output_a": output, "lse_a": lse, "output_b": output, "lse_b": lse}
    outputs = {"output": (output.shape, output.dtype), "lse": (lse.shape, lse.dtype)}
    return Node("MergeAttention", inputs, {}, outputs)


def of(layout, lengths=STEP, **features):
    return lambda: build(Case(layout, lengths, "fp16", **{"buffers": "separate"} | features))


NODES = {
    "growing": of("dense", buffers="growing", v_dim=32, lse=True, qk_output=1),
    "packed-gated": of("dense", packed=True, gate=True),
    "packed-int4-no-past": of("dense", ((0, 3),), packed=True, cache="int4", buffers="no_past"),
    "packed-int4": of("dense", packed=True, cache="int4"),
    "output-only": of("dense", buffers="no_present"),
    "paged-packed": of("paged", packed=True, lse=True),
    "paged-groups": of("paged", cache="uint3", v_dim=32),
    "paged-read-only": of("paged", read_only=True, v_dim=32),
    "latent": of("paged", heads=(4, 1), v_dim=32, latent=True, rope_cache=True, scale=0.1),
    "ragged": of("ragged", v_dim=32, lse=True),
    "merge": lambda: merge(3),
    "merge-dense": lambda: merge(2, 3),
    "gradient": gradient,
}
DECLARATIONS = {
    "exact": lambda name, x: x.shape,
    "symbolic": lambda name, x: [f"{name}_{axis}" for axis in range(x.ndim)],
    "nameless": lambda name, x: [None] * x.ndim,
    "rankless": lambda name, x: None,
}


def untyped_outputs(node, declare, nodes=(), outputs=None):
    inputs = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), declare(name, x)
        )
        for name, x in node.inputs.items()
    ]
    outputs = map(helper.make_empty_tensor_value_info, outputs or node.outputs)
    return make_model([node.proto(), *nodes], inputs, list(outputs))


@pytest.mark.parametrize("declaration", DECLARATIONS)
@pytest.mark.parametrize("name", NODES)
def test_no_optimization_level_changes_an_outputs_shape_or_type(name, declaration):
    node = NODES[name]()
    shapes = [helper.make_node("Shape", [name], [f"{name}_shape"]) for name in node.outputs]
    copies = [helper.make_node("Identity", [name], [f"{name}_copy"]) for name in node.outputs]
    wanted = [reader.output[0] for reader in shapes + copies]
    model = untyped_outputs(node, DECLARATIONS[declaration], shapes + copies, wanted)
    for level in ort.GraphOptimizationLevel.__members__.values():
        options = ort.SessionOptions()
        options.graph_optimization_level = level
        results = open_session(model, "cpu", options=options).run(None, node.inputs)
        found = zip(map(tuple, results[: len(shapes)]), (x.dtype for x in results[len(shapes) :]))
        assert list(found) == list(node.outputs.values())


@pytest.mark.parametrize("name", NODES)
def test_known_input_shapes_give_every_size_but_the_total_length(name):
    node = NODES[name]()
    session = open_session(untyped_outputs(node, DECLARATIONS["exact"]), "cpu")
    for output in session.get_outputs():
        expected = list(node.outputs[output.name][0])
        open_axis = {"present_key": 2, "present_value": 2, "output_qk": 3}.get(output.name)
        if open_axis:
            expected[open_axis] = output.shape[open_axis]
            assert isinstance(expected[open_axis], str)
        assert output.shape == expected, output.name


def test_presents_of_two_nodes_are_not_taken_to_be_equally_long():
    """ORT reuses a buffer for a later tensor whose symbolic shape is the same."""
    node = NODES["growing"]().with_outputs(lse=None, output_qk=None).with_attributes(qk_output=None)
    rows = node.outputs["present_key"][0][2]
    second = node.proto()
    second.input[0], second.input[6] = "query_again", "longer"
    second.output[:] = ["output_2", "key_2", "value_2"]
    nodes = [
        helper.make_node("ReduceMax", ["present_key"], ["peak"], keepdims=0),
        helper.make_node("Min", ["query", "peak"], ["query_again"]),
        helper.make_node("Constant", [], ["longer"], value=numpy_helper.from_array(ints(rows + 4))),
        second,
        helper.make_node("Shape", ["key_2"], ["shape"]),
    ]
    model = untyped_outputs(node, DECLARATIONS["exact"], nodes, ["shape"])
    (shape,) = open_session(model, "cpu").run(None, node.inputs)
    assert shape[2] == rows + 4
