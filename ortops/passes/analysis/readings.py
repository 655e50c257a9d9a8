"""Guesses what the model's inputs are for, from how the graph uses them.

A guess is a reading. It decides only the sizes at which the graph is probed: a reading under which
shapes do not agree is passed over, and no reading alone makes an input padding.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir

from ortops.passes.analysis.interface import Axis, Free, Interface
from ortops.passes.analysis.pasts import find_pasts, free_axes, is_float, rank
from ortops.passes.graph.flow import RESHAPES, Flow, operand, operands, unprojected

# Multiples of these suit patches and strides of up to 32, then of 14 and of speech encoders.
_PATCH_UNITS = (32, 448)


def readings(
    flow: Flow, query: ir.Value, value: ir.Value, modified: Sequence[ir.Value]
) -> Iterator[Interface]:
    """Plausible interfaces, likeliest first, judging by the first attention block.

    `modified` are values of that block that its mask and bias flow into.
    """
    inputs = [given for given in flow.inputs if given.shape is not None and given.dtype]
    pasts = find_pasts(flow, inputs)
    others = [given for given in inputs if given not in pasts and rank(given) >= 2]
    in_value = [given for given in others if flow.sources(given) & flow.sources(value)]
    in_query = [given for given in others if flow.sources(given) & flow.sources(query)]
    in_mask = unprojected(modified)
    # Q, K and V may be inputs of their own. A float input that only masks is no activation.
    floats = [given for given in others if is_float(given) and rank(given) >= 3]
    embedded = [given for given in floats if given in in_value or given not in in_mask]
    # Token types go into a running count that numbers the images, which padding seldom does.
    sums = [node for v in in_mask if (node := v.producer()) and node.op_type == "CumSum"]
    counted = flow.sources(*(operands(node)[0] for node in sums))
    masks = sorted(
        mask_inputs(flow, modified),
        key=lambda given: (bool(flow.sources(given) & counted), given in in_value),
    )
    # The state of a recurrent layer has no free axis but the batch.
    candidates = sorted(
        in_query or in_value,
        key=lambda given: (not any(free_axes(given)), given not in embedded, given not in in_value),
    )
    for mask in (*masks, None):
        tokens = next((given for given in candidates if given is not mask), None)
        if tokens is None or (mask and not _has_row_per_sequence(mask, tokens)):
            continue
        content = flow.required_sources(value, tokens, *pasts, *embedded)
        content &= ~flow.sources(*filter(None, [mask]))
        # Lengths with other names count as unrelated, unless the graph needs them to agree.
        tried = []
        for unrelated, apart, pairs in (
            *((others, True, []), (others, False, []), (embedded, False, []), ([], False, [])),
            (others, True, [given for given in masks if given not in (mask, tokens)]),
        ):
            roles = _Roles(flow, pasts, tokens, mask, pairs)
            if (axes := roles.assign(inputs, unrelated, apart)) not in tried:
                tried.append(axes)
                yield Interface(
                    axes, roles.static, tokens, roles.token_axis, mask, pasts, roles.names, content
                )


def widened_readings(plain: Sequence[Interface], content: int) -> Iterator[Interface]:
    """The `plain` readings, with more for images and sounds and for shapes that get lost.

    `content` are the inputs that the activations of any block come from.
    """
    plain = [replace(interface, content=content) for interface in plain]
    scaled = [found for unit in _PATCH_UNITS if plain and (found := _in_patches(plain[0], unit))]
    yield from (*scaled, *plain)
    for interface in (*scaled[:1], *plain[:1]):
        for tokens in (Free(len(interface.axes)), "new"):
            yield replace(interface, assumed_tokens=tokens)


def mask_inputs(flow: Flow, modified: Sequence[ir.Value]) -> list[ir.Value]:
    """The matrices among the graph's inputs that flow into masks and are no ids."""
    inputs = set(flow.inputs)
    return [
        value
        for value in unprojected(modified)
        if value in inputs and rank(value) == 2 and not _is_index(flow, value)
    ]


def _is_index(flow: Flow, value: ir.Value) -> bool:
    """Whether the input picks rows of a table, as token and position ids do."""
    for node in flow.readers[value]:
        if node.op_type.startswith("Gather") and operand(node, 1) is value:
            return True
        if node.op_type in RESHAPES and _is_index(flow, node.outputs[0]):
            return True
    return False


