"""Traces a layer's experts as operators that compute only the chosen ones, and copy no weights.

The router is traced as the model defines it, so every way of choosing experts works.
"""

import functools
import itertools
import math
from typing import Any

import torch

from ortops._export.operators import Replacements, emit
from ortops.passes.fallbacks import FALLBACK
from ortops.passes.graph.flow import STOCK

INTERLEAVED, CONCATENATED = 1, 2  # MoE's `swiglu_fusion`: the order of the gate and up rows
_NOT_CHOSEN = -1e4  # a router logit whose softmax is zero, and that fits float16


def find_experts(model: Any) -> list[Any]:
    """The modules that follow transformers' interface for experts."""
    return [module for module in model.modules() if hasattr(module, "is_transposed")]


def expert_forwards(model: Any) -> Replacements:
    """What to trace for each module of experts: ORT's MoE where it has their activation."""
    return {
        (experts, "forward"): functools.partial(_moe, experts, attributes)
        if (attributes := _moe_attributes(experts))
        else functools.partial(_grouped, experts)
        for experts in find_experts(model)
    }


def _moe_attributes(experts: Any) -> dict[str, Any] | None:
    """The attributes with which MoE's activation gives the same numbers as the module's."""
    if not experts.has_gate or getattr(experts, "has_post_expert_norm", False):
        return None

    def setting(name: str, default: float) -> float:
        return float(getattr(experts, name, getattr(experts, f"swiglu_{name}", None)) or default)

    alpha, limit = setting("alpha", 1), setting("limit", math.inf)
    gate_up = torch.randn(2, 64, generator=torch.Generator().manual_seed(0))
    gate_up *= torch.tensor([[1], [100]])  # large enough to show a clamp
    wanted = experts._apply_gate(gate_up)
    layouts = {INTERLEAVED: (gate_up[:, ::2], gate_up[:, 1::2]), CONCATENATED: gate_up.chunk(2, 1)}
    for (fusion, (gate, up)), beta in itertools.product(layouts.items(), (0.0, 1.0)):
        low = gate.clamp(max=limit)
        if wanted.allclose(low * (alpha * low).sigmoid() * (up.clamp(-limit, limit) + beta)):
            found = {"activation_type": "swiglu", "swiglu_fusion": fusion}
            found |= {"activation_alpha": alpha, "activation_beta": beta}
            return found | ({"swiglu_limit": limit} if limit < math.inf else {})
        gelu = torch.nn.functional.gelu(gate, approximate="tanh")
        if wanted.allclose(gelu * up) and not experts.has_bias:
            return {"activation_type": "geglu", "swiglu_fusion": fusion}
    return None


def _projection(experts: Any, name: str) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The weights as (experts, outputs, inputs), and their bias."""
    weights = getattr(experts, name)
    bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
    return weights.transpose(1, 2) if experts.is_transposed else weights, bias


def _moe(experts: Any, attributes: dict[str, Any], *args: Any, **kwargs: Any) -> torch.Tensor:
    """MoE routes by a softmax of its own. It is given logits that reproduce the router's choice."""
    tokens, chosen, weights = *args, *kwargs.values()
    first, second = _projection(experts, "gate_up_proj"), _projection(experts, "down_proj")
    weights = weights.float().clamp(min=1e-30)
    total = weights.sum(-1, keepdim=True)
    # Relative to the mean, the logarithms lose least when they are rounded to 16 bits.
    logits = (weights / total * chosen.shape[1]).log()
    routes = torch.full((tokens.shape[0], first[0].shape[0]), _NOT_CHOSEN)
    routes = routes.scatter(1, chosen, logits)
    domain = STOCK if attributes["activation_type"] == "swiglu" else FALLBACK
    (mean,) = emit(
        f"{domain}::MoE",
        [tokens, routes.to(tokens.dtype), *first, *second],
        like=[tokens],
        k=chosen.shape[1],
        normalize_routing_weights=1,
        **attributes,
    )
    return mean * total.to(tokens.dtype)


def _grouped(experts: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Two grouped products, with the module's own activation traced between them."""
    tokens, chosen, weights = *args, *kwargs.values()

    def project(rows: torch.Tensor, name: str) -> torch.Tensor:
        matrices, bias = _projection(experts, name)
        like = rows.new_empty(rows.shape[0], matrices.shape[1])
        (rows,) = emit(f"{FALLBACK}::GroupedMatMul", [rows, ids, matrices], like=[like])
        return rows if bias is None else rows + bias[ids]

    ids, rows = chosen.flatten(), tokens.repeat_interleave(chosen.shape[1], 0)
    if experts.has_gate:
        rows = experts._apply_gate(project(rows, "gate_up_proj"))
    else:
        rows = experts.act_fn(project(rows, "up_proj"))
    rows = project(rows, "down_proj")
    if getattr(experts, "has_post_expert_norm", False):
        rows = experts._apply_post_expert_norm(rows, ids)
    return (rows.view(*chosen.shape, -1) * weights[..., None]).sum(1).to(tokens.dtype)
