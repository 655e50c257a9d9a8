"""Our operators' names against the installed ONNX Runtime's, and against the library itself."""

import warnings
from dataclasses import replace

import onnx_ir as ir
import onnxruntime as ort
import pytest
from operators.builders import build
from operators.cases import Case
from operators.nodes import SIGNATURES

import ortops
from ortops._runtime import schemas
from ortops._runtime.library import build_info

STEP = ((3, 2),)


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_library_lists_the_public_inputs_and_outputs(name):
    listed = build_info()["operators"][name]
    assert (" ".join(listed["inputs"]), " ".join(listed["outputs"])) == SIGNATURES[name]


def test_ours_have_everything_that_the_installed_runtime_has():
    assert sorted(schema.name for schema in schemas.stock_schemas()) == list(schemas.OVERRIDDEN)
    assert schemas.find_gaps(build_info()["operators"]) == []
    with warnings.catch_warnings(action="error"):
        ortops.register(ort.SessionOptions(), override=True)


@pytest.mark.parametrize(
    "case",
    [Case("dense", STEP), Case("paged", STEP, cache="uint4"), Case("ragged", STEP)],
    ids=lambda case: case.layout,
)
def test_the_kernel_reads_every_listed_attribute_and_checks_its_type(case):
    node = build(case)
    for name in schemas.attributes_of(node.op):
        with pytest.raises(Exception, match=f"attribute '{name}' is a list"):
            node.with_attributes(**{name: [0.5]}).session("cpu")


def test_register_warns_of_what_a_newer_runtime_adds(monkeypatch):
    stock = schemas.stock_schemas()[0]
    newer = replace(
        stock,
        inputs=(*stock.inputs, "new_input"),
        outputs=(*stock.outputs, "new_output"),
        attributes=stock.attributes | {"new_attribute"},
    )
    monkeypatch.setattr(schemas, "stock_schemas", lambda: [newer])
    named = "input 'new_input', output 'new_output', attribute 'new_attribute'"
    with pytest.warns(RuntimeWarning, match=f"{stock.name} has {named}"):
        ortops.register(ort.SessionOptions(), override=True)
    with warnings.catch_warnings(action="error"):
        ortops.register(ort.SessionOptions())


def model_with(node, place):
    graph = ir.Graph([], [], nodes=[node])
    if place == "graph":
        return ir.Model(graph, ir_version=10)
    if place == "branch":
        return model_with(ir.node("If", [], {"then_branch": graph}), "graph")
    function = ir.Function("local", "Layer", graph=graph, attributes=[])
    return ir.Model(ir.Graph([], [], nodes=[]), ir_version=10, functions=[function])


@pytest.mark.parametrize("place", ["graph", "branch", "function"])
@pytest.mark.parametrize("domain", ["ortops", "com.microsoft"])
def test_an_unknown_attribute_is_refused_wherever_the_node_is(domain, place):
    def model(op_type, **attributes):
        return model_with(ir.node(op_type, [], attributes, domain=domain, name="layer0"), place)

    schemas.refuse_unknown_attributes(model("PagedAttention", num_heads=2, is_causal=0))
    schemas.refuse_unknown_attributes(model("MatMulNBits", bits=4))
    with pytest.raises(ortops.OrtopsError, match="node 'layer0' has attribute 'causal', which"):
        schemas.refuse_unknown_attributes(model("PagedAttention", num_heads=2, causal=0))
