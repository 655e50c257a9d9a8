"""What the model's inputs are for, judged by how the graph uses them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import onnx_ir as ir

from ortops.passes.graph.flow import (
    RESHAPES,
    Flow,
    attribute,
    is_grouped_attention,
    operand,
    operands,
    subgraphs,
    unprojected,
)

#: An input axis: a static length, the name of a field of `Sizes`, or a multiple of such a field.
Axis = int | str | tuple[int, str]
_PACKING = RESHAPES | {"Concat", "Transpose"}
_UNPACKING = frozenset({"Cast", "Gather", "Identity", "Split", "Squeeze", "Transpose"})


class Sizes(NamedTuple):
    """The sizes of one step. `other` is any length that is not this sequence's."""

    batch: int
    new: int
    past: int
    other: int = 13

    @property
    def total(self) -> int:
        return self.past + self.new


@dataclass(frozen=True)
class Interface:
    """One reading of the inputs. Whether it is right shows when the graph is probed with it."""

    axes: dict[ir.Value, tuple[Axis, ...]]
    static: dict[str, int]  # the fields of `Sizes` that the model fixes
    tokens: ir.Value  # an input with one entry per new token
    token_axis: int
    mask: ir.Value | None  # (batch, total), zero at padding
    pasts: dict[ir.Value, int]  # each with its time axis
    names: dict[str, str]  # the field of `Sizes` that each declared axis name stands for
    content: int  # the inputs that activations come from, as in `Flow.sources`

    def fit(self, sizes: Sizes) -> Sizes:
        return sizes._replace(**self.static)

    def shape(self, value: ir.Value, sizes: Sizes) -> tuple[int, ...]:
        return tuple(_length(axis, sizes) for axis in self.axes[value])

    def with_past(self, past: ir.Value, new_shape: tuple[int, ...], sizes: Sizes) -> Interface:
        """The reading in which `past` can take new tokens of this shape."""
        axes = list(self.axes[past])
        for index, (axis, length) in enumerate(zip(axes, new_shape)):
            if axis == "batch" and length != sizes.batch:  # with the heads folded in
                axes[index] = length // sizes.batch, "batch"
            elif axis == "other":
                axes[index] = length
        return replace(self, axes=self.axes | {past: tuple(axes)})

    def declared_shape(self, value: ir.Value, sizes: Sizes) -> tuple[int, ...] | None:
        """The shape that the file states for an inner value, if the inputs explain its axes."""
        axes = [
            d if isinstance(d, int) else self.names.get(d.value or "") for d in value.shape or ()
        ]
        if value.shape is None or None in axes:
            return None
        return tuple(a if isinstance(a, int) else getattr(sizes, str(a)) for a in axes)


def _length(axis: Axis, sizes: Sizes) -> int:
    if isinstance(axis, int):
        return axis
    factor, name = (1, axis) if isinstance(axis, str) else axis
    return factor * int(getattr(sizes, name))


def readings(
    flow: Flow, query: ir.Value, value: ir.Value, modified: Sequence[ir.Value]
) -> Iterator[Interface]:
    """Plausible interfaces, likeliest first, judging by the first attention block.

    `modified` are values of that block that its mask and bias flow into.
    """
    inputs = [given for given in flow.inputs if given.shape is not None and given.dtype]
    pasts = _pasts(flow, inputs)
    others = [given for given in inputs if given not in pasts and _rank(given) >= 2]
    in_query = [given for given in others if flow.sources(given) & flow.sources(query)]
    in_value = [given for given in others if flow.sources(given) & flow.sources(value)]
    in_mask = [given for given in unprojected(modified) if given in others]
    # Q, K and V may be inputs of their own. A float input that only masks is no activation.
    floats = [given for given in others if _is_float(given) and _rank(given) >= 3]
    embedded = [given for given in floats if given in in_value or given not in in_mask]
    masks = [given for given in in_mask if _rank(given) == 2 and not _is_index(flow, given)]
    masks.sort(key=lambda given: given in in_value)
    in_query.sort(key=lambda given: (given not in embedded, given not in in_value))
    in_query.sort(key=lambda given: not any(_free_axes(given)))  # such as a convolution's state
    for mask in (*masks, None):
        if (tokens := next((given for given in in_query if given is not mask), None)) is None:
            continue
        content = flow.sources(value, tokens, *pasts, *embedded) & ~flow.sources(
            *filter(None, [mask])
        )
        # Lengths with other names count as unrelated, unless the graph needs them to agree.
        for unrelated in (others, embedded, []):
            axes, static, names, token_axis = _axes(inputs, pasts, tokens, mask, unrelated)
            yield Interface(axes, static, tokens, token_axis, mask, pasts, names, content)


def _rank(value: ir.Value) -> int:
    return len(value.shape or ())


def _is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()


def _is_index(flow: Flow, value: ir.Value) -> bool:
    """Whether the input picks rows of a table, as token and position ids do."""
    for node in flow.readers[value]:
        if node.op_type.startswith("Gather") and operand(node, 1) is value:
            return True
        if node.op_type in RESHAPES and _is_index(flow, node.outputs[0]):
            return True
    return False


