"""The peers that run through torch: its SDPA, cuDNN and FlashAttention-3."""

import functools
from collections.abc import Callable

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from ortops._bench.layers.problem import Problem
from ortops._bench.machine import Run

Call = Callable[[], torch.Tensor]  # one layer's attention, as (sequence, query, head, channel)


def torch_run(problem: Problem, peer: str) -> tuple[Run, torch.Tensor]:
    """A call that runs all the layers, and the first one's output."""
    calls = [_PEERS[peer](problem, *layer.values()) for layer in problem.layers]
    output = calls[0]()  # builds plans and workspaces, which a capture cannot
    if problem.device == "cpu":
        return lambda: [call() for call in calls], output
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = calls[0]()
        for call in calls[1:]:
            call()
    return lambda _alive=calls: graph.replay(), output  # type: ignore[misc]


def _split_heads(problem: Problem, x: torch.Tensor) -> torch.Tensor:
    return x.unflatten(-1, (-1, problem.workload.head_size))


def _sdpa(problem: Problem, key: torch.Tensor, value: torch.Tensor) -> Call:
    work, bias = problem.workload, problem.shared.get("bias")
    q, k, v = (
        _split_heads(problem, x).transpose(1, 2) for x in (problem.shared["query"], key, value)
    )
    # Repeated before the clock starts, since SDPA's fp32 kernel takes no groups of heads.
    k, v = (x.repeat_interleave(work.heads // work.kv_heads, 1) for x in (k, v))
    attend = functools.partial(scaled_dot_product_attention, q, k, v, bias, is_causal=work.causal)
    return lambda: attend().transpose(1, 2)


def _cudnn(problem: Problem, keys: torch.Tensor, values: torch.Tensor) -> Call:
    query = _split_heads(problem, problem.shared["query"]).transpose(1, 2)

    def attend() -> torch.Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return scaled_dot_product_attention(
                query, keys, values, is_causal=query.shape[2] > 1, enable_gqa=True
            ).transpose(1, 2)

    return attend


def _fa3(problem: Problem, keys: torch.Tensor, values: torch.Tensor, whole: bool) -> Call:
    from fa3_fwd_interface import flash_attn_with_kvcache

    shared = problem.shared
    query = _split_heads(problem, shared["query"])
    arguments = {"causal": True, "softcap": problem.workload.softcap}
    if whole:
        arguments |= {
            "k": _split_heads(problem, shared["key"]),
            "v": _split_heads(problem, shared["value"]),
            "rotary_cos": shared["cos"],
            "rotary_sin": shared["sin"],
            "rotary_interleaved": False,
            "cache_seqlens": shared["seqlens_k"] + 1 - query.shape[1],
        }
    caches = keys.transpose(1, 2), values.transpose(1, 2)
    return functools.partial(flash_attn_with_kvcache, query, *caches, **arguments)


_PEERS: dict[str, Callable[..., Call]] = {
    "sdpa": _sdpa,
    "bare:cudnn": _cudnn,
    "fa3:whole": functools.partial(_fa3, whole=True),
    "bare:fa3": functools.partial(_fa3, whole=False),
}
