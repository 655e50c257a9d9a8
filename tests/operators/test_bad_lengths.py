"""Wrong lengths and positions: an error on the CPU, and NaN on CUDA."""

import ml_dtypes
import numpy as np
import pytest

from operators.builders import POSITION_ROWS, build, gradient_node, offsets
from operators.cases import DTYPES, Case, prompts
from operators.checks import assert_same_bits, check, mismatches, wide
from operators.nodes import CACHES, Binding, ints

HUGE, LOWEST = 2**31 - 1, -(2**31)
UNWRITTEN = 24576  # far beyond any result
SHORT = ((70, 2), (300, 3), (9, 2), (130, 1))
LONG = ((20, 140), (200, 150), (9, 2), (0, 131))
LATENT = {"latent": True, "heads": (16, 1), "dim": 576, "v_dim": 512, "rotary_offset": 512}
NARROW_MROPE = {"heads": (1, 1), "dim": 16, "rotary": 16, "mrope": "sections"}

CASES = {
    "dense-decode": Case("dense", SHORT, rotary=64, key_mask="left"),
    "dense-prefill": Case("dense", LONG, rotary=64, position_ids=True),
    "dense-prompts": Case("dense", ((20, 140),) * 4, rotary=64, query_seqlens=False),
    "dense-generic": Case("dense", SHORT, "fp32", dim=12, rotary=12, mrope="sections", bias="sk"),
    "dense-window-cache": Case("dense", SHORT, window=30, window_rows=32, rotary=64),
    "paged-decode": Case("paged", SHORT, rotary=64, position_ids=True, cache="int8", exact=True),
    "paged-verify": Case("paged", ((70, 12), (300, 20), *SHORT[2:]), rotary=64, position_ids=True),
    "paged-prefill": Case("paged", LONG, rotary=64, slot_mapping="natural"),
    "paged-gated-prompts": Case(
        "paged", LONG, heads=(3, 3), dim=128, rotary=128, mrope="sections", gate=True, norm="qk"
    ),
    "paged-fp32": Case("paged", LONG, "fp32", rotary=64, position_ids=True),
    "paged-dequantized": Case(
        "paged", LONG, rotary=64, position_ids=True, cache="int8", exact=True
    ),
    "paged-generic": Case("paged", SHORT, "fp32", dim=12, rotary=12),
    "paged-latent": Case("paged", SHORT, rotary=64, **LATENT),
    "paged-read-only": Case("paged", SHORT, read_only=True),
    "ragged": Case("ragged", LONG),
}


def faults(case, node):
    """Yield (input, index, value, the sequences that this makes invalid)."""
    inputs, bad = node.inputs, {}
    if case.layout == "dense":
        beyond = int(inputs["total_sequence_length"])
        bad["seqlens_k"] = (-2, LOWEST, beyond, HUGE)
        if case.query_seqlens:
            bad["seqlens_k"] += (case.counts[1] - 2,)
            bad["query_seqlens"] = (-1, LOWEST, case.counts.max() + 1, HUGE)
    elif case.layout == "paged":
        capacity = inputs["block_table"].shape[1] * case.block
        if case.read_only:
            bad["kv_seqlens"] = (-1, LOWEST, capacity + 1, HUGE)
        else:
            bad["past_seqlens"] = (-1, LOWEST, capacity - case.counts[1] + 1, HUGE)
        if case.rotary and "position_ids" not in inputs:  # the longest ends with the tables
            bad["past_seqlens"] += (case.pasts[1] + 1,)
    for name, values in bad.items():
        yield from ((name, 1, value, [1]) for value in values)

    for name in [name for name in inputs if name.startswith("cumulative")]:
        ends = inputs[name]
        yield from ((name, 2, x, [1, 2]) for x in (-1, LOWEST, ends[1] - 1, ends[-1] + 1, HUGE))
        yield name, -1, ends[-1] + 1, [3]
        yield name, 0, -1, [0]


def is_padding(name, x):
    return np.all(x == (-np.inf if name == "lse" else 0))


def is_nan(_, x):
    return np.isnan(wide(x)).all()