def _pasts(flow: Flow, inputs: Sequence[ir.Value]) -> dict[ir.Value, int]:
    """The inputs that new tokens are appended to, each with its time axis."""
    known, pasts = {given for given in inputs if _rank(given) >= 3}, {}
    inner = (node for outer in flow.nodes for g in subgraphs(outer) for node in g.all_nodes())
    for node in (*flow.nodes, *inner):
        if node.op_type == "Concat" and len(node.inputs) >= 2:
            past = uncast(cached_input(flow, node))
            if past in known and _is_float(past):
                pasts[past] = attribute(node, "axis") % _rank(past)
            elif (past := _unpacked_from(past)) in known and _is_returned(flow, node.outputs[0]):
                pasts[past] = (_free_axes(past) or [_rank(past) - 2])[-1]
        elif is_grouped_attention(node) or (node.op_type, node.domain) == ("Attention", ""):
            first = 4 if node.op_type == "Attention" else 3
            given = (uncast(value) for value in node.inputs[first : first + 2] if value)
            pasts.update({value: 2 for value in given if value in known})
    # Beside a cache that grows, a past of fixed length is the state of a convolution.
    growing = {v: axis for v, axis in pasts.items() if v.shape and v.shape.is_dynamic(axis)}
    return growing or pasts


def uncast(value: ir.Value) -> ir.Value:
    """The value before any casts. Models converted to fp16 often keep their fp32 inputs."""
    while (node := value.producer()) is not None and node.op_type in ("Cast", "Identity"):
        value = operands(node)[0]
    return value


def _unpacked_from(value: ir.Value) -> ir.Value:
    """The tensor that `value` is a rearranged part of, as when one input holds both K and V."""
    while (node := value.producer()) is not None and node.op_type in _UNPACKING:
        value = operands(node)[0]
    return value


def _is_returned(flow: Flow, value: ir.Value) -> bool:
    moves = (node for node in flow.readers[value] if node.op_type in _PACKING)
    return value.is_graph_output() or any(_is_returned(flow, node.outputs[0]) for node in moves)


def _free_axes(value: ir.Value) -> list[int]:
    return [axis for axis, dim in enumerate(value.shape or ()) if not isinstance(dim, int)]


def appended(flow: Flow, concat: ir.Node) -> list[ir.Value]:
    """A Concat's inputs, less the empty constant that some caches start from."""

    def is_empty(value: ir.Value) -> bool:
        tensor = ir.convenience.get_const_tensor(value) if flow.is_constant(value) else None
        return tensor is not None and tensor.size == 0

    return [value for value in operands(concat) if not is_empty(value)]


def cached_input(flow: Flow, concat: ir.Node) -> ir.Value:
    """The first part of a Concat, seen through nodes that do nothing."""
    value = (appended(flow, concat) or operands(concat))[0]
    while (node := value.producer()) is not None:
        parts = appended(flow, node) if node.op_type in ("Concat", "Identity", "Cast") else []
        if len(parts) != 1 or (node.op_type == "Cast" and attribute(node, "to") != parts[0].dtype):
            break
        value = parts[0]
    return value


def _axes(
    inputs: Sequence[ir.Value],
    pasts: dict[ir.Value, int],
    tokens: ir.Value,
    mask: ir.Value | None,
    unrelated: Sequence[ir.Value],
) -> tuple[dict[ir.Value, tuple[Axis, ...]], dict[str, int], dict[str, str], int]:
    dims = {value: list(value.shape or ()) for value in inputs}
    dynamic = {value: _free_axes(value) for value in inputs}
    default = 1 if _rank(tokens) < 4 else 2
    token_axis = next((i for i in dynamic[tokens] if i), default)

    roles: dict[ir.Value, dict[int, str]] = {tokens: {0: "batch", token_axis: "new"}}
    for past, axis in pasts.items():
        roles[past] = {next((i for i in dynamic[past] if i != axis), 0): "batch", axis: "past"}
    static = {} if pasts else {"past": 0}
    for value in roles:
        for axis, role in roles[value].items():
            if isinstance(length := dims[value][axis], int):
                static.setdefault(role, length)
    if mask is not None:
        roles[mask] = {0: "batch", 1: "total"}
    named = {
        dim.value: role
        for value in reversed(roles)
        for axis, role in roles[value].items()
        if isinstance(dim := dims[value][axis], ir.SymbolicDim) and dim.value
    }

    def guess(value: ir.Value) -> dict[int, str]:
        free = dynamic[value]
        batched = "batch" not in static and _rank(value) > 1 and (0 in free or len(free) > 1)
        lengths = ["other"] * 3 if value in unrelated else ["new", "total", "other"]
        guessed = dict(zip(free, ["batch"] * batched + lengths))
        return {i: named.get(getattr(dims[value][i], "value", ""), r) for i, r in guessed.items()}

    axes: dict[ir.Value, tuple[Axis, ...]] = {}
    for value in inputs:
        role_of = roles.get(value) or guess(value)
        axes[value] = tuple(
            dim if isinstance(dim, int) else role_of.get(i, "other")
            for i, dim in enumerate(dims[value])
        )
    return axes, static, named, token_axis
