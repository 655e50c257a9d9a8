"""Corners of the contract, with results worked out on paper. They pin the reference too."""

import ml_dtypes
import numpy as np
import pytest

from operators.builders import build
from operators.cases import DTYPES, GROUP_FORMATS, Case, decodes, prompts
from operators.checks import check, check_results, wide
from operators.nodes import Binding, ints

LAYOUTS = pytest.mark.parametrize("layout", ["dense", "paged"])
# Shapes for the decode, prefill and generic kernels.
KERNELS = pytest.mark.parametrize(
    "shape",
    [
        {"lengths": ((200, 2), (0, 3)), "dtype": "fp16"},
        {"lengths": ((30, 150),), "dtype": "fp16"},
        {"lengths": ((30, 20),), "dtype": "fp32"},
    ],
    ids=["decode", "prefill", "generic"],
)


def both_results(node, device):
    return node.reference(), node.run(device)


def append_one_row(values, dtype, **features):
    """A paged node that writes `values` as K and V, and the index of that row in the caches."""
    node = build(Case("paged", decodes(1), dtype, heads=(1, 1), dim=len(values), **features))
    row = np.array([values], DTYPES[dtype])
    return node.with_inputs(key=row, value=row), (node.inputs["block_table"][0, 0], 0, 0)


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
@pytest.mark.parametrize(
    ("cache", "scale", "values", "stored"),
    [
        ("int8", 0.5, [0.25, 0.75, -0.25, -1.25, 64, -70, 3, 0], [0, 2, 0, 254, 127, 128, 6, 0]),
        ("int4", 0.5, [0.25, 0.75, -9, 9, -1.25, 0, 3.5, -4], [0xA8, 0xF0, 0x86, 0x0F]),
        ("fp8", 2.0, [2, -2, 1000, -1000, 34, 38, 2**-8, 0], [56, 184, 126, 254, 88, 90, 1, 0]),
        ("int8", 0.0, [1, -1, 0, 5] * 2, [0] * 8),
        ("int4", 0.0, [1, -1, 0, 5] * 2, [0x88] * 4),
    ],
)
def test_codes_round_to_even_and_saturate(cache, scale, values, stored, dtype, device):
    node, row = append_one_row(values * 8, dtype, cache=cache)
    scale = np.float32([scale])
    for results in both_results(node.with_inputs(k_scale=scale, v_scale=scale), device):
        for name in ("key_cache_out", "value_cache_out"):
            assert results[name][row].view(np.uint8).tolist() == stored * 8


@pytest.mark.parametrize(
    ("cache", "group", "values", "stored", "params"),
    [
        ("uint2", 4, [1, 2.5, 3.5, 4, 7, 7], [0b11_10_10_00, 0], [[1, 1], [0, 7]]),
        ("uint3", 4, [-2, 12, 8, 1], [0b01_111_000, 0b010_1], [[2, -2]]),
        ("uint4", 32, [0, 15, 0.5, 1.5] * 16, [0xF0, 0x20] * 16, [[1, 0]] * 2),
        ("uint5", 4, [0, 31, 1, 16], [0b111_00000, 0b0_00001_11, 0b1000], [[1, 0]]),
        ("uint6", 4, [63, 0, 33, 2], [0b00_111111, 0b0001_0000, 0b000010_10], [[1, 0]]),
        ("uint8", 32, [-1, 126.5, 0.25, 0.75] * 16, [0, 255, 2, 4] * 16, [[0.5, -1]] * 2),
        ("float4e2m1", 4, [-12, 1, 5, 10], [0x1F, 0x64], [[2, 0]]),
        ("float8e4m3fn", 4, [224, -0.5, 8.5, 0], [126, 184, 88, 0], [[0.5, 0]]),
        ("float8e5m2", 4, [-57344, 1, 9, 0], [251, 60, 72, 0], [[1, 0]]),
    ],
)
def test_group_codes_and_parameters(cache, group, values, stored, params, device):
    node, row = append_one_row(values, "fp16", cache=cache, group=group, flat=True)
    for results in both_results(node, device):
        for side, name in zip("kv", ("key_cache_out", "value_cache_out")):
            assert results[name][row].tolist() == stored
            assert results[f"{side}_group_params_out"][row].tolist() == params


@pytest.mark.parametrize("cache", ["uint4", "uint8", GROUP_FORMATS[-2]])
def test_reads_group_parameters_that_the_caller_wrote(cache, device):
    case = Case("paged", decodes(90), cache=cache, read_only=True)
    node = build(case)
    # A negative scale, and an offset on a float format: the operator derives neither.
    params = node.inputs["v_group_params"] * np.float16([-1, 1]) + np.float16([0, 0.5])
    node = node.with_inputs(v_group_params=params)
    check_results(case, node, node.run(device))


@LAYOUTS
@pytest.mark.parametrize("total", [512, 2048])
def test_sink_counts_once_however_the_keys_are_split(layout, total, device):
    node = build(Case(layout, decodes(total), "fp16", flat=True))
    values = [name for name in ("value", "past_value", "value_cache") if name in node.inputs]
    ones = {name: np.ones_like(node.inputs[name]) for name in values}
    node = node.with_inputs(head_sink=np.full(4, np.log(total), np.float16), **ones)
    for results in both_results(node, device):
        np.testing.assert_allclose(results["output"], 0.5, atol=1e-3)
        np.testing.assert_allclose(results["lse"], np.log(2 * total), atol=2e-3)


