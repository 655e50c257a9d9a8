"""What registering the library changes in a session, and what it leaves alone."""

import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnxruntime as ort
import pytest
from devices import open_session
from onnx import helper
from operators.builders import build
from operators.cases import Case
from operators.checks import check_results
from operators.nodes import Binding, make_model, value_info

import ortops
from ortops._runtime.library import build_info, cuda_architectures

PLAIN = Case("dense", ((5, 1), (2, 1)), "fp32", buffers="growing", query_seqlens=False)
# ORT's kernels refuse this head size, so a result can only be ours.
ONLY_OURS = PLAIN.but(dim=6, rotary=4)


def stock(case):
    return replace(build(case), domain="com.microsoft")


def run(node, session):
    return dict(zip(node.outputs, session.run(None, node.inputs)))


def registered(*overrides):
    options = ort.SessionOptions()
    for override in overrides:
        ortops.register(options, override=override)
    return options


@pytest.mark.parametrize(
    "case",
    [
        ONLY_OURS,
        ONLY_OURS.but(dtype="fp16"),
        ONLY_OURS.but(dtype="bf16", cache="int4", query_seqlens=True),
        Case("paged", ((5, 3), (0, 2)), "fp16", dim=6, block=3, buffers="separate"),
    ],
    ids=["fp32", "fp16", "bf16-int4", "paged"],
)
def test_override_runs_stock_nodes_on_our_kernels(case, device):
    node = stock(case)
    session = open_session(node.model(), device, options=registered(True), library=False)
    check_results(case, node, Binding(node, session, device).run())


def test_without_override_stock_nodes_are_untouched():
    node, refused = stock(PLAIN), stock(ONLY_OURS)
    open_session(node.model(), "cpu", override=True)  # another session's override does not spread
    alone = run(node, open_session(node.model(), "cpu", library=False))
    beside = run(node, open_session(node.model(), "cpu"))
    np.testing.assert_array_equal(beside["output"], alone["output"])
    with pytest.raises(Exception, match="head_size"):
        run(refused, open_session(refused.model(), "cpu"))


def test_override_has_only_the_runtimes_own_inputs():
    with pytest.raises(Exception, match="input size 18"):
        open_session(stock(PLAIN.but(key_mask="left")).model(), "cpu", override=True)


def test_override_keeps_the_other_operators_of_its_domain():
    node = helper.make_node("QuickGelu", ["x"], ["y"], domain="com.microsoft", alpha=0.0)
    values = [value_info(name, np.float32, 1) for name in "xy"]
    model = make_model([node], values[:1], values[1:], "com.microsoft")
    (y,) = open_session(model, "cpu", override=True).run(None, {"x": np.float32([2, -4])})
    np.testing.assert_allclose(y, [1, -2], rtol=1e-6)


@pytest.mark.parametrize("overrides", [(False, False), (True,), (True, True), (False, True, False)])
def test_registering_again_is_harmless(overrides):
    options = registered(*overrides)
    for node in [build(ONLY_OURS), stock(ONLY_OURS)][: 1 + any(overrides)]:
        session = ort.InferenceSession(
            node.model().SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
        check_results(ONLY_OURS, node, run(node, session))


def test_the_override_finds_the_library_beside_it(tmp_path):
    """In another process, since this one has the library loaded already."""
    folder = tmp_path / "modèle copié"
    folder.mkdir()
    override = shutil.copy(ortops.get_library_path(override=True), folder)
    load = [sys.executable, "-c", "import ctypes, sys; ctypes.CDLL(sys.argv[1])", override]
    assert "libortops.so" in subprocess.run(load, capture_output=True, text=True).stderr
    shutil.copy(ortops.get_library_path(), folder)
    subprocess.run(load, check=True)


@pytest.mark.parametrize("override", [False, True])
@pytest.mark.parametrize("ours_first", [False, True])
def test_works_beside_onnxruntime_extensions(override, ours_first):
    extensions = pytest.importorskip("onnxruntime_extensions")
    paths = [extensions.get_library_path(), ortops.get_library_path(override)]
    options = ort.SessionOptions()
    for path in paths[::-1] if ours_first else paths:
        options.register_custom_ops_library(path)
    node = stock(ONLY_OURS) if override else build(ONLY_OURS)
    model = node.model()
    model.opset_import.append(helper.make_opsetid("ai.onnx.contrib", 1))
    model.graph.node.append(helper.make_node("StringUpper", ["a"], ["b"], domain="ai.onnx.contrib"))
    model.graph.input.append(value_info("a", object, 1))
    model.graph.output.append(value_info("b", object, 1))
    session = open_session(model, "cpu", options=options, library=False)
    *results, upper = session.run(None, node.inputs | {"a": np.array(["quiet"], object)})
    assert list(upper) == ["QUIET"]
    check_results(ONLY_OURS, node, dict(zip(node.outputs, results)))


def test_the_library_describes_itself():
    assert build_info()["version"] == ortops.__version__
    assert build_info()["cpu_kernels"] in ("avx512", "avx2", "portable")
    assert all(re.fullmatch(r"(sm|compute)_\d+[af]?", name) for name in cuda_architectures())


def test_a_missing_library_is_named(monkeypatch, tmp_path):
    find = ortops.get_library_path
    monkeypatch.setattr(ortops, "__path__", [str(tmp_path)])
    with pytest.raises(ortops.OrtopsError, match=r"libortops\.so is missing"):
        find()
