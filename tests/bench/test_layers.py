"""The layer suites, on workloads small enough for any device."""

from dataclasses import replace

import pytest
import torch

from ortops import OrtopsError
from ortops._bench.layers.catalog import LAYERS, VARIANTS, random_workloads
from ortops._bench.layers.check import check_results, erase_results
from ortops._bench.layers.problem import Problem
from ortops._bench.layers.tensors import nodes_run
from ortops._bench.layers.trials import measure_layer
from ortops._bench.layers.workload import Workload, decode, prefill
from ortops._bench.machine import Machine
from ortops._bench.results import Row

CPU = Machine("cpu", threads=1)
FEW_HEADS = {"heads": 4, "kv_heads": 2}


def measure(work, *peers, machine=CPU):
    return measure_layer(work, peers, machine, Row(work.name))


def shrunk(work):
    """The same features on a few short sequences."""
    lengths = tuple(
        (min(new, 40), 40 if new == total else min(total, 140)) for new, total in work.lengths[:3]
    )
    return replace(
        work,
        name="",
        twin=None,
        lengths=lengths,
        heads=4,
        kv_heads=min(work.kv_heads, 2),
        window=min(work.window, 16),
        capacity=min(work.capacity, 512),
        prefixes=min(work.prefixes, 2),
        prefix_length=min(work.prefix_length, 128),
    )


SMALL = {shrunk(work): work.name for work in reversed(LAYERS + VARIANTS) if not work.force_sm80}


@pytest.mark.parametrize("work", SMALL, ids=SMALL.values())
def test_each_kind_of_workload_passes_its_check(work):
    row = measure(work, "ours")
    assert row.microseconds["ours"] > 0
    assert row.errors["ours"] < (0.05 if work.fp8_compute else 0.02)


def test_a_variant_is_timed_in_turns_with_its_twin(monkeypatch):
    twin = Workload("plain", decode(1, 40), **FEW_HEADS)
    clock = iter([12e-6] * 3 + [8e-6] * 3)
    monkeypatch.setattr(Machine, "_seconds", lambda self, run: next(clock))
    row = measure(replace(twin, name="plain/norm", twin=twin, norm=True), "ours")
    assert (row.microseconds, row.twin_microseconds) == ({"ours": 3}, 2)  # four layers each


@pytest.mark.parametrize(
    ("peer", "changes"),
    [
        ("ort:default", {"lengths": decode(2, 100), "window": 30, "softcap": 2.0}),
        ("ort:default", {"form": "no cache", "kv_heads": 4, "causal": False, "bias": True}),
        ("sdpa", {"form": "no cache", "causal": False, "bias": True}),
        ("sdpa", {"form": "no cache"}),
        ("sdpa", {"block_size": 16, "backward": True}),
    ],
)
def test_the_check_agrees_with_onnx_runtime_and_torch(peer, changes):
    work = replace(Workload("", prefill(2, 40), **FEW_HEADS, dtype="float32"), **changes)
    assert measure(work, peer).errors[peer] < 1e-5


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (erase_results, "wrong appended keys"),
        (lambda problem: problem.outputs[0][-1].mul_(1.05), "wrong output"),
        (lambda problem: problem.outputs[0][0, :1].fill_(torch.nan), "wrong output"),
    ],
)
def test_a_wrong_result_is_not_timed(fault, message):
    problem = Problem(Workload("", ((5, 50), (1, 30)), **FEW_HEADS, block_size=16), "cpu")
    nodes_run(*problem.graph("ortops"), CPU)()
    assert check_results(problem, problem.outputs[0]) < 0.02
    fault(problem)
    with pytest.raises(OrtopsError, match=message):
        check_results(problem, problem.outputs[0])


def test_work_is_counted_over_visible_keys():
    work = Workload("", ((3, 10),), **FEW_HEADS, head_size=8, window=9)
    assert work.bytes_read == 10 * 2 * 8 * 2 * 2
    assert work.flops == (8 + 9 + 9) * 4 * 8 * 2 * 2
    assert replace(work, window=-1, causal=False).flops == 3 * 10 * 4 * 8 * 2 * 2


def test_a_shared_prefix_is_stored_and_counted_once():
    work = Workload("", decode(4, 40), **FEW_HEADS, block_size=16, prefixes=2, prefix_length=32)
    table = Problem(work, "cpu").shared["block_table"]
    assert torch.equal(table[:2, :2], table[2:, :2])
    assert len(table.unique()) == 2 * 2 + 4
    assert work.bytes_read == (2 * 32 + 4 * 8) * 2 * 128 * 2 * 2


def test_the_sweep_follows_its_seed():
    shapes = random_workloads(1, 200, "cuda")
    assert shapes[:20] == random_workloads(1, 20, "cuda") != random_workloads(2, 20, "cuda")
    assert max(work.bytes_read for work in shapes) <= 2**29
    for work in shapes[:8]:
        assert measure(shrunk(work), "ours").errors["ours"] < 0.02