def _has_row_per_sequence(mask: ir.Value, tokens: ir.Value) -> bool:
    """False for a matrix that is declared, or given to Attention, with a row for each query."""
    assert mask.shape is not None and tokens.shape is not None
    rows, (batch, *rest) = mask.shape[0], tokens.shape
    if any(node.op_type == "Attention" for node in mask.consumers()):
        return False
    if isinstance(rows, int):
        return rows == batch
    return rows.value is None or rows == batch or rows not in rest


class _Roles:
    """Says which length each free axis of the inputs stands for."""

    def __init__(
        self,
        flow: Flow,
        pasts: dict[ir.Value, int],
        tokens: ir.Value,
        mask: ir.Value | None,
        pairs: Sequence[ir.Value],
    ) -> None:
        """`pairs` are masks with a row for each query."""
        self.flow, self._tokens = flow, tokens
        self.token_axis = next((i for i in free_axes(tokens) if i), 1 if rank(tokens) < 4 else 2)
        self._known: dict[ir.Value, dict[int, Axis]] = {}
        self._known[tokens] = {0: "batch", self.token_axis: "new"}
        for past, axis in pasts.items():
            batch = next((i for i in free_axes(past) if i != axis), 0)
            self._known[past] = {batch: "batch", axis: "past"}
        self.static: dict[str, int] = {} if pasts else {"past": 0}
        for dim, role in self._declared():
            if isinstance(dim, int):
                self.static.setdefault(str(role), dim)
        self._known.update({given: {0: "new", 1: "total"} for given in pairs})
        if mask is not None:
            self._known[mask] = {0: "batch", 1: "total"}
        self.names: dict[str, Axis] = {
            dim.value: role
            for dim, role in reversed(self._declared())
            if isinstance(dim, ir.SymbolicDim) and dim.value
        }
        self._free = 0

    def _declared(self) -> list[tuple[int | ir.SymbolicDim, Axis]]:
        return [
            (list(value.shape or ())[axis], role)
            for value, roles in self._known.items()
            for axis, role in roles.items()
        ]

    def assign(
        self, inputs: Sequence[ir.Value], unrelated: Sequence[ir.Value], apart: bool
    ) -> dict[ir.Value, tuple[Axis, ...]]:
        """With `apart`, the `unrelated` inputs' lengths differ from each other too."""
        axes = {}
        # Masks come last and so get the greatest lengths: a look-up in them stays in range.
        for value in sorted(inputs, key=lambda v: rank(v) == 2 and not _is_index(self.flow, v)):
            roles = self._known.get(value, {})
            if not roles or value is self._tokens:  # an image has a second length
                roles = self._guess(value, value in unrelated or bool(roles), apart) | roles
            axes[value] = tuple(
                dim if isinstance(dim, int) else roles.get(axis, "other")
                for axis, dim in enumerate(value.shape or ())
            )
        return axes

    def _guess(self, value: ir.Value, unrelated: bool, apart: bool) -> dict[int, Axis]:
        free, dims = free_axes(value), list(value.shape or ())
        batched = "batch" not in self.static and rank(value) > 1 and (0 in free or len(free) > 1)
        usual = ["batch"] * batched + ([] if unrelated else ["new", "total"])
        roles: dict[int, Axis] = {}
        for place, axis in enumerate(free):
            name = getattr(dims[axis], "value", None)
            if name in self.names:
                roles[axis] = self.names[name]
            elif place < len(usual):
                roles[axis] = usual[place]
            elif apart:
                roles[axis], self._free = Free(self._free), self._free + 1
                self.names.update({name: roles[axis]} if name else {})
        return roles


def _in_patches(interface: Interface, unit: int) -> Interface | None:
    """The reading in which images and sounds, whose last axis is free, are multiples of `unit`."""
    spatial = [
        axis
        for value, axes in interface.axes.items()
        if is_float(value) and value not in (*interface.pasts, interface.mask)
        if len(axes) > 1 and not isinstance(axes[-1], int)
        for axis in axes
        if axis == "new" or isinstance(axis, Free)
    ]
    if not spatial or ("new" in spatial and interface.pasts):
        return None
    scaled: dict[Axis, Axis] = {a: Free(i, unit) for i, a in enumerate(dict.fromkeys(spatial))}
    if "new" in scaled:  # the step then has no tokens of its own
        scaled["total"] = scaled["new"]
        interface = replace(interface, mask=None, static=interface.static | {"new": 1})
    return replace(
        interface,
        axes={
            value: tuple(scaled.get(a, a) for a in axes) for value, axes in interface.axes.items()
        },
        names={name: scaled.get(axis, axis) for name, axis in interface.names.items()},
    )
