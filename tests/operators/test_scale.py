"""Offsets beyond 32 bits, a million tokens, and the memory that a run borrows."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
from devices import Buffer

from operators.builders import build, gradient_node
from operators.cases import Case, decodes, prompts
from operators.checks import check, check_results
from operators.nodes import CACHES, Binding

MEBIBYTE = 2**20
DECODE, PREFILL = ((70, 1), (300, 2)), ((70, 1), (40, 150))
# One test runs these in turn, since each takes up to 9 GB of a GPU. A CPU touches only a few pages.
KERNELS = [
    {"lengths": DECODE, "dim": 128, "rotary": 128},
    {"lengths": PREFILL, "dim": 128, "rotary": 128, "block": 128},
    {"lengths": DECODE, "dim": 128, "cache": "int8"},
    {"lengths": DECODE, "dim": 100},
]
LATENT = {"lengths": DECODE, "latent": True, "heads": (16, 1), "dim": 576, "v_dim": 512}


def test_paged_cache_beyond_two_billion_elements(device):
    for features in (*KERNELS, LATENT):
        case = Case("paged", **features)
        node = build(case)
        first = 2**31 // node.inputs["key_cache"][0].size + 1
        table = node.inputs["block_table"]
        inputs = {"block_table": np.where(table >= 0, table + first, table).astype(np.int32)}
        for name in node.inputs.keys() & CACHES.values():
            x = node.inputs[name]
            inputs[name] = Buffer(device, (first + len(x), *x.shape[1:]), x.dtype, byte=None)
            inputs[name].write(x, at=(first,))
        binding = Binding(node.with_inputs(**inputs), node.session(device), device)
        binding.launch()
        results = {
            name: binding.outputs[name].read(shape, at=(first,) * (name in CACHES))
            for name, (shape, _) in node.outputs.items()
        }
        del binding, inputs
        check_results(case, node, results)


def test_dense_cache_beyond_two_billion_elements(device):
    for features in KERNELS:
        case = Case("dense", heads=(8, 4), tight=True, **features)
        node = build(case)
        batch, heads, rows, size = node.inputs["past_key"].shape
        capacity = 2**31 // ((batch * heads - 1) * size) + 1  # the last head starts past 2^31
        caches, slabs = {}, list(np.ndindex(batch, heads))
        for name in ("past_key", "past_value"):
            x = node.inputs[name]
            caches[name] = Buffer(device, (batch, heads, capacity, size), x.dtype, byte=None)
            for slab in slabs:
                caches[name].write(x[slab], at=slab)
        binding = Binding(node.with_inputs(**caches), node.session(device), device)
        binding.launch()
        results = {"output": binding.outputs["output"].read()}
        for name in ("present_key", "present_value"):
            parts = [binding.outputs[name].read((rows, size), at=slab) for slab in slabs]
            results[name] = np.reshape(parts, (batch, heads, rows, size))
        del binding, caches
        check_results(case, node, results)


@pytest.mark.parametrize("layout", ["dense", "paged"])
def test_decode_on_a_million_tokens(layout, device):
    check(Case(layout, decodes(2**20 + 3), heads=(2, 1), dim=8, rotary=8, lse=True), device)


def test_chunk_after_a_million_tokens(device):
    case = Case("paged", ((2**20, 140),), heads=(2, 1), dim=8, rotary=8, window=300)
    node = build(case)
    results = node.run(device)
    node.inputs["block_table"][:, : (2**20 - 300) // 16] = -1  # spares the reference those keys
    check_results(case, node, results)


def resident(field):
    status = Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+) kB", status)[1]) * 1024


def run_within(limit, node, device):
    """Run `node` with at most `limit` bytes besides its inputs and outputs."""
    if device == "cuda":
        return node.run(device, gpu_mem_limit=limit)
    binding = Binding(node, node.session(device), device)
    Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
    before = resident("VmRSS")
    binding.launch()
    assert resident("VmHWM") - before < limit
    return binding.read()


linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@linux_only
@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_scratch_is_not_queries_times_keys(dtype, device):
    tokens, limit = 8192, 64 * MEBIBYTE  # one head's scores would take 128 MiB or more
    node = build(Case("paged", prompts(tokens), dtype, (2, 1), 16, flat=True, read_only=True))
    results = run_within(limit, node, device)
    np.testing.assert_allclose(results["lse"][:, 0], np.log1p(np.arange(tokens)), atol=1e-5)

    ones = np.ones_like(results["output"])
    gradients = run_within(limit, gradient_node(node, ones, results), device)
    # Each query's probabilities sum to one.
    total = gradients["value_cache_grad"].astype(np.float64).sum(axis=(0, 1, 2))
    np.testing.assert_allclose(total, 2 * tokens, rtol=1e-2)


def tightest_binding(node, device):
    """A binding whose GPU arena has at most twice the room that one step needs."""
    for limit in 2 ** np.arange(20, 29):
        binding = Binding(node, node.session(device, gpu_mem_limit=limit), device)
        try:
            binding.launch()
        except Exception as error:
            assert "alloc" in str(error).lower() or "memory" in str(error), error
        else:
            return binding
    pytest.fail("one small step takes more than 256 MiB")


@linux_only
@pytest.mark.parametrize("layout", ["dense", "paged"])
def test_memory_does_not_grow_over_ten_thousand_steps(layout, device):
    case = Case(layout, decodes(600, 20), heads=(4, 1), dim=16, rotary=16, position_ids=True)
    node = build(case)
    binding = tightest_binding(node, device)
    for step in range(10_100):
        if step == 100:
            before = resident("VmRSS")
        binding.launch()
    assert resident("VmRSS") - before < 2 * MEBIBYTE
    check_results(case, node, binding.read())
