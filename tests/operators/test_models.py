"""The models under models/ give their stored outputs."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from devices import open_session

from operators.checks import rounding_of, wide
from operators.nodes import SIGNATURES, Binding, Node

MODELS = sorted((Path(__file__).parents[2] / "models").glob("*/model.onnx"))
EACH_MODEL = pytest.mark.parametrize("path", MODELS, ids=lambda path: path.parent.name)


def load(path):
    graph = onnx.load(path).graph

    def tensors(kind, values):
        files = (path.parent / "test_data_set_0" / f"{kind}_{i}.pb" for i in range(len(values)))
        arrays = (onnx.numpy_helper.to_array(onnx.load_tensor(file)) for file in files)
        return {value.name: x for value, x in zip(values, arrays)}

    inputs, outputs = tensors("input", graph.input), tensors("output", graph.output)
    attributes = {a.name: onnx.helper.get_attribute_value(a) for a in graph.node[0].attribute}
    attributes = {k: x.decode() if isinstance(x, bytes) else x for k, x in attributes.items()}
    shapes = {name: (x.shape, x.dtype) for name, x in outputs.items()}
    return Node(graph.node[0].op_type, inputs, attributes, shapes), outputs


def assert_close(results, outputs):
    """The tolerances that models/README.md promises."""
    for name, expected in outputs.items():
        if expected.dtype.kind in "iu" or ("cache_out" in name and expected.itemsize == 1):
            np.testing.assert_array_equal(wide(results[name]), wide(expected), name)
        elif expected.itemsize == 1:  # one float8 step, and the 16-bit arithmetic before it
            np.testing.assert_allclose(wide(results[name]), wide(expected), 1 / 8, 8, err_msg=name)
        else:
            limit = max(4 * rounding_of(expected.dtype), 1e-5)
            np.testing.assert_allclose(
                wide(results[name]), wide(expected), limit, limit, err_msg=name
            )


@EACH_MODEL
def test_model_gives_its_outputs(path, device):
    node, outputs = load(path)
    assert_close(Binding(node, open_session(path, device), device).run(), outputs)


@EACH_MODEL
def test_stored_outputs_are_the_references(path):
    onnx.checker.check_model(path)
    node, outputs = load(path)
    assert_close(node.reference(), outputs)


def test_every_operator_has_a_model():
    assert {load(path)[0].op for path in MODELS} == set(SIGNATURES)
