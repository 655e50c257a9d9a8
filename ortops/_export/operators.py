"""Puts chosen ONNX nodes in a trace, in place of the model's own code."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch

#: Functions, by the object and the attribute that they stand in for.
Replacements = dict[tuple[Any, str], Callable[..., Any]]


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
    dtypes, shapes = [x.dtype for x in like], [x.shape for x in like]
    return list(
        torch.onnx.ops.symbolic_multi_out(
            operator, inputs, attributes, dtypes=dtypes, shapes=shapes, version=1
        )
    )
