"""What the model's inputs are for, and the shape that each has in a step of given sizes."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import onnx_ir as ir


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
class Free:
    """A length that follows no other. Each `number` gets its own values in the probes."""

    number: int
    #: What the length is a multiple of, for an image or a sound that is cut into patches.
    unit: int = 1

    def at(self, sizes: Sizes) -> int:
        # Neither formula is linear in `other`, so no two lengths look related.
        if self.unit == 1:
            return sizes.other + self.number * (1 + sizes.other % 5)
        patches = 2 + self.number % 2 + math.isqrt(sizes.other) // 4 * (1 + self.number)
        return self.unit * patches


#: An input axis: a static length, a field of `Sizes`, a multiple of such a field, or a free length.
Axis = int | str | tuple[int, str] | Free


@dataclass(frozen=True)
class Interface:
    """One reading of the inputs. Whether it is right shows when the graph is probed with it."""

    axes: dict[ir.Value, tuple[Axis, ...]]
    static: dict[str, int]  # the fields of `Sizes` that the model fixes
    tokens: ir.Value  # an input with one entry per new token
    token_axis: int
    mask: ir.Value | None  # (batch, total), zero at padding
    pasts: dict[ir.Value, int]  # each with its time axis
    names: dict[str, Axis]  # what each declared axis name stands for
    content: int  # the inputs that activations come from, as in `Flow.sources`
    #: The number of tokens to assume where shapes cannot be derived.
    assumed_tokens: Axis | None = None

    def fit(self, sizes: Sizes) -> Sizes:
        return sizes._replace(**self.static)

    def shape(self, value: ir.Value, sizes: Sizes) -> tuple[int, ...]:
        return tuple(axis_length(axis, sizes) for axis in self.axes[value])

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
        stated = (
            d if isinstance(d, int) else self.names.get(d.value or "") for d in value.shape or ()
        )
        axes = [self.assumed_tokens if axis is None else axis for axis in stated]
        if value.shape is None or None in axes:
            return None
        return tuple(axis_length(axis, sizes) for axis in axes if axis is not None)


def axis_length(axis: Axis, sizes: Sizes) -> int:
    if isinstance(axis, int):
        return axis
    if isinstance(axis, Free):
        return axis.at(sizes)
    factor, name = (1, axis) if isinstance(axis, str) else axis
    return factor * int(getattr(sizes, name))
