"""Set up each peer on a layer, check its result, and time it."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping, Sequence

import torch

from ortops._bench.layers.backward import checked_backward
from ortops._bench.layers.check import check_results, erase_results
from ortops._bench.layers.problem import Problem
from ortops._bench.layers.tensors import nodes_run
from ortops._bench.layers.torch_peers import torch_run
from ortops._bench.layers.workload import Workload
from ortops._bench.machine import Machine, Run
from ortops._bench.results import Row, column_of
from ortops._errors import OrtopsError

# ORT picks a back end by itself, and not always its fastest.
_ORT_SETTINGS = {
    "ort:default": {"ORT_ENABLE_XQA_NATIVE_KV": "1"},
    "ort:no-xqa": {"ORT_ENABLE_XQA": "0"},
    "ort:flash": {"ORT_ENABLE_XQA": "0", "ORT_ENABLE_CUDNN_FLASH_ATTENTION": "0"},
}


def measure_layer(work: Workload, peers: Sequence[str], machine: Machine, row: Row) -> Row:
    """`row`, with each peer's time for one layer. Ours takes turns with the twin, if it has one."""
    problem = _problem(work, machine.device)
    runs, errors = map(list, zip(*(_checked_run(problem, peer, machine) for peer in peers)))
    if work.twin and "ours" in peers:
        twin_run, twin_layers = _twin_run(work.twin, machine)
        *times, twin_time = machine.medians_us([*runs, twin_run])
        row.twin_microseconds = round(twin_time / twin_layers, 2)
    else:
        times = machine.medians_us(runs)
    for peer, time, error in zip(peers, times, errors):
        row.record(peer, time / len(problem.layers), error)
    return row


def require_device(device: str) -> None:
    """Raise if torch cannot use the device, as after a fault in any kernel."""
    if device == "cuda" and not torch.cuda.is_available():
        raise OrtopsError("timing on the GPU needs a CUDA build of torch; or pass --device cpu")
    torch.zeros(1, device=device).item()


def ceilings(machine: Machine) -> dict[str, float]:
    """A large copy in TB/s, counting reads and writes, and a large matrix product in TFLOP/s."""
    size = 8192
    source = torch.randn(2**30, dtype=torch.bfloat16, device=machine.device)
    target = torch.empty_like(source)
    left, right = source[: 2 * size * size].view(2, size, size)
    (copy,) = machine.medians_us([lambda: target.copy_(source)])
    (product,) = machine.medians_us([lambda: left @ right])
    return {
        "copy_tb_s": 2 * source.nbytes / copy / 1e6,
        "matmul_tflop_s": 2 * size**3 / product / 1e6,
    }


@functools.lru_cache(maxsize=1)
def _problem(work: Workload, device: str) -> Problem:
    if device == "cuda":
        torch.cuda.empty_cache()
    return Problem(work, device)


@functools.lru_cache(maxsize=1)
def _twin_run(twin: Workload, machine: Machine) -> tuple[Run, int]:
    problem = Problem(twin, machine.device)
    return _checked_run(problem, "ours", machine)[0], len(problem.layers)


def _checked_run(problem: Problem, peer: str, machine: Machine) -> tuple[Run, float]:
    """A call that runs all the layers, and the relative error of its result."""
    if problem.workload.backward:
        return checked_backward(problem, peer, machine)
    column = column_of(peer)
    settings = {"ORTOPS_FORCE_SM80": "1"} if problem.workload.force_sm80 else {}
    with _environment(settings | _ORT_SETTINGS.get(peer, {})):
        if column in ("ours", "ort"):
            run, output = _session(
                problem, "ortops" if peer == "ours" else "com.microsoft", machine
            )
        else:
            run, output = torch_run(problem, peer)
        if column != "bare":
            erase_results(problem)
        machine.synchronize()
        run()
        machine.synchronize()
    return run, check_results(problem, output, column)


@contextlib.contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)


def _session(problem: Problem, domain: str, machine: Machine) -> tuple[Run, torch.Tensor]:
    run = nodes_run(*problem.graph(domain), machine)
    problem.set_lengths(at_capacity=bool(problem.workload.capacity))
    machine.synchronize()
    run()  # captures the graph, so that what is checked is a replay
    machine.synchronize()
    problem.set_lengths(at_capacity=False)
    return run, problem.outputs[0]
