"""The description of one attention block, which recognition fills in and emitters read.

Shapes use b for the batch, h for heads, s for tokens and d for a head's channels.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

_ORDERS = ("bshd", "bhsd", *map("".join, itertools.permutations("bshd")))


@dataclass(frozen=True)
class Table:
    """Where a rotary cosine or sine is found: `value` as rows of `width`, cut to `columns`."""

    value: ir.Value
    width: int
    columns: range
    negated: bool
    batched: bool  # a row for each token of each sequence, or one set of rows for all
    rows: ir.Value | None = None  # each token's row, if `value` holds all positions


@dataclass(frozen=True)
class Rotary:
    cos: Table
    sin: Table
    interleaved: bool


@dataclass(frozen=True)
class Norm:
    gain: np.ndarray
    epsilon: float


@dataclass(frozen=True)
class OperandView:
    """A place at which the fused node can take an operand, and what it must then do itself."""

    value: ir.Value
    index_bhsd: np.ndarray  # each element's flat index in `value`, at the main probe's sizes
    size: int  # of `value`, likewise
    scale: float = 1.0
    rotary: Rotary | None = None
    norm: Norm | None = None

    @property
    def heads(self) -> int:
        return int(self.index_bhsd.shape[1])

    @property
    def head_size(self) -> int:
        return int(self.index_bhsd.shape[3])

    def has_order(self, order: str) -> bool:
        """Whether `value` holds this operand and nothing else, with its axes in `order`."""
        stored = self.index_bhsd.transpose(["bhsd".index(axis) for axis in order])
        return stored.size == self.size and np.array_equal(stored.ravel(), np.arange(self.size))

    @property
    def order(self) -> str | None:
        whole = self.index_bhsd.size == self.size
        return next(filter(self.has_order, _ORDERS), None) if whole else None

    def gather(self, array: np.ndarray) -> np.ndarray:
        """The operand, as (b, h, s, d), out of the elements of `value`."""
        return array.ravel()[self.index_bhsd]

    def scatter(self, operand_bhsd: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        array = np.zeros(self.size, np.float32)
        array[self.index_bhsd] = operand_bhsd
        return array.reshape(shape)


@dataclass(frozen=True)
class Term:
    """Something that is added to the scores, or that hides some of them."""

    value: ir.Value
    lead: tuple[int, ...]  # the scores' batch and head axes where it meets them, at the main probe
    gain: float = 1.0
    hides_when: bool | None = None  # set for a condition


@dataclass(frozen=True)
class Visibility:
    """The keys that a query at position p sees: p - window < key <= p + ahead, and not padding."""

    window: int | None = None
    ahead: int | None = None
    padding: bool = False

    @property
    def causal(self) -> bool:
        return self.ahead == 0


@dataclass(frozen=True)
class Cache:
    past: ir.Value
    present: ir.Value | None


@dataclass(frozen=True)
class Block:
    """With `caches`, `key` and `value` hold the new tokens. Without, they hold all of them."""

    query: OperandView
    key: OperandView
    value: OperandView
    output: OperandView
    scale: float
    softcap: float
    sinks: np.ndarray | None
    visibility: Visibility
    bias: tuple[Term, ...]
    dtype: ir.DataType
    caches: tuple[Cache, Cache] | None
    read_only: bool  # `key` and `value` hold earlier tokens too, and nothing is appended
    packed: bool = False  # one tensor holds Q, K and V
    gated: bool = False  # the query's tensor holds an output gate for each head

    def features(self) -> tuple[str, ...]:
        """What the node does for the block, in the report's words."""
        rotary, seen = self.query.rotary, self.visibility
        kinds = []
        if rotary is not None:
            kinds += ["partial"] * (2 * len(rotary.cos.columns) < self.query.head_size)
            kinds += ["interleaved"] * rotary.interleaved
        found = {
            "packed QKV": self.packed,
            "Q norm": self.query.norm is not None,
            "K norm": self.key.norm is not None,
            " ".join([*kinds, "rotary"]): rotary is not None,
            "cache append": self.caches is not None,
            "head repeat": self.key.heads < self.query.heads,
            "scale": self.scale != 1,
            f"softcap {self.softcap:g}": self.softcap > 0,
            "bias": bool(self.bias),
            "causal mask": seen.causal,
            f"window {seen.window}": seen.window is not None,
            f"right window {seen.ahead}": bool(seen.ahead),
            "padding": seen.padding,
            "sinks": self.sinks is not None,
            "output gate": self.gated,
        }
        return tuple(name for name, present in found.items() if present)
