"""Names a block's mask (causal, window, padding) by evaluating it at telling lengths."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ortops.passes.analysis.interface import Sizes
from ortops.passes.analysis.probe import Probe, literal
from ortops.passes.analysis.shapes import ShapeAnalysis
from ortops.passes.analysis.slicing import rows_of
from ortops.passes.attention.block import Term, Visibility
from ortops.passes.attention.scores import HIDDEN
from ortops.passes.graph.flow import Unproven, contents_read, operands, upstream

_LONGEST = 1 << 22  # larger constants stand for "to the end"
_MAX_ELEMENTS = 1 << 25
_RANDOM_ROWS = 4


class _Observation(NamedTuple):
    sizes: Sizes
    rows: np.ndarray  # the queries that were looked at, the first and the last among them
    real: np.ndarray  # (b, t)
    visible: np.ndarray  # (b, rows, t)


def paddings(probe: Probe) -> list[np.ndarray]:
    """Attention masks: full, padded on the left, and with holes and right padding."""
    batch, total = probe.sizes.batch, probe.sizes.total
    full = np.ones((batch, total), bool)
    left = np.arange(total) >= (np.arange(batch)[:, None] + 1) % total
    holes = probe.random.random((batch, total)) < 0.7
    holes[0, -1], holes[-1, 0] = batch == 1, True
    return [full, left, holes]


def feed_padding(probe: Probe, real: np.ndarray) -> None:
    mask = probe.interface.mask
    probe.feed({} if mask is None else {mask: real.astype(probe.noise(mask).dtype)})


class MaskNamer:
    """Sorts a block's terms into a `Visibility` and what must remain a bias."""

    def __init__(self, analysis: ShapeAnalysis) -> None:
        self.analysis = analysis
        self._binary: dict[Hashable, bool] = {}
        self._names: dict[Hashable, Visibility | None] = {}

    def resolve(self, terms: Sequence[Term], causal: bool) -> tuple[Visibility, tuple[Term, ...]]:
        parts = [part for term in terms for part in self._split(term)]
        masks = [part for part in parts if self._only_hides(part)]
        key = (causal, *map(self._key, masks))
        if key not in self._names:
            self._names[key] = self._name(masks, causal)
        if (visibility := self._names[key]) is None:
            return Visibility(ahead=0 if causal else None), tuple(terms)
        return visibility, tuple(part for part in parts if part not in masks)

    def _key(self, term: Term) -> Hashable:
        return replace(term, value=self.analysis.flow.inputs[0]), self.analysis.identity(term.value)

    def _split(self, term: Term) -> list[Term]:
        """Take apart a sum of a mask and a bias."""
        analysis, node = self.analysis, term.value.producer()
        if node is None or term.hides_when is not None or self._only_hides(term):
            return [term]
        inputs, parts = operands(node), []
        unchanged = analysis.dims(inputs[0]) == analysis.dims(term.value) if inputs else False
        if node.op_type == "Add":
            parts = [replace(term, value=value) for value in inputs]
        elif node.op_type in ("Cast", "Expand", "Identity", "Slice", "Reshape") and unchanged:
            parts = [replace(term, value=inputs[0])] * analysis.dtype(inputs[0]).is_floating_point()
        elif node.op_type == "Where":
            for fill, kept in ((1, 2), (2, 1)):
                if (analysis.scalar(inputs[fill]) or 0) * term.gain <= HIDDEN:
                    condition = Term(inputs[0], term.lead, hides_when=fill == 1)
                    parts = [condition, replace(term, value=inputs[kept])]
        pieces = [piece for part in parts for piece in self._split(part)]
        return pieces if any(map(self._only_hides, pieces)) else [term]

    def _only_hides(self, term: Term) -> bool:
        """Whether the term is a function of lengths and padding, and only ever 0 or hiding."""
        analysis, mask = self.analysis, self.analysis.interface.mask
        if analysis.flow.sources(term.value) & ~(analysis.flow.sources(mask) if mask else 0):
            return False
        if (key := self._key(term)) not in self._binary:
            probe = analysis.probe(analysis.main.sizes)
            feed_padding(probe, paddings(probe)[-1])
            self._binary[key] = _shown(probe, term, np.arange(probe.sizes.new)) is not None
        return self._binary[key]

    def _name(self, terms: Sequence[Term], causal: bool) -> Visibility | None:
        constants = self._constants(terms)
        observed: list[_Observation] = []

        def observe(sizes: Sizes) -> bool:
            probe = self.analysis.probe(sizes)
            sizes = probe.sizes
            if any(seen.sizes == sizes for seen in observed) or not _can_run(probe, terms):
                return True
            rows = _telling_rows(probe, constants)
            if sizes.batch * len(rows) * sizes.total > _MAX_ELEMENTS:
                return False
            for real in paddings(probe)[: 3 if probe.interface.mask else 1]:
                feed_padding(probe, real)
                visible = _band(sizes, rows, Visibility(ahead=0 if causal else None))[None]
                for term in terms:
                    if (shown := _shown(probe, term, rows)) is None:
                        return False
                    visible = visible & shown
                observed.append(_Observation(sizes, rows, real, visible))
            return True

        if not all(_can_run(probe, terms) for probe in self.analysis.near):
            return None
        if not all(map(observe, self._telling_sizes(constants))):
            return None
        if (guess := _extents(observed)) is None:
            return None
        # A constant that is not the window may act only in a step of that many tokens.
        extents = [extent for extent in (guess.window, guess.ahead) if extent]
        unexplained = [c for c in constants if all(abs(c - extent) > 2 for extent in extents)]
        if not all(observe(Sizes(1, c + extra, 0)) for c in unexplained for extra in (0, 3)):
            return None
        for candidate in (guess, replace(guess, padding=True)):
            if all(_agrees(candidate, observation) for observation in observed):
                return candidate
        return None

    def _constants(self, terms: Sequence[Term]) -> list[int]:
        """The numbers in the mask's subgraph that could be lengths."""
        analysis, found = self.analysis, set[float]()
        for value in upstream((term.value for term in terms), contents_read):
            abstract = analysis.main.abstract(value)
            if abstract.data is not None and analysis.is_fixed(value):
                numbers = abstract.array().ravel().astype(np.float64)
                found.update(np.abs(numbers[(numbers > HIDDEN) | abstract.dtype.is_integer()]))
            elif literal(value) is not None:
                found.update(abstract.shape or ())
        return sorted({int(number) for number in found if 2 < number < _LONGEST})

    def _telling_sizes(self, constants: Sequence[int]) -> Iterator[Sizes]:
        yield from (probe.sizes for probe in self.analysis.near)
        static = self.analysis.interface.static
        ends = [end for constant in constants for end in (constant, constant + 3)]
        for total in (*ends, 2 * sum(constants) + 21, 21):
            new = static.get("new", total if "past" in static else min(5, total))
            yield Sizes(2 if new * total < 1 << 20 else 1, new, max(total - new, 0))
        yield Sizes(2, 19, 2)


