"""Time one attention layer: ours, ONNX Runtime's, FlashAttention-3's and cuDNN's."""

import functools
import importlib.util
from collections.abc import Callable

import torch

from ortops._bench.backward import measure_backward
from ortops._bench.check import check_results, erase_results
from ortops._bench.problem import Problem
from ortops._bench.timing import (
    Run,
    environment,
    median_us,
    medians_in_turns,
    nodes_run,
    synchronize,
)
from ortops._bench.workloads import Workload

# ORT picks a back end by itself, and not always its fastest.
_ORT_SETTINGS = {
    "ort:default": {"ORT_ENABLE_XQA_NATIVE_KV": "1"},
    "ort:no-xqa": {"ORT_ENABLE_XQA": "0"},
    "ort:flash": {"ORT_ENABLE_XQA": "0", "ORT_ENABLE_CUDNN_FLASH_ATTENTION": "0"},
}


def layer_peers(work: Workload, device: str) -> list[str]:
    """Everything installed that can compute this workload."""
    if device == "cpu":
        return ["ort:default", "ours"]
    peers = [*_ORT_SETTINGS, "ours"]
    if work.block_size or work.cache or work.window > 0:
        return peers
    if importlib.util.find_spec("fa3_fwd_interface"):
        peers += ["fa3:whole", "bare:fa3"]
    new, total = work.lengths[0]
    if not work.softcap and new in (1, total):  # torch aligns its causal mask top-left
        peers.append("bare:cudnn")
    return peers


def variant_peers(work: Workload, device: str) -> list[str]:
    return ["ort:flash"] * work.force_sm80 + ["sdpa"] * work.backward + ["ours"]


@functools.lru_cache(maxsize=1)
def _problem(work: Workload, device: str) -> Problem:
    if device == "cuda":
        torch.cuda.empty_cache()
    return Problem(work, device)


def measure_layer(work: Workload, peer: str, device: str) -> tuple[float, float]:
    """Microseconds for one layer, and the relative error of its result."""
    problem = _problem(work, device)
    if work.backward:
        return measure_backward(problem, peer)
    run, error = _checked_run(problem, peer)
    return median_us(run, device) / len(problem.layers), error


def measure_variant(work: Workload, twin: Workload, device: str) -> tuple[float, float, float]:
    """`measure_layer` of ours, and then the twin's microseconds. The two are timed in turns."""
    twin_run, twin_layers = _twin_run(twin, device)
    problem = _problem(work, device)
    run, error = _checked_run(problem, "ours")
    own, other = medians_in_turns([run, twin_run], device)
    return own / len(problem.layers), error, other / twin_layers


@functools.lru_cache(maxsize=1)
def _twin_run(twin: Workload, device: str) -> tuple[Run, int]:
    problem = _problem(twin, device)
    return _checked_run(problem, "ours")[0], len(problem.layers)


def _checked_run(problem: Problem, peer: str) -> tuple[Run, float]:
    bare = peer.startswith("bare:")
    settings = {"ORTOPS_FORCE_SM80": "1"} if problem.workload.force_sm80 else {}
    with environment(settings | _ORT_SETTINGS.get(peer, {})):
        if peer == "ours" or peer in _ORT_SETTINGS:
            run, output = _session(problem, "ortops" if peer == "ours" else "com.microsoft")
        else:
            run, output = _torch_graph(problem, peer)
        if not bare:
            erase_results(problem)
        synchronize(problem.device)
        run()
        synchronize(problem.device)
        return run, check_results(problem, output, bare)


def _session(problem: Problem, domain: str) -> tuple[Run, torch.Tensor]:
    run = nodes_run(*problem.graph(domain), problem.device)
    problem.set_lengths(at_capacity=bool(problem.workload.capacity))
    synchronize(problem.device)
    run()  # captures the graph, so that what is checked is a replay
    synchronize(problem.device)
    problem.set_lengths(at_capacity=False)
    return run, problem.outputs[0]


def _torch_graph(problem: Problem, peer: str) -> tuple[Run, torch.Tensor]:
    attend = _cudnn(problem) if peer == "bare:cudnn" else _fa3(problem, peer == "fa3:whole")
    first, *others = ((layer["key_cache"], layer["value_cache"]) for layer in problem.layers)
    attend(*first)  # builds plans and workspaces, which a capture cannot
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = attend(*first)
        for caches in others:
            attend(*caches)
    return lambda _alive=attend: graph.replay(), output  # type: ignore[misc]


def _split_heads(problem: Problem, name: str) -> torch.Tensor:
    return problem.shared[name].unflatten(-1, (-1, problem.workload.head_size))


def _cudnn(problem: Problem) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    query = _split_heads(problem, "query").transpose(1, 2)

    def attend(keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(
                query, keys, values, is_causal=query.shape[2] > 1, enable_gqa=True
            ).transpose(1, 2)

    return attend


def _fa3(problem: Problem, whole: bool) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    from fa3_fwd_interface import flash_attn_with_kvcache

    query = _split_heads(problem, "query")
    arguments = {"causal": True, "softcap": problem.workload.softcap}
    if whole:
        arguments |= {
            "k": _split_heads(problem, "key"),
            "v": _split_heads(problem, "value"),
            "rotary_cos": problem.shared["cos"],
            "rotary_sin": problem.shared["sin"],
            "rotary_interleaved": False,
            "cache_seqlens": problem.shared["seqlens_k"] + 1 - query.shape[1],
        }
    return lambda keys, values: flash_attn_with_kvcache(
        query, keys.transpose(1, 2), values.transpose(1, 2), **arguments
    )
