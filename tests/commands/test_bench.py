"""The benchmark's own machinery, on workloads small enough for any device."""

import json
from dataclasses import replace

import pytest
import torch

from ortops import OrtopsError
from ortops._bench import timing
from ortops._bench.check import check_results, erase_results
from ortops._bench.command import isolated
from ortops._bench.layers import measure_layer, measure_variant
from ortops._bench.model import MODEL_PEERS, Llama, ModelStep, measure_step
from ortops._bench.problem import Problem
from ortops._bench.report import table
from ortops._bench.results import Results, Row
from ortops._bench.workloads import LAYERS, VARIANTS, Workload, decode, prefill


@pytest.fixture(autouse=True)
def shortest_timing(monkeypatch):
    monkeypatch.setattr(timing, "_SECONDS", {"cpu": 0, "cuda": 0})


def shrunk(work):
    """The same features on a few short sequences."""
    lengths = tuple(
        (min(new, 40), 40 if new == total else min(total, 140)) for new, total in work.lengths[:3]
    )
    return replace(
        work,
        name="",
        twin="",
        lengths=lengths,
        heads=4,
        kv_heads=min(work.kv_heads, 2),
        window=min(work.window, 16),
        capacity=min(work.capacity, 512),
    )


SMALL = {shrunk(work): work.name for work in reversed(LAYERS + VARIANTS) if not work.force_sm80}


@pytest.mark.parametrize("work", SMALL, ids=SMALL.values())
def test_each_kind_of_workload_passes_its_check(work):
    microseconds, error = measure_layer(work, "ours", "cpu")
    assert microseconds > 0
    assert error < 0.02


def test_a_variant_is_compared_with_its_twin_in_the_same_turns(monkeypatch):
    twin = Workload("plain", decode(1, 40), heads=4, kv_heads=2)
    variant = replace(twin, name="plain/norm", twin="plain", norm=True)
    clock = iter(([12e-6] * 3 + [8e-6] * 3) * 2)
    monkeypatch.setattr(timing, "_seconds", lambda run, device: next(clock))
    own, error, beside = measure_variant(variant, twin, "cpu")
    assert (own, beside) == pytest.approx((3, 2))  # four layers each
    assert error < 0.02

    rows = [
        Row("plain", 1, 1, microseconds={"ours": 1.0}),
        Row("plain/norm", 1, 1, "plain", {"ours": own}, twin_microseconds=beside),
    ]
    assert table(Results("variants", rows=rows)).splitlines()[2].split()[-1] == "1.50"


def test_the_check_agrees_with_onnx_runtime_and_torch():
    work = Workload(
        "", decode(2, 100), heads=4, kv_heads=2, dtype="float32", window=30, softcap=2.0
    )
    assert measure_layer(work, "ort:default", "cpu")[1] < 1e-5
    work = Workload("", prefill(2, 40), heads=4, kv_heads=2, block_size=16, backward=True)
    assert measure_layer(work, "sdpa", "cpu")[1] < 0.02


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (erase_results, "wrong appended keys"),
        (lambda problem: problem.outputs[0][-1].mul_(1.05), "wrong output"),
        (lambda problem: problem.outputs[0][0, :1].fill_(torch.nan), "wrong output"),
    ],
)
def test_a_wrong_result_is_not_timed(fault, message):
    problem = Problem(Workload("", ((5, 50), (1, 30)), heads=4, kv_heads=2, block_size=16), "cpu")
    timing.nodes_run(*problem.graph("ortops"), "cpu")()
    assert check_results(problem, problem.outputs[0]) < 0.02
    fault(problem)
    with pytest.raises(OrtopsError, match=message):
        check_results(problem, problem.outputs[0])


def test_work_is_counted_over_visible_keys():
    work = Workload("", ((3, 10),), heads=4, kv_heads=2, head_size=8, window=9)
    assert work.bytes_read == 10 * 2 * 8 * 2 * 2
    assert work.flops == (8 + 9 + 9) * 4 * 8 * 2 * 2


def test_every_form_of_the_whole_model_gives_the_same_logits(tmp_path, monkeypatch):
    monkeypatch.setenv("ORTOPS_CACHE", str(tmp_path))
    model = Llama(layers=1, hidden=256, mlp=64, heads=4, kv_heads=2, vocabulary=99, dtype="float32")
    for peer in MODEL_PEERS:
        for step in ModelStep("", 1, 20, 0, model), ModelStep("", 3, 1, 20, model):
            assert measure_step(step, peer, "cpu", tmp_path)[1] < 1e-4


def test_a_crash_or_a_hang_costs_one_task(tmp_path, monkeypatch):
    (tmp_path / "unreliable.py").write_text(
        "import os, time\n"
        "def work(parent, tasks):\n"
        "    for task in tasks:\n"
        "        if task == 'crash': os._exit(3)\n"
        "        if task == 'hang': time.sleep(60)\n"
        "        parent.send((task, task != 'lost'))\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    from unreliable import work

    outcomes = isolated(work, [1, "crash", 2, "hang", "lost", 3], (), patience=2)
    died = "the process died with exit code 3"
    assert list(outcomes) == [1, died, 2, "no answer in 2 s", "lost", 3]


def test_the_command_measures_saves_and_redraws(ortops, tmp_path):
    saved, chart = tmp_path / "results.json", tmp_path / "chart.svg"
    status, shown, _ = ortops("bench", "decode", "--device=cpu", "--json", saved)
    assert status == 0
    (row,) = json.loads(saved.read_text())["rows"]
    times = row["microseconds"]
    assert f"{times['ort:default'] / times['ours']:.2f}" in shown.splitlines()[1].split()
    assert ortops("bench", "--load", saved)[1] == shown
    markdown = ortops("bench", "--load", saved, "--markdown", "--chart", chart)[1]
    assert markdown.startswith("| Workload | ORT | ortops | ORT / ortops | Rate | Of ceiling |")
    assert "cpu-decode-4k" in chart.read_text()