def _telling_rows(probe: Probe, constants: Sequence[int]) -> np.ndarray:
    """All queries, or in a long prompt those at each constant's distance from either end."""
    batch, new, past, _ = probe.sizes
    if batch * new * (past + new) <= _MAX_ELEMENTS:
        return np.arange(new)
    marks = [mark for c in (0, *constants) for mark in (c, c - past, new - c)]
    near = np.add.outer(marks, (-1, 0, 1)).ravel()
    rows = np.union1d(near, probe.random.integers(new, size=_RANDOM_ROWS))
    return rows[(rows >= 0) & (rows < new)]


def _can_run(probe: Probe, terms: Sequence[Term]) -> bool:
    """False for a step longer than a table of the model allows."""
    for term in terms:
        if (shape := probe.abstract(term.value).shape) is None:
            return False
        *_, rows, columns = (1, 1, *shape)
        if rows not in (1, probe.sizes.new) or columns not in (1, probe.sizes.total):
            return False
    return True


def _shown(probe: Probe, term: Term, rows: np.ndarray) -> np.ndarray | None:
    """The keys left visible, as (b, rows, t), if the term only hides, alike for all heads."""
    try:
        whole = len(rows) == probe.sizes.new
        array = probe.steady(term.value) if whole else rows_of(probe, term.value, rows)
    except Unproven:
        return None
    if term.hides_when is not None:
        shown = array != term.hides_when
    else:
        shown = array == 0
        with np.errstate(over="ignore"):
            if not (shown | (array * np.float32(term.gain) <= HIDDEN)).all():
                return None
    shown = shown.reshape((1,) * (len(term.lead) + 2 - shown.ndim) + shown.shape)
    batch = len(shown) if len(term.lead) > 1 else math.gcd(len(shown), probe.sizes.batch)
    by_head = shown.reshape(batch, -1, *shown.shape[-2:])
    return by_head[:, 0] if (by_head == by_head[:, :1]).all() else None


def _band(sizes: Sizes, rows: np.ndarray, visibility: Visibility) -> np.ndarray:
    keys, queries = np.arange(sizes.total), sizes.past + rows[:, None]
    band = np.ones((len(rows), sizes.total), bool)
    if visibility.ahead is not None:
        band &= keys <= queries + visibility.ahead
    if visibility.window is not None:
        band &= keys > queries - visibility.window
    return band


def _extents(observed: Sequence[_Observation]) -> Visibility | None:
    """How far the last query sees back, and the first ahead, in steps without padding."""
    window = ahead = None
    for sizes, _, real, visible in observed:
        if real.all():
            first, last = np.flatnonzero(visible[0, 0]), np.flatnonzero(visible[0, -1])
            if not (first.size and last.size) or first[-1] < sizes.past:
                return None
            window = int(sizes.total - last[0]) if last[0] > 0 else window
            ahead = int(first[-1] - sizes.past) if first[-1] < sizes.total - 1 else ahead
    if all(seen.sizes.new == 1 for seen in observed):
        ahead = 0  # a model of single steps has no later token to see
    return Visibility(window, ahead)


def _agrees(guess: Visibility, observation: _Observation) -> bool:
    sizes, rows, real, visible = observation
    expected = _band(sizes, rows, guess)[None]
    if not guess.padding:
        return bool((visible == expected).all())
    return bool((visible == (expected & real[:, None]))[real[:, sizes.past + rows]].all())
