"""What only the CPU back end has: vector loops for each processor, and ORT's thread pool."""

import numpy as np
import onnxruntime as ort
import pytest
from operators.builders import build
from operators.cases import DTYPES, GROUP_FORMATS, SCALED_CACHES, Case, decodes
from operators.checks import assert_same_bits, check, gradient_mismatches
from operators.nodes import Node, ints

from ortops._runtime.library import build_info

# A decode with split keys, a few tokens, and a chunk of several blocks.
MIXED = ((1100, 1), (40, 3), (30, 70))
CASES = {
    **{dtype: Case("dense", MIXED, dtype, rotary=32, norm="qk", lse=True) for dtype in DTYPES},
    **{
        cache: Case("paged", MIXED, cache=cache, dim=44)
        for cache in (*SCALED_CACHES, *GROUP_FORMATS)
    },
    **{f"group{g}": Case("paged", decodes(1, 99), "fp32", (g, 1), dim=40) for g in range(1, 13)},
    "every-width": Case("dense", MIXED, "fp32", dim=120),
    "odd-sizes": Case("paged", MIXED, "fp32", dim=5, v_dim=19, block=7),
    "softcap": Case("dense", MIXED, "fp32", softcap=3.0, sink="heads", window=600),
    "in-place": Case("dense", MIXED, "fp32", dim=48, bias="bnsk", window=100, rotary=16),
    "one-lane": Case("dense", decodes(3, 203), "fp32", (2, 2), dim=32, bias="bnsk", sink="heads"),
    "holes": Case("dense", MIXED, "fp16", key_mask="holes", bias="bnsk", qk_output=2, poison=True),
}


KERNELS = ["portable", "avx2", "avx512"]


@pytest.fixture(params=KERNELS)
def kernels(request, monkeypatch):
    if KERNELS.index(request.param) > KERNELS.index(build_info()["cpu_kernels"]):
        pytest.skip(f"this processor has no {request.param}")
    monkeypatch.setenv("ORTOPS_CPU_KERNELS", request.param)


@pytest.mark.sanitize
@pytest.mark.parametrize("name", CASES)
def test_forward(name, kernels):
    check(CASES[name], "cpu")


@pytest.mark.sanitize
def test_backward(kernels):
    case = Case("paged", MIXED, "fp32", dim=20, read_only=True, softcap=3.0, shared_blocks=True)
    check(case, "cpu", gradient_mismatches)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_every_16_bit_value_passes_through_unchanged(dtype, kernels):
    """A query with one key returns its value, subnormals, infinities and NaN included."""
    value = np.arange(1 << 16, dtype=np.uint16).view(DTYPES[dtype]).reshape(-1, 512)
    zeros, offsets = np.zeros((len(value), 4), value.dtype), ints(range(len(value) + 1))
    inputs = {"query": zeros, "key": zeros, "value": value}
    inputs |= {"cumulative_query_length": offsets, "cumulative_key_length": offsets}
    heads = {"num_heads": 1, "kv_num_heads": 1}
    node = Node("RaggedAttention", inputs, heads, {"output": (value.shape, value.dtype)})
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(node.run("cpu")["output"].astype("f4"), value.astype("f4"))


def test_an_unknown_kernel_setting_is_refused(monkeypatch):
    monkeypatch.setenv("ORTOPS_CPU_KERNELS", "fastest")
    with pytest.raises(Exception, match="ORTOPS_CPU_KERNELS is 'fastest'; expected 'portable'"):
        build(CASES["fp32"]).session("cpu")


def test_bits_do_not_depend_on_the_number_of_threads():
    node, results = build(CASES["fp32"]), []
    for threads in (1, 5):
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        results.append(node.run("cpu", options=options))
    assert_same_bits(*results)