@KERNELS
def test_scores_beyond_fp16_pick_the_best_key(shape, device):
    case = Case("ragged", **shape, causal=False, scale=1.0, lse=True)
    node = build(case)
    query, key = (np.zeros_like(node.inputs[name]) for name in ("query", "key"))
    query[:], key[:] = 100, 100
    best = node.inputs["cumulative_key_length"][:-1] + 1
    key[best] = 101
    results = node.with_inputs(query=query, key=key).run(device)
    values = node.inputs["value"][np.repeat(best, case.counts)].reshape(-1, 2, 64)
    expected = np.repeat(values, 2, axis=1).reshape(results["output"].shape)
    np.testing.assert_allclose(results["output"], expected, rtol=1e-3, atol=1e-6)
    np.testing.assert_allclose(results["lse"], 100 * 101 * 64, rtol=1e-6)


@KERNELS
@pytest.mark.parametrize("cause", ["bias", "key_mask"])
@pytest.mark.parametrize("sink", ["", "heads"])
def test_rows_that_see_no_key_are_zero(shape, cause, sink, device):
    case = Case("dense", **shape, bias="bnsk", key_mask="left", sink=sink, lse=True)
    node = build(case)
    if cause == "bias":
        node.inputs["attention_bias"][:] = -np.inf
    else:
        node.inputs["key_mask"][:] = False
    for results in both_results(node, device):
        assert not results["output"].any()
        expected = wide(node.inputs["head_sink"]) if sink else np.full(4, -np.inf)
        np.testing.assert_allclose(results["lse"][0, 1], expected, rtol=1e-6)


@KERNELS
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_lowest_finite_bias_masks_like_infinity(shape, dtype, device):
    """Exporters write it for padding. Whole tiles of it come before the first real key."""
    case = Case("dense", **shape | {"dtype": dtype}, bias="k")
    node = build(case)
    bias = node.inputs["attention_bias"]
    bias[:], bias[..., : case.pasts[0]] = 0, -np.inf
    lowest = np.where(np.isinf(bias), ml_dtypes.finfo(bias.dtype).min, bias)
    results = node.with_inputs(attention_bias=lowest).run(device)
    results["output"][1:] = 0  # no real key there: only -inf defines the result
    check_results(case, node, results)


@pytest.mark.parametrize("side", "qk")
def test_each_norm_may_have_its_own_epsilon(side, device):
    case = Case("dense", ((9, 3),), norm="qk")
    node = build(case).with_attributes(**{f"{side}_norm_epsilon": 8.0})
    check_results(case, node, node.run(device))


@LAYOUTS
def test_tables_without_do_rotary_do_nothing(layout, device):
    case = Case(layout, ((9, 3),), rotary=64)
    node = build(case).with_attributes(do_rotary=None)
    plain = node.with_inputs(cos_cache=None, sin_cache=None)
    check_results(case, plain, node.run(device))


def test_lengths_may_come_as_a_column_and_a_vector(device):
    case = Case("dense", decodes(9, 30), query_seqlens=False)
    node = build(case)
    total = node.inputs["total_sequence_length"].reshape(1)
    node = node.with_inputs(seqlens_k=ints([[8], [29]]), total_sequence_length=total)
    check_results(case, node, node.run(device))


def test_paged_cache_is_updated_in_place_without_its_outputs(device):
    case = Case("paged", ((9, 3), (0, 20)), rotary=64)
    node = build(case)
    bare = node.with_outputs(key_cache_out=None, value_cache_out=None)
    binding = Binding(bare, bare.session(device), device)
    results = binding.run()
    caches = {f"{name}_out": binding.inputs[name].read() for name in ("key_cache", "value_cache")}
    check_results(case, node, results | caches)


@LAYOUTS
def test_plain_run_leaves_the_callers_caches_alone(layout, device):
    case = Case(layout, ((9, 3), (0, 20)), "fp16", buffers="separate")
    node = build(case)
    feeds = {name: x.copy() for name, x in node.inputs.items()}
    check_results(case, node, dict(zip(node.outputs, node.session(device).run(None, feeds))))
    assert all(np.array_equal(feeds[name], x) for name, x in node.inputs.items())


@pytest.mark.parametrize("layout", ["dense", "paged", "ragged"])
@pytest.mark.parametrize("lengths", [(), ((0, 0),), ((5, 0), (0, 0)), ((0, 0), (0, 2), (0, 0))])
def test_empty_batches_and_sequences(layout, lengths, device):
    check(Case(layout, lengths, lse=True), device)


@pytest.mark.parametrize("cache", ["int4", "uint3"])
def test_chunking_a_quantized_prompt_changes_nothing(cache, device):
    case = Case("paged", prompts(40), cache=cache, rotary=64)
    whole = build(case)
    session, caches, outputs = whole.session(device), {}, []
    for start, end in ((0, 17), (17, 18), (18, 40)):
        tokens = {name: whole.inputs[name][start:end] for name in ("query", "key", "value")}
        lengths = {"cumulative_sequence_length": ints([0, end - start])}
        step = whole.with_inputs(**tokens, **caches, **lengths, past_seqlens=ints([start]))
        step = step.with_outputs(output=(tokens["query"].shape, tokens["query"].dtype))
        results = Binding(step, session, device).run()
        outputs.append(results.pop("output"))
        caches = {name.removesuffix("_out"): x for name, x in results.items()}
    check_results(case, whole, results | {"output": np.concatenate(outputs)})
