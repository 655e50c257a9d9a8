"""The reference and our kernels against ONNX Runtime's own, wherever it defines the result."""

from dataclasses import replace

import numpy as np
import pytest

from operators.builders import build
from operators.cases import DTYPES, Case, decodes, prompts
from operators.checks import check_results, mismatch, rounding_of, tolerance, wide

RAGGED = ((0, 9), (40, 3), (17, 0), (150, 1))
CONTEXTS = decodes(1, 33, 300)


def dense(lengths, **features):
    return Case("dense", lengths, **{"query_seqlens": False, "tight": True} | features)


EVERYWHERE = {
    "first-prompt": dense(prompts(21, 8), rotary=64),
    "no-past": dense(prompts(21, 8), buffers="no_past", packed=True),
    "later-prompt": dense(((30, 7),), rotary=32, interleaved=True),
    "decode": dense(CONTEXTS, rotary=64, packed=True),
    "growing": dense(CONTEXTS, buffers="growing", scale=0.25),
    "query-seqlens": dense(RAGGED, query_seqlens=True, rotary=64),
    "window": dense(((30, 7),), window=5, softcap=2.0),
    "position-ids": dense(decodes(9, 33), rotary=64, position_ids=True),
    "int8": dense(CONTEXTS, cache="int8", exact=True, rotary=64),
    "int4": dense(CONTEXTS, cache="int4", exact=True, per_channel="kv"),
}
# ORT's CUDA kernel refuses these, or miscounts the sink.
CPU_ONLY = {
    "non-causal": dense(prompts(21, 8), causal=False),
    "sink": dense(CONTEXTS, sink="both"),
    "smooth": dense(RAGGED, query_seqlens=True, sink="smooth"),
    "bias": dense(((30, 7),), bias="nsk", softcap=2.0),
    "scores": dense(((30, 7),), qk_output=1, window=9, softcap=2.0),
    "probabilities": dense(decodes(20, 33), qk_output=2, sink="heads", bias="bsk"),
    "shared-kv": dense(((30, 7),), shared_kv=True, rotary=64, buffers="separate"),
    "int8-prompt": dense(prompts(21, 8), cache="int8", per_channel="kv", exact=True),
    "window-cache": dense(decodes(3, 12, 13, 18, 77), window=8, window_rows=12, rotary=64),
    "window-cache-long-step": dense(((13, 30),), window=8, window_rows=11),
}
CUDA_ONLY = {
    "norm": dense(CONTEXTS, norm="qk", rotary=64),
    "fp8": dense(CONTEXTS, cache="fp8", exact=True),
    "paged": Case("paged", RAGGED, block=256, rotary=64, window=20, softcap=2.0),
    "paged-b16": Case("paged", RAGGED, packed=True, slot_mapping="natural"),
    "paged-sink": Case("paged", RAGGED, block=256, sink="heads", norm="qk"),
    "paged-int8": Case("paged", CONTEXTS, cache="int8", per_channel="kv", exact=True),
    "paged-int4": Case("paged", CONTEXTS, cache="int4", exact=True),
    "latent": Case(
        "paged", RAGGED, latent=True, heads=(4, 1), dim=576, v_dim=512, rotary=64, rotary_offset=512
    ),
}


def real_rows(case, results):
    """ORT leaves padded rows undefined. Ours are zero."""
    if case.layout == "dense":
        for b, count in enumerate(case.counts):
            results["output"][b, count:] = 0
    return results


def run_on_ort(case, node, device):
    return real_rows(case, replace(node, domain="com.microsoft").run(device))


@pytest.mark.parametrize("name", [*EVERYWHERE, *CPU_ONLY])
def test_reference_states_what_ort_computes(name):
    case = (EVERYWHERE | CPU_ONLY)[name].but(dtype="fp32")
    node = build(case)
    check_results(case, node, run_on_ort(case, node, "cpu"))


def compare(case, device):
    node, dtype = build(case), DTYPES[case.dtype]
    ours, theirs = node.run(device), run_on_ort(case, node, device)
    # Each side has the usual tolerance against the truth.
    limit = 2 * tolerance(
        node.reference()["output"], node.reference(precision=dtype)["output"], dtype
    )
    axes = "seq tok ch" if case.layout == "dense" else "tok ch"
    assert mismatch("output", ours["output"], theirs["output"], limit, axes) is None

    for name in ours.keys() - {"output", "output_qk"}:
        a, b = wide(ours[name]), wide(theirs[name])
        if case.layout == "dense":
            unused = np.arange(a.shape[2]) >= np.minimum(case.totals, a.shape[2])[:, None]
            if case.window_rows:
                unused |= np.arange(a.shape[2]) >= case.window
            a, b = (np.where(unused[:, None, :, None], 0, x) for x in (a, b))
        limit = 0 if case.cache else 4 * rounding_of(dtype) * np.abs(b).max()
        assert mismatch(name, a, b, limit, "axis0 axis1 axis2 ch") is None


@pytest.mark.parametrize("name", EVERYWHERE)
def test_same_results_as_ort(name, device):
    compare(EVERYWHERE[name].but(dtype="fp16" if device == "cuda" else "fp32"), device)


@pytest.mark.parametrize("name", CPU_ONLY)
def test_same_results_as_ort_on_cpu(name):
    compare(CPU_ONLY[name].but(dtype="fp32"), "cpu")


@pytest.mark.parametrize("name", CUDA_ONLY)
def test_same_results_as_ort_on_gpu(name, gpu):
    compare(CUDA_ONLY[name], gpu)
