"""The description of one attention block, which recognition fills in and emitters read.

Shapes use b for the batch, h for heads, s for tokens and d for a head's channels.
"""

from __future__ import annotations

import enum
import functools
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ortops.passes.analysis.interface import Sizes
from ortops.passes.analysis.shapes import Lengths

#: A score this low counts as hidden. Older exports add -10000, which bf16 rounds to this.
HIDDEN = -9984.0
#: Which entries of a padding mask stand for real keys: those inside a range, or those outside it.
KEY_TESTS = {
    "nonzero": (0, 0, False),
    "zero": (0, 0, True),
    "positive": (-math.inf, 0, False),
    "one": (1, 1, True),
}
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

    @functools.cached_property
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
    fill: float = HIDDEN  # what a condition turns the scores that it hides into
    may_be_short: bool = False  # whether keys beyond its last column are hidden


@dataclass(frozen=True)
class KeyMask:
    """Padding: `source` has a row for each sequence, in which a key's entry tells if it is real."""

    source: ir.Value
    test: str = "nonzero"  # one of `KEY_TESTS`
    may_be_short: bool = False


class Alignment(enum.Enum):
    """Where the queries stand among the keys."""

    BOTTOM_RIGHT = enum.auto()  # the last query at the last key
    TOP_LEFT = enum.auto()  # the first query at the first key
    AFTER_PAST = enum.auto()  # the first query at the first key that is not cached


@dataclass(frozen=True)
class Visibility:
    """The keys that a query at position p sees: p - window < key <= p + ahead, and not padding."""

    window: int | None = None
    ahead: int | None = None
    alignment: Alignment = Alignment.BOTTOM_RIGHT
    padding: KeyMask | None = None
    #: A label for each token. Those that share one from zero up, as in an image, see each other.
    spans: ir.Value | None = None
    #: How many keys each sequence has, if not all.
    lengths: ir.Value | None = None

    @property
    def causal(self) -> bool:
        return self.ahead == 0

    @property
    def is_banded(self) -> bool:
        return self.window is not None or self.ahead is not None

    def band(self, sizes: Sizes) -> np.ndarray:
        """The (queries, keys) that the window and causality show."""
        first = 0 if self.alignment is Alignment.TOP_LEFT else sizes.past
        distance = np.arange(sizes.total) - np.arange(first, first + sizes.new)[:, None]
        ahead = math.inf if self.ahead is None else self.ahead
        return (distance > -(self.window or math.inf)) & (distance <= ahead)


@dataclass(frozen=True)
class Scoring:
    """What happens between the two products."""

    scale: float
    softcap: float
    terms: tuple[Term, ...]
    sinks: np.ndarray | None = None
    given: Visibility = field(default_factory=Visibility)  # by attributes, whatever the terms say
    zeroed: tuple[Term, ...] = ()  # conditions that clear probabilities, after the softmax
    head_scales: np.ndarray | None = None  # a further factor for each head


class ScoreShape(NamedTuple):
    """The true sizes of a block's scores, in each probe of the whole graph."""

    batch: Lengths
    heads: int
    queries: Lengths
    keys: Lengths

    @classmethod
    def of(cls, heads: int, sizes: Iterable[Sizes]) -> ScoreShape:
        batch, queries, keys = zip(*((own.batch, own.new, own.total) for own in sizes))
        return cls(batch, heads, queries, keys)


@dataclass(frozen=True)
class Cache:
    past: ir.Value | None
    present: ir.Value | None


class Form(enum.Enum):
    """How the node gets its keys and values."""

    OWN_TOKENS = enum.auto()  # one for each query, which it appends to the caches if it has any
    SHARED_CACHE = enum.auto()  # all of a decoder's, from a cache that it does not append to
    READ_ONLY = enum.auto()  # any number, after the graph has joined them to the pasts, if any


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
    masks: tuple[ir.Value, ...]  # the graph's masks and biases, as they meet the scores
    scores: ScoreShape
    dtype: ir.DataType
    caches: tuple[Cache, Cache] | None
    form: Form
    in_step: bool  # the queries are a decoder's new tokens, and the keys all its tokens so far
    head_scales: np.ndarray | None  # by which Q is multiplied before the node
    projection_bias: ir.Value | None  # to be added to Q, K and V, in that order
    by_head: bool = False  # the node reads K and V as (b, h, s, d)
    packed: bool = False  # one tensor holds Q, K and V
    gated: bool = False  # the query's tensor holds an output gate for each head

    @property
    def attends_to_itself(self) -> bool:
        return self.in_step or self.form is Form.OWN_TOKENS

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
            "cache append": self.caches is not None and self.form is Form.OWN_TOKENS,
            "head repeat": self.key.heads < self.query.heads,
            "scale": self.scale != 1,
            f"softcap {self.softcap:g}": self.softcap > 0,
            "bias": bool(self.bias),
            "causal mask": seen.causal,
            f"window {seen.window}": seen.window is not None,
            f"right window {seen.ahead}": bool(seen.ahead),
            "bidirectional spans": seen.spans is not None,
            "padding": seen.padding is not None,
            "key lengths": seen.lengths is not None,
            "sinks": self.sinks is not None,
            "output gate": self.gated,
        }
        return tuple(name for name, present in found.items() if present)
