"""Check a sample of the first layer's results against plain fp32 attention in torch.

`ortops.reference` would take minutes at these sizes; this takes milliseconds on the same device.
"""

import torch

from ortops._bench.layers.caches import decode_bytes
from ortops._bench.layers.problem import Problem
from ortops._bench.layers.tensors import require_close
from ortops._bench.layers.workload import CACHE_FORMATS, GROUP_SIZE

_SAMPLED_QUERIES = 24
# By the bits of a code: about twice the error of rounding normal numbers to it.
_ROUNDING_TOLERANCES = {2: 0.7, 4: 0.35, 6: 0.2, 8: 0.2}


def erase_results(problem: Problem) -> None:
    """Remove what an earlier run wrote, so that it cannot pass for the next one's work."""
    problem.outputs[0].view(torch.uint8).fill_(0xFF)  # NaN, in every float type
    if problem.workload.form != "append":
        return
    for sequence in _sampled_sequences(problem):
        new, total = problem.workload.lengths[sequence]
        for name in problem.layers[0]:
            cache, index = problem.rows(name, sequence, total - new, total)
            cache[index] = 0


def check_results(problem: Problem, output: torch.Tensor, column: str = "ours") -> float:
    """The output's worst relative error. A `bare` kernel neither rotates nor appends."""
    work = problem.workload
    # Some kernels round the query or the probabilities to 8 bits too.
    tolerance = 1e-4 if work.dtype == "float32" else 0.1 if work.cache else 0.02
    rounding = _ROUNDING_TOLERANCES[CACHE_FORMATS[work.cache].bits] if work.cache else tolerance
    if column == "ort" and any(new > 1 for new, _ in work.lengths):
        tolerance = rounding  # it attends to a prompt's K and V as they were before quantization
    output = output.float().reshape(-1, work.heads, work.value_size)
    output = output * problem.shared.get("out_scale", 1.0)
    queries = problem.shared["query"].float()
    errors = []
    for sequence in _sampled_sequences(problem):
        new, total = work.lengths[sequence]
        first = sum(count for count, _ in work.lengths[:sequence])
        picked = torch.linspace(0, new - 1, min(new, _SAMPLED_QUERIES)).long().to(problem.device)
        tokens, positions = first + picked, total - new + picked

        stored = {side: _read_rows(problem, side, sequence) for side in work.sides}
        keys, values = stored["key"], stored[work.sides[-1]][..., : work.value_size]
        query, gate = _heads(queries, tokens, work.heads).tensor_split([work.head_size], -1)
        if work.form == "append" and column != "bare":
            query = _norm_and_rotate(problem, query, "q_norm", tokens, positions)
            fresh = {side: _heads(problem.shared[side], tokens, work.kv_heads) for side in stored}
            fresh["key"] = _norm_and_rotate(problem, fresh["key"], "k_norm", tokens, positions)
            for side, rows in stored.items():
                require_close(f"appended {side}s", rows[positions], fresh[side], rounding)
        expected = _attend(problem, sequence, query, positions, keys, values)
        if work.gated:
            expected *= gate.sigmoid()
        errors.append(require_close("output", output[tokens], expected, tolerance))
    return max(errors)


def _sampled_sequences(problem: Problem) -> set[int]:
    lengths = problem.workload.lengths
    longest = max(range(len(lengths)), key=lambda sequence: lengths[sequence][1])
    return {0, len(lengths) // 2, len(lengths) - 1, longest}


def _heads(x: torch.Tensor, tokens: torch.Tensor, heads: int) -> torch.Tensor:
    return x.flatten(0, -2)[tokens].float().unflatten(1, (heads, -1))


def _read_rows(problem: Problem, side: str, sequence: int) -> torch.Tensor:
    """A sequence's keys or values in fp32: (position, KV head, channel)."""
    work = problem.workload
    if work.form == "no cache":
        return problem.layers[0][side][sequence].float().unflatten(1, (work.kv_heads, -1))
    total = work.lengths[sequence][1]
    cache, index = problem.rows(f"{side}_cache", sequence, 0, total)
    if not work.cache:
        return cache[index].float()
    numbers = decode_bytes(work.cache, cache[index])
    if not work.grouped:
        return numbers * problem.shared[f"{side[0]}_scale"]
    params, index = problem.rows(f"{side}_params", sequence, 0, total)
    scale, offset = params[index].float().repeat_interleave(GROUP_SIZE, -2).unbind(-1)
    return numbers * scale + offset


def _norm_and_rotate(
    problem: Problem, x: torch.Tensor, norm: str, tokens: torch.Tensor, positions: torch.Tensor
) -> torch.Tensor:
    shared, attributes = problem.shared, problem.attributes
    if norm in shared:
        gain = shared[norm].float() + attributes.get("qk_norm_shift", 0.0)
        x = x * gain * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    pair = torch.arange(shared["cos"].shape[1], device=x.device)
    rows = positions[:, None]
    if "position_ids" in shared:
        axis = torch.where(pair < 3 * attributes["mrope_sections"][1], pair % 3, 0)
        rows = shared["position_ids"].flatten(1)[axis][:, tokens].T
    cos, sin = (shared[name][rows, pair].float()[:, None] for name in ("cos", "sin"))
    start = attributes.get("rotary_offset", 0)
    before, a, b, after = x.tensor_split([start + count * len(pair) for count in range(3)], -1)
    return torch.cat([before, a * cos - b * sin, b * cos + a * sin, after], -1)


def _attend(
    problem: Problem,
    sequence: int,
    query: torch.Tensor,
    positions: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
) -> torch.Tensor:
    work, shared = problem.workload, problem.shared
    scale = problem.attributes.get("scale", work.head_size**-0.5)
    scores = scale * torch.einsum("qhgd,khd->qhgk", query.unflatten(1, (work.kv_heads, -1)), keys)
    if work.softcap:
        scores = work.softcap * (scores / work.softcap).tanh()
    if work.bias:
        scores += shared["bias"][0, :, positions].transpose(0, 1).reshape(scores.shape)
    age = positions[:, None] - torch.arange(len(keys), device=keys.device)
    visible = ((age >= 0) | (not work.causal)) & (
        age < (work.window if work.window > 0 else len(keys))
    )
    if "key_mask" in shared:
        visible &= shared["key_mask"][sequence, : len(keys)]
    scores = scores.masked_fill(~visible[:, None, None], -torch.inf)
    denominator = scores.logsumexp(-1, keepdim=True)
    if "head_sink" in shared:
        denominator = denominator.logaddexp(shared["head_sink"].float().view(work.kv_heads, -1, 1))
    weights = (scores - denominator).exp().nan_to_num()  # a row that sees no key is zero
    return torch.einsum("qhgk,khd->qhgd", weights, values).flatten(1, 2)
