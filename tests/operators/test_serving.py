"""What a server relies on: graph replay, threads, its own stream, and repeatable bits."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest
from devices import Buffer, driver, open_session
from onnx import helper

from operators.builders import build, offsets
from operators.cases import Case, decodes
from operators.checks import assert_same_bits, check_results
from operators.nodes import Binding, ints, make_model, value_info

LATENT = {"latent": True, "heads": (16, 1), "dim": 576, "v_dim": 512, "rotary_offset": 512}
MIXED = ((900, 1), (10, 150), (300, 4), (1400, 1))


def named(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases)


REPLAYS = {
    "dense-decode": Case("dense", decodes(*[1500] * 3), rotary=64, key_mask="holes"),
    "dense-prefill": Case("dense", ((300, 140),) * 3, rotary=64, heads=(2, 1)),
    "paged-decode": Case("paged", decodes(*[1500] * 3), rotary=64, tight=True, cache="uint4"),
    "paged-mixed": Case("paged", ((400, 60),) * 3, rotary=64, position_ids=True),
    "paged-generic": Case("paged", ((300, 2),) * 3, "fp32", rotary=64),
    "paged-latent": Case("paged", decodes(*[500] * 3), rotary=64, **LATENT),
}


@named(REPLAYS)
def test_one_graph_replays_at_other_lengths(case, device):
    """On the CPU this is one binding whose contents change."""
    node, rng = build(case), np.random.default_rng(0)
    binding = Binding(node, node.session(device, enable_cuda_graph=1), device)
    capacity, width = case.totals[0], case.counts[0]
    for longest in (40, capacity, 0, capacity // 2):
        counts = case.counts
        if case.layout == "dense":
            counts = ints([width, rng.integers(width + 1), 0 if longest == 40 else 1])
        elif width > 1:  # the same tokens, dealt out anew
            counts = ints(rng.permutation([3 * width - 2, 1, 1])) if longest else counts
        pasts = np.minimum(ints([longest, longest // 3, longest // 9]), capacity - counts)
        step = case.but(lengths=tuple(zip(pasts.tolist(), counts.tolist())))
        changes = {"seqlens_k": step.totals - 1, "query_seqlens": counts}
        if case.layout == "paged":
            table = node.inputs["block_table"].copy()
            table[:, :-1] = rng.permutation(table[:, :-1].ravel()).reshape(3, -1)
            changes = {"cumulative_sequence_length": offsets(counts), "past_seqlens": pasts}
            changes["block_table"] = table
        current = node.with_inputs(**changes)
        binding.write(**current.inputs)
        check_results(step, current, binding.run())


@pytest.mark.parametrize("layout", ["dense", "paged"])
def test_threads_share_a_session(layout, device):
    shapes = [decodes(2000), decodes(700, 3, 90), ((20, 140),), ((500, 4), (0, 1))]
    nodes = [build(Case(layout, lengths, rotary=64, sink="heads")) for lengths in shapes]
    session = nodes[0].session(device)
    bindings = [Binding(node, session, device) for node in nodes]
    alone = [binding.run() for binding in bindings]

    def repeat(binding, expected):
        for _ in range(25):
            binding.outputs["output"].write(np.zeros_like(expected["output"]))
            assert_same_bits(binding.run(), expected)

    with ThreadPoolExecutor(len(nodes)) as pool:
        list(pool.map(repeat, bindings, alone))


@pytest.mark.parametrize("layout", ["dense", "paged"])
def test_work_is_ordered_on_the_callers_stream(layout, gpu):
    case = Case(layout, MIXED, rotary=64, heads=(2, 1))
    node, stream = build(case), ctypes.c_void_p()
    driver("cuStreamCreate", ctypes.byref(stream), 1)  # does not wait for the default stream
    binding = Binding(node, node.session(gpu, user_compute_stream=stream.value), gpu)
    binding.launch()  # loading kernels would synchronise the device

    # The inputs arrive behind milliseconds of work: a kernel on another stream would read NaN.
    late = {name: Buffer.of(gpu, node.inputs[name]) for name in ("query", "key")}
    binding.write(**node.inputs | {name: np.full_like(node.inputs[name], np.nan) for name in late})
    ballast = Buffer(gpu, (2**28,), np.uint8)
    for _ in range(100):
        driver("cuMemsetD8Async", ballast.address, 0, 2**28, stream)
    for name, source in late.items():
        target, size = binding.inputs[name].address, node.inputs[name].nbytes
        driver("cuMemcpyDtoDAsync_v2", target, source.address, size, stream)
    binding.launch()
    driver("cuStreamSynchronize", stream)
    check_results(case, node, binding.read())


KERNELS = {
    "dense": Case("dense", MIXED, heads=(4, 1), rotary=64, sink="heads"),
    "dense-decode": Case("dense", decodes(2500, 40, 700), dim=128, rotary=128),
    "paged": Case("paged", MIXED, dim=128, rotary=128),
    "paged-decode": Case("paged", decodes(2500, *range(1, 900, 23)), cache="int8"),
    "paged-generic": Case("paged", MIXED, "fp32", dim=20, window=500),
    "paged-latent": Case("paged", ((900, 1), (70, 2), (300, 1)), rotary=64, **LATENT),
}


@named(KERNELS)
def test_same_bits_on_every_run(case, device):
    node = build(case.but(lse=True))
    first = node.run(device)
    binding = Binding(node, node.session(device), device)
    for _ in range(5):
        assert_same_bits(binding.run(), first, case)


def alone(case, node, b):
    """Sequence b as a batch of its own, with bounds to match, and its place in the outputs."""
    inputs, total, count = node.inputs, int(case.totals[b]), int(case.counts[b])
    if case.layout == "dense":
        own = slice(b, b + 1)
        batched = ("query", "key", "value", "past_key", "past_value", "seqlens_k", "query_seqlens")
        changes = {name: inputs[name][own] for name in batched}
        changes["total_sequence_length"] = ints(total)
    else:
        own = slice(*offsets(case.counts)[b : b + 2])
        changes = {name: inputs[name][own] for name in ("query", "key", "value") if name in inputs}
        changes |= {
            "cumulative_sequence_length": ints([0, count]),
            "past_seqlens": case.pasts[b : b + 1],
            "block_table": inputs["block_table"][b : b + 1, : -(-total // case.block)],
            "attention_metadata": ints([count, total]),
        }
    rows = len(changes["query"])
    outputs = {name: ((rows, *shape[1:]), t) for name, (shape, t) in node.outputs.items()}
    return node.with_inputs(**changes).with_outputs(**outputs), own


@named(KERNELS)
def test_batch_invariant_bits_do_not_depend_on_neighbours(case, device):
    case = case.but(batch_invariant=True, lse=True, tight=True)
    node = build(case)
    session = node.session(device)
    together = Binding(node, session, device).run()
    for b in range(min(len(case.lengths), 5)):
        single, own = alone(case, node, b)
        expected = {name: together[name][own] for name in ("output", "lse")}
        assert_same_bits(Binding(single, session, device).run(), expected, f"seq {b} {case}")


@pytest.mark.parametrize("dim", [16, 32, 48, 96, 160])
def test_appended_keys_do_not_depend_on_the_longest_step(dim, device):
    """Another kernel appends in longer steps. Few keys would show a norm summed another way."""
    case = Case("paged", ((3, 8),) * 200, "fp16", heads=(8, 8), dim=dim, norm="k", tight=True)
    node = build(case)
    session = node.session(device)
    short, long = (
        Binding(node.with_inputs(attention_metadata=ints([longest, 11])), session, device).run()
        for longest in (8, 11)
    )
    assert_same_bits(short, {"key_cache_out": long["key_cache_out"]})


@pytest.mark.parametrize("level", ["DISABLE_ALL", "ENABLE_BASIC", "ENABLE_EXTENDED", "ENABLE_ALL"])
@pytest.mark.parametrize("layout", ["dense", "paged", "ragged"])
def test_nodes_sit_inside_a_graph(layout, level, device):
    """Every output feeds other nodes, so its type and shape have to be inferred."""
    cache = "" if layout == "ragged" else "int8"
    buffers = "no_past" if layout == "dense" else "separate"
    case = Case(layout, ((0, 5), (0, 3)), "fp16", v_dim=32, lse=True, cache=cache, buffers=buffers)
    node = build(case)
    nodes, outputs = [node.proto()], []
    for name, (_, dtype) in node.outputs.items():
        nodes.append(helper.make_node("Shape", [name], [f"{name}_shape"]))
        nodes.append(helper.make_node("Flatten", [name], [f"{name}_flat"]))
        nodes.append(helper.make_node("Reshape", [f"{name}_flat", f"{name}_shape"], [f"{name}_"]))
        outputs.append(value_info(f"{name}_", dtype, None))
    options = ort.SessionOptions()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, f"ORT_{level}")
    model = make_model(nodes, node.model().graph.input, outputs)
    results = open_session(model, device, options=options).run(None, node.inputs)
    assert [x.shape for x in results] == [shape for shape, _ in node.outputs.values()]
    check_results(case, node, dict(zip(node.outputs, results)))
