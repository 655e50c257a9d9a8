"""Traces short convolutions and the gated delta rule as ONNX Runtime's own operators.

transformers gives these layers' kernels the same names in every family, so that they can be
replaced. Everything around them is traced as the model defines it.
"""

import functools
import sys
from types import ModuleType
from typing import Any

import torch

from ortops._errors import OrtopsError
from ortops._export.cache import STATEFUL_LAYERS, TracedCache, layer_types
from ortops._export.operators import Replacements, emit
from ortops.passes.graph.flow import STOCK

_CONVOLUTION = "causal_conv1d_fn"
_DELTA_RULES = ("torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention")
_KEYS_AND_VALUES = frozenset({"full_attention", "sliding_attention", "chunked_attention"})


def require_known_states(model: Any) -> None:
    """Refuse a model whose layers keep anything but keys, values and the two states here."""
    kinds = set(layer_types(model)) - _KEYS_AND_VALUES
    defined = {name for source in _sources(model) for name in vars(source)}
    known = {"conv"} if _CONVOLUTION in defined else set()
    known |= STATEFUL_LAYERS if defined.intersection(_DELTA_RULES) else set()
    if any(hasattr(module, "A_log") and hasattr(module, "D") for module in model.modules()):
        kind = "Mamba (state-space)"
    elif kinds - known:
        kind = f"{model.config.model_type} {min(kinds - known)}"
    else:
        return
    raise OrtopsError(
        f"it has {kind} layers, and only the states of attention, the gated delta rule "
        "and short convolutions are supported"
    )


def state_kernels(model: Any, cache: TracedCache) -> Replacements:
    """What to trace in place of the model's kernels."""
    kernels: dict[str, Any] = {
        _CONVOLUTION: _convolution,
        **dict.fromkeys(_DELTA_RULES, _delta_rule),
    }
    return {
        (source, name): functools.partial(kernels[name], cache)
        for source in _sources(model)
        for name in kernels.keys() & vars(source)
    }


def _sources(model: Any) -> set[ModuleType]:
    return {sys.modules[type(module).__module__] for module in model.modules()}


def _convolution(
    cache: TracedCache,
    x_bcs: torch.Tensor,
    weight_ck: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    **_: Any,
) -> torch.Tensor:
    if activation not in (None, "silu", "swish"):
        raise OrtopsError(f"its convolutions end in {activation}, and only SiLU is supported")
    name = f"{cache.layer_index}.conv"
    if (past := cache.states.get(name)) is None:
        past = x_bcs.new_zeros(*x_bcs.shape[:2], weight_ck.shape[1] - 1)
    output, cache.states[name] = emit(
        f"{STOCK}::CausalConvWithState",
        [x_bcs, weight_ck.unsqueeze(1), bias, past],
        like=[x_bcs, past],
        activation="silu" if activation else "none",
    )
    return output


def _delta_rule(
    cache: TracedCache,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    name = f"{cache.layer_index}.recurrent"
    if (past := cache.states.get(name)) is None:
        batch, _tokens, heads, value_size = value.shape
        past = torch.zeros(batch, heads, value_size, key.shape[-1])
    output, cache.states[name] = emit(
        f"{STOCK}::GatedDeltaNet",
        [query, key, value, None, g.float(), beta.float(), past],
        like=[value, past],
        qk_l2_norm=int(use_qk_l2norm_in_kernel),
    )
    return output, cache.states[name]