def without(case, node, results, invalid, is_marked=is_nan):
    """Check that `invalid` sequences are marked and wrote no keys, then put in their results."""
    expected, starts, found = node.reference(), offsets(case.counts), []
    for b in invalid:
        for name, x in results.items():
            if name in CACHES:
                blocks = -(-case.totals[b] // case.block)
                own = b if case.layout == "dense" else node.inputs["block_table"][b, :blocks]
                clean = x[own].tobytes() == node.inputs[CACHES[name]][own].tobytes()
            else:
                own = b if case.layout == "dense" else slice(starts[b], starts[b + 1])
                clean = is_marked(name, x[own][: case.counts[b]])
            found += [f"{name} has traces of sequence {b}"] * (not clean)
            x[own] = expected[name][own]
    return found


@pytest.mark.parametrize("name", CASES)
def test_invalid_sequence_is_refused_or_nan(name, device):
    case = CASES[name].but(lse=True)
    node = build(case)
    binding = Binding(node, node.session(device), device)
    untouched = binding.read()
    for culprit, index, value, invalid in faults(case, node):
        label = f"{culprit}[{index}]={value} {case}"
        corrupt = node.inputs[culprit].copy()
        corrupt[index] = value
        binding.write(**node.inputs | {culprit: corrupt})
        if device == "cpu":
            with pytest.raises(Exception, match=f"{culprit}|seqlens"):
                binding.launch()
            assert_same_bits(binding.read(), untouched, label)
            continue
        for output, buffer in binding.outputs.items():
            buffer.write(untouched[output])
        results = binding.run()
        found = without(case, node, results, invalid) or mismatches(case, node, results)
        if found:
            pytest.fail(f"{' | '.join(found)} | {label}", pytrace=False)


@pytest.mark.parametrize("lengths", [SHORT, LONG, LONG[:1]], ids=["decode", "mixed", "prompt"])
def test_tokens_after_the_last_sequence_are_zero(lengths, gpu):
    """A graph captured for more tokens than a step has."""
    case = Case("paged", lengths, lse=True)
    node = build(case)
    ends = node.inputs["cumulative_sequence_length"].copy()
    ends[-1] = ends[-2]
    results = node.with_inputs(cumulative_sequence_length=ends).run(gpu)
    found = without(case, node, results, [len(lengths) - 1], is_padding)
    assert not found + mismatches(case, node, results)


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("first, end", [(0, 90), (0, 128), (32, 192), (7, 100)])
def test_a_lone_prompt_may_fill_only_part_of_the_step(dim, first, end, gpu):
    """The Hopper kernel brings its first Q on the guess that it fills all."""
    case = Case("paged", ((20, 192),), heads=(8, 2), dim=dim, rotary=32, mrope="sections")
    node = build(case.but(gate=True, norm="qk"))
    tokens = {name: node.inputs[name][first:end] for name in ("query", "key", "value")}
    cut = node.with_inputs(
        cumulative_sequence_length=offsets([end - first]),
        position_ids=node.inputs["position_ids"][:, first:end].copy(),
        **tokens,
    )
    (_, width), dtype = node.outputs["output"]
    cut = cut.with_outputs(output=((end - first, width), dtype))
    padded = node.with_inputs(cumulative_sequence_length=np.array([first, end], np.int32))
    output = padded.run(gpu)["output"]
    assert output[first:end].tobytes() == cut.run(gpu)["output"].tobytes()
    assert not output[:first].any()
    assert not output[end:].any()


@pytest.mark.parametrize(
    "name", [n for n, case in CASES.items() if case.position_ids or case.mrope]
)
def test_a_bad_position_id_spoils_only_its_sequence(name, device):
    case = CASES[name]
    node = build(case)
    binding = Binding(node, node.session(device), device)
    good = binding.run()["output"]
    last = (1, case.counts[1] - 1) if case.layout == "dense" else (offsets(case.counts)[2] - 1,)
    for i, value in enumerate((-1, POSITION_ROWS, 2**32, -(2**63))):
        ids = node.inputs["position_ids"].copy()
        ids[(i % 3,) * bool(case.mrope) + last] = value
        binding.write(position_ids=ids)
        if device == "cpu":
            with pytest.raises(Exception, match="position_ids"):
                binding.launch()
            continue
        output = binding.run()["output"]
        assert np.isnan(wide(output[last])).all(), value
        output[last] = good[last]
        assert_same_bits({"output": output}, {"output": good}, f"id {value}")


@pytest.mark.parametrize("cache", ["", "int8"])
@pytest.mark.parametrize("lengths", [SHORT, LONG, LONG[:1]], ids=["decode", "mixed", "prompt"])
def test_too_small_metadata_gives_the_result_or_nan(lengths, cache, device):
    case = Case("paged", lengths, cache=cache, exact=True)
    node = build(case)
    for metadata in ([1, 1], [1, 400], [150, 1], [100, 100]):
        bounded = node.with_inputs(attention_metadata=ints(metadata))
        binding = Binding(bounded, bounded.session(device), device)
        binding.outputs["output"].write(np.ones(node.outputs["output"][0]))
        results, starts = binding.run(), offsets(case.counts)
        lost = [b for b in range(len(lengths)) if is_nan("", results["output"][starts[b]])]
        found = without(case, node, results, lost) or mismatches(case, node, results)
        assert not found, metadata


@pytest.mark.parametrize("dim", [12, 64])
@pytest.mark.parametrize("lengths", [((70, 1),), ((20, 140),)], ids=["decode", "prompt"])
@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_the_lowest_bias_on_every_key_hides_none(dtype, lengths, dim, device):
    """Exported masks hide keys with this number, and a row of them gives the mean of V."""
    node = build(Case("dense", lengths, dtype, dim=dim, bias="sk", causal=False))
    bias = np.full_like(node.inputs["attention_bias"], ml_dtypes.finfo(DTYPES[dtype]).min)
    got = node.with_inputs(attention_bias=bias).run(device)["output"]
    flat = node.with_inputs(attention_bias=None, query=np.zeros_like(node.inputs["query"]))
    np.testing.assert_allclose(wide(got), flat.reference()["output"], atol=2e-3)


@pytest.mark.parametrize("longest", [30, 300, 1100])
def test_the_ids_of_padding_may_be_anything(longest, device):
    node = build(Case("dense", ((20, 10), (0, longest)), lse=True, **NARROW_MROPE))
    ids = node.inputs["position_ids"].copy()
    ids[:, 0, 10:] = np.resize([-1, POSITION_ROWS, 2**32], longest - 10)
    results = node.with_inputs(position_ids=ids).run(device)
    assert_same_bits(results, node.run(device), f"padded to {longest}")


@pytest.mark.parametrize("lengths", [prompts(6, 4), prompts(150, 1, 77)], ids=["short", "long"])
@pytest.mark.parametrize("dtype", ["fp16", "fp32"])
def test_right_padded_prompts_may_give_the_capacity_as_the_total(lengths, dtype, device):
    """onnxruntime-genai sends these under CUDA graphs."""
    check(Case("dense", lengths, dtype, rotary=32, query_seqlens=False, at_capacity=True), device)


@pytest.mark.parametrize("layout", ["dense", "paged"])
@pytest.mark.parametrize("name", ["qk_rotation", "v_rotation"])
def test_a_rotated_cache_is_refused(layout, name, device):
    node = build(Case(layout, SHORT))
    assert node.with_attributes(**{name: "NONE"}).run(device)["output"].any()
    with pytest.raises(Exception, match=f"'{name}' is 'HADAMARD'"):
        node.with_attributes(**{name: "HADAMARD"}).run(device)


def backward_of(case):
    forward = build(case.but(read_only=True, lse=True))
    results = {name: np.ones(*spec) for name, spec in forward.outputs.items()}
    return gradient_node(forward, results["output"], results)


def test_invalid_sequence_has_no_gradient(device):
    case = Case("paged", SHORT)
    node = backward_of(case)
    node.inputs["kv_seqlens"][1] = HUGE
    if device == "cpu":
        with pytest.raises(Exception, match="kv_seqlens"):
            node.run(device)
        return
    results = node.run(device)
    assert np.isnan(wide(results["query_grad"][2:5])).all()
    assert np.isfinite(wide(results["query_grad"][:2])).all()
    assert not results["value_cache_grad"][node.inputs["block_table"][1, :19]].any()


@pytest.mark.sanitize
@pytest.mark.parametrize("name", [*CASES, "backward"])
def test_garbage_indices_stay_in_bounds(name, device):
    """Whatever the indices, every output is written, and the session stays usable."""
    if name == "backward":
        node = backward_of(Case("paged", SHORT))
    else:
        node = build(CASES[name].but(spans=name != "ragged"))
    indices = {k: x for k, x in node.inputs.items() if x.dtype in (np.int32, np.int64) and x.ndim}
    binding, rng = Binding(node, node.session(device), device), np.random.default_rng(0)
    for _ in range(40 if device == "cpu" else 4):
        binding.write(**node.inputs)
        for culprit in rng.choice(list(indices), 2):
            x = indices[culprit]
            garbage = rng.choice([-1, 0, 1, 17, 333, 2**20, 2**29, HUGE, LOWEST], x.shape)
            binding.write(**{culprit: np.where(rng.random(x.shape) < 0.3, garbage, x)})
        first = next(iter(binding.outputs.values()))
        first.write(np.full(first.shape, UNWRITTEN))
        try:
            binding.launch()
        except Exception as error:
            assert device == "cpu", error
            assert any(culprit in str(error) for culprit in indices)
        else:
            assert not (first.read() == UNWRITTEN).any()
    binding.write(**node.inputs)
    assert np.isfinite(wide(next(iter(binding.run().values())))).all()
