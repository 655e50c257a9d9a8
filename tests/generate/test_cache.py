import numpy as np
import onnx
import pytest
from devices import open_session

from ortops import OrtopsError, PagedCache


def stub_session(device, *inputs, **metadata):
    """A paged model's interface, whose one state counts a sequence's steps."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 18]>
        stub (int32[B, W] block_table, float[B, 2, 1] added, {", ".join(inputs)}) => () {{ }}
    """)
    for given in model.graph.input[2:]:
        present = given.name.replace("past_key_values", "present").replace("past", "present")
        operands = [given.name, "added"] if "conv" in present else [given.name]
        model.graph.node.append(
            onnx.helper.make_node("Add" if "conv" in present else "Identity", operands, [present])
        )
        model.graph.output.add(name=present, type=given.type)
    onnx.helper.set_model_props(model, metadata)
    return open_session(model, device)


FULL = 'float[num_blocks, 4, 1, 2] "past_key_values.0.key"'
WINDOWED = 'float[num_blocks_windowed, 4, 1, 2] "past_key_values.{}.key"'


def test_the_cache_hands_out_and_frees_blocks():
    cache = PagedCache(stub_session("cpu", FULL), tokens=18)
    assert (cache.block_size, cache.total_blocks) == (4, 5)
    assert cache.reserve("a", 5) and cache.reserve("b", 4) and cache.reserve("a", 9)
    assert cache.block_table(["b", "a"]).tolist() == [[2, -1, -1], [0, 1, 3]]
    assert not cache.reserve("b", 9)
    assert cache.reserve("a", 1)
    assert cache.free_blocks == 1
    cache.release("a")
    cache.release("a")
    assert cache.free_blocks == 4
    assert cache.reserve("b", 20)
    assert sorted(cache.block_table(["b"])[0]) == [0, 1, 2, 3, 4]


def test_the_cache_needs_a_paged_model(fused):
    with pytest.raises(OrtopsError, match="not a paged model"):
        PagedCache(open_session(fused / "model.onnx", "cpu"), tokens=16)


def test_gemma_3s_layers_hold_32k_tokens_in_under_a_quarter_of_the_bytes():
    layers = [FULL, *map(WINDOWED.format, range(1, 6))]
    cache = PagedCache(stub_session("cpu", *layers, **{"ortops.window": "1024"}), tokens=32768)
    assert cache.nbytes < 6 * 32768 * 2 * 4 / 4
    for past in range(0, 32768, 1024):
        assert cache.reserve("long", past + 1024, past=past)
    (row,) = cache.windowed_block_table(["long"])
    assert (row[:-512] == -1).all()
    assert len(set(row[-512:]) - {-1}) == 512


def test_each_sequence_keeps_its_state_in_any_steps_and_a_reused_slot_starts_from_zero(device):
    session = stub_session(device, FULL, 'float[B, 2, 1] "past.0.conv"')
    cache, random = PagedCache(session, tokens=64, max_sequences=4), np.random.default_rng(0)
    totals = {}
    for _ in range(60):
        for sequence in random.integers(6, size=2).tolist():
            fits = sequence in totals or len(totals) < 4
            assert cache.reserve(sequence, 1) == fits
            if fits:
                totals.setdefault(sequence, 0)
        step = random.permutation(list(totals))[: random.integers(1, 5)].tolist()
        added = random.integers(100, size=(len(step), 1, 1)).repeat(2, 1).astype(np.float32)
        binding = session.io_binding()
        cache.bind(binding, step)
        binding.bind_cpu_input("block_table", cache.block_table(step))
        binding.bind_cpu_input("added", added)
        session.run_with_iobinding(binding)
        for sequence, value in zip(step, added):
            totals[sequence] += value
        np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[-1], [totals[s] for s in step])
        if random.random() < 0.3:
            cache.release(step[0])
            del totals[step[0]]
