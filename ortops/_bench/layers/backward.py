"""PagedAttentionGrad and the backward pass of torch's SDPA, on prompts of one length."""

from typing import Any

import torch
from onnx import helper

from ortops._bench.layers.problem import Problem
from ortops._bench.layers.tensors import nodes_run, require_close
from ortops._bench.machine import Machine, Run

# Gradients of the query, keys and values, as (sequence, position, head, channel).
Gradients = list[torch.Tensor]


def checked_backward(problem: Problem, peer: str, machine: Machine) -> tuple[Run, float]:
    """A call that runs the pass once for each layer, and the gradients' worst relative error."""
    work = problem.workload
    batch, length = len(work.lengths), work.lengths[0][0]
    query = problem.shared["query"].view(batch, length, work.heads, -1)
    inputs = [query, *(_unpage(problem, cache) for cache in problem.layers[0].values())]
    output_grad = problem.normal(*query.shape)

    _, expected = _sdpa([x[-1:].float() for x in inputs], output_grad[-1:].float())
    if peer == "ours":
        run, gradients = _ours(problem, output_grad, machine)
    else:
        run, gradients = _sdpa(inputs, output_grad)
    error = max(
        require_close(f"gradient of the {name}", got[-1:], wanted, 0.02)
        for name, got, wanted in zip(("query", "keys", "values"), gradients, expected)
    )
    return lambda: [run() for _ in problem.layers], error


def _unpage(problem: Problem, cache: torch.Tensor) -> torch.Tensor:
    length = problem.workload.lengths[0][1]
    return cache[problem.shared["block_table"].long()].flatten(1, 2)[:, :length]


def _sdpa(inputs: list[torch.Tensor], output_grad: torch.Tensor) -> tuple[Run, Gradients]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    output = torch.nn.functional.scaled_dot_product_attention(
        *(leaf.transpose(1, 2) for leaf in leaves), is_causal=True, enable_gqa=True
    ).transpose(1, 2)

    def run() -> Gradients:
        return list(torch.autograd.grad(output, leaves, output_grad, retain_graph=True))

    return run, run()


def _ours(problem: Problem, output_grad: torch.Tensor, machine: Machine) -> tuple[Run, Gradients]:
    work, shared, device = problem.workload, problem.shared, problem.device
    heads: dict[str, Any] = {"num_heads": work.heads, "kv_num_heads": work.kv_heads}
    differentiated = {"query": shared["query"], **problem.layers[0]}
    lengths = {name: shared[name] for name in ("cumulative", "past", "block_table")}
    inputs = {**differentiated, **lengths, "kv_seqlens": shared["cumulative"].diff()}
    results = {
        "output": problem.outputs[0],
        "lse": torch.empty(*problem.tokens, work.heads, device=device),
    }
    forward = helper.make_node(
        "PagedAttention",
        ["query", "", "", "key_cache", "value_cache", *lengths, *[""] * 11, "kv_seqlens"],
        ["output", "", "", "lse"],
        domain="ortops",
        **heads,
    )
    nodes_run([forward], inputs, results, machine)()

    inputs = {"output_grad": output_grad.view_as(shared["query"]), **inputs, **results}
    grads = {f"{name}_grad": torch.full_like(x, torch.nan) for name, x in differentiated.items()}
    backward = helper.make_node("PagedAttentionGrad", [*inputs], [*grads], domain="ortops", **heads)
    run = nodes_run([backward], inputs, grads, machine)
    run()
    machine.synchronize()
    query_grad, *cache_grads = grads.values()
    return run, [query_grad.view_as(output_grad), *(_unpage(problem, x) for x in cache_grads)]
