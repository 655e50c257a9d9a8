"""Puts chosen ONNX nodes in a trace, in place of the model's own code."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from types import EllipsisType
from typing import Any
from unittest import mock

import torch

#: Functions, by the object and the attribute that they stand in for.
Replacements = dict[tuple[Any, str], Callable[..., Any]]
# Reductions that compute in the type that their argument `dtype` names.
_WIDENING = {
    getattr(owner, name)
    for owner in (torch, torch.Tensor, torch.nn.functional)
    for name in ("softmax", "log_softmax", "sum", "mean")
    if hasattr(owner, name)
}


@contextlib.contextmanager
def replaced(functions: Replacements) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for (owner, name), function in functions.items():
            stack.enter_context(mock.patch.object(owner, name, function))
        yield


def emit(
    operator: str,
    inputs: Sequence[torch.Tensor | None],
    like: Sequence[torch.Tensor],
    **attributes: Any,
) -> list[torch.Tensor]:
    """A `domain::name` node with outputs shaped and typed as `like`. Run eagerly, they are zero."""
    pairs = list(map(_real, like))
    outputs = torch.onnx.ops.symbolic_multi_out(
        operator,
        [None if x is None else _real(x) for x in inputs],
        attributes,
        dtypes=[x.dtype for x in pairs],
        shapes=[x.shape for x in pairs],
        version=1,
    )
    return [torch.view_as_complex(y) if x.is_complex() else y for x, y in zip(like, outputs)]


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


class Respellings(torch.overrides.TorchFunctionMode):
    """Replaces the calls that torch's exporter translates badly, or not at all."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        match function, args:
            # The exporter would cast only the result, and a router's probabilities would tie.
            case _, (x, *rest) if function in _WIDENING and (dtype := (kwargs or {}).get("dtype")):
                return function(x.to(dtype), *rest, **kwargs | {"dtype": None})
            # torch would count the mask's entries, across all the sequences of a step.
            case torch.Tensor.__setitem__, (x, torch.Tensor(dtype=torch.bool) as mask, int() as n):
                x.masked_fill_(mask[(..., *[None] * (x.ndim - mask.ndim))], n)
                return None
            # M-RoPE interleaves its axes so. ORT's ScatterND is slow on CUDA, and prints a warning.
            case torch.Tensor.__setitem__, (x, (EllipsisType(), slice(step=int()) as part), y) if (
                isinstance(y, torch.Tensor) and y.shape == x[..., part].shape
            ):
                order = list(range(width := x.shape[-1]))
                order[part] = range(width, width + len(order[part]))
                x.copy_(torch.cat([x, y], -1).index_select(-1, torch.tensor(order)))
                return None
            # Some rotary embeddings are complex.
            case torch.Tensor.unsqueeze, (x, axis) if x.is_complex():
                return torch.view_as_complex(_real(x).unsqueeze(axis % (x.ndim + 1)))
            case torch.Tensor.__getitem__, (x, tuple(index)) if x.is_complex():
                return torch.view_as_complex(_real(x)[(*index, slice(None))])
        return function(*args, **kwargs or {})
