"""Derives which keys a mask shows to which queries, for all lengths and all inputs.

One score's mask is executed symbolically, for any sequence, head, query and key. The comparisons
that it makes suggest a few names, and a name is proven if it gives the same answer on every path.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

import onnx_ir as ir

from ortops.passes.attention.block import (
    HIDDEN,
    KEY_TESTS,
    Alignment,
    KeyMask,
    ScoreShape,
    Term,
    Visibility,
)
from ortops.passes.graph.flow import Unproven
from ortops.passes.symbolic.interpreter import Element, Interpreter, Symbols
from ortops.passes.symbolic.paths import Impossible, Path, Solver, Underivable, explore
from ortops.passes.symbolic.polynomial import Number, Polynomial, symbols_of

_MAX_CANDIDATES = 256


class _Score:
    """Any one score of the block, on one path."""

    def __init__(self, prover: MaskProver, path: Path) -> None:
        symbols, shape = prover.symbols, prover.shape
        self.graph, self.path, self.shape = Interpreter(symbols, path, prover.opaque), path, shape
        self.queries, self.keys = symbols.length(shape.queries), symbols.length(shape.keys)
        self.sequence = symbols.index("sequence", symbols.length(shape.batch), path)
        self.head = symbols.index("head", shape.heads, path)
        self.query = symbols.index("query", self.queries, path)
        self.key = symbols.index("key", self.keys, path)
        self.graph.witness = self.position(Alignment.BOTTOM_RIGHT)

    def position(self, alignment: Alignment) -> Number:
        return self.query + (0 if alignment is Alignment.TOP_LEFT else self.keys - self.queries)

    def shown_by(self, term: Term) -> bool:
        """Whether the term leaves this score as it is. It must otherwise hide it."""
        tensor, path = self.graph.tensor(term.value), self.path
        lead, columns = tensor.shape[:-2], (1, *tensor.shape)[-1]
        if term.may_be_short and self.graph.symbols.probed(columns) != self.shape.keys:
            raise Underivable
        self.graph.broadcast((self.queries, self.keys), tensor.shape[-2:])
        element = tensor.broadcast_at((*self._leading_index(term, lead), self.query, self.key))
        if term.hides_when is not None:
            return path.equal(element, 0) == term.hides_when
        if path.equal(element, 0):
            return True
        if path.at_most(element * term.gain, HIDDEN):
            return False
        # `(1 - mask) * lowest` of an entry above 1: no mask holds one, as it would swamp its row.
        if self._is_of_one_entry(element) and path.at_most(-HIDDEN, element * term.gain):
            raise Impossible
        raise Underivable

    def _is_of_one_entry(self, number: Number) -> bool:
        return len(symbols_of(number)) == 1 and self.graph.is_data(number)

    def _leading_index(self, term: Term, lengths: Sequence[Number]) -> list[Number]:
        """An index for the term's axes before the queries, which end where the scores' do."""
        index = list(self.graph.any_index(lengths))
        if index and len(index) == len(term.lead):
            batch, heads = self.shape.batch, self.shape.heads
            probed = self.graph.symbols.probed(lengths[0])
            if probed == batch:
                index[0] = self.sequence
            elif probed == tuple(length * heads for length in batch):
                index[0] = self.sequence * heads + self.head
        return index

    def in_band(self, seen: Visibility) -> bool:
        position, path = self.position(seen.alignment), self.path
        recent = seen.window is None or not path.at_most(self.key, position - seen.window)
        if not recent or seen.ahead is None or path.at_most(self.key, position + seen.ahead):
            return recent
        if seen.spans is None:
            return False
        own, other = (self.entry(seen.spans, at) for at in (position, self.key))
        return path.equal(own, other) and path.at_most(0, own)

    def is_real(self, padding: KeyMask | None, key: Number) -> bool:
        if padding is None:
            return True
        entry, (least, most, inside) = self.entry(padding.source, key), KEY_TESTS[padding.test]
        return (self.path.at_most(least, entry) and self.path.at_most(entry, most)) == inside

    def entry(self, source: ir.Value, key: Number) -> Number:
        """This sequence's entry for a key, in a tensor with a row of them for each sequence."""
        tensor = self.graph.tensor(source)
        index = [0] * (len(tensor.shape) - 1) + [key]
        if len(index) > 1 and tensor.shape[0] != 1:
            index[0] = self.sequence
        return tensor.at(index)


class MaskProver:
    """Proves claims about the masks of one block. It does not look into `opaque` values."""

    def __init__(
        self,
        symbols: Symbols,
        solver: Solver,
        shape: ScoreShape,
        opaque: Callable[[ir.Value], bool],
    ) -> None:
        self.symbols, self.solver, self.shape, self.opaque = symbols, solver, shape, opaque

    def _explore(
        self, function: Callable[[_Score], bool], facts: Sequence[Polynomial] = ()
    ) -> Iterator[tuple[Path, bool]]:
        return explore(lambda path: function(_Score(self, path)), self.solver, facts)

    def holds(self, claim: Callable[[_Score], bool]) -> bool:
        """Whether the claim holds on every path, of which there is at least one."""
        try:
            results = (result for _, result in self._explore(claim))
            return next(results, False) and all(results)
        except (Underivable, Unproven):
            return False

    def only_hides(self, term: Term) -> bool:
        return self.holds(lambda score: score.shown_by(term) in (True, False))

    def hides_zeros(self, terms: Sequence[Term], mask: ir.Value) -> bool:
        """Whether a key whose entry in `mask` is zero is hidden from all real queries."""
        padding = KeyMask(mask)

        def claim(score: _Score) -> bool:
            own = score.position(Alignment.BOTTOM_RIGHT)
            if score.is_real(padding, score.key) or not score.is_real(padding, own):
                return True
            return not all(map(score.shown_by, terms))

        return self.holds(claim)

    def numbers_runs(self, labels: ir.Value) -> bool:
        """Whether tokens that share a label from zero up have no other token between them."""

        def claim(score: _Score) -> bool:
            path, first, last = score.path, score.position(Alignment.BOTTOM_RIGHT), score.key
            path.assume(first + 2, last)
            own, before, other = (score.entry(labels, at) for at in (first, last - 1, last))
            return not (path.at_most(0, own) and path.equal(own, other)) or path.equal(own, before)

        return self.holds(claim)

    def name(
        self, terms: Sequence[Term], given: Visibility, spans: ir.Value | None = None
    ) -> Visibility | None:
        """The band and padding that show just what `given` and the terms show together."""

        def visible(score: _Score) -> bool:
            return score.in_band(given) and all(map(score.shown_by, terms))

        try:
            cases = list(self._explore(visible))
            candidates = self._candidates([path for path, _ in cases], given, spans)
            for candidate in itertools.islice(candidates, _MAX_CANDIDATES):
                if cases and all(self._explains(candidate, given, *case) for case in cases):
                    return candidate
        except (Underivable, Unproven):
            pass
        return None

    def _explains(self, candidate: Visibility, given: Visibility, case: Path, shown: bool) -> bool:
        producers = (element.value.producer() for element in self._elements([case]))
        reduces = any(node and node.op_type.startswith("Reduce") for node in producers)

        def agrees(score: _Score) -> bool:
            own = score.position(Alignment.BOTTOM_RIGHT)
            has_own_key = score.path.proves(0, own)
            if candidate.is_banded and not (given.is_banded and not candidate.padding):
                # Exports and our node differ on a row that sees nothing, so each real query must
                # be sure of a key: its own, or the first if nothing hides that.
                aligned = score.position(candidate.alignment) == own
                sees_first = not (aligned or candidate.window or candidate.padding)
                if not (sees_first or (aligned and has_own_key)):
                    return False
            if shown == (score.in_band(candidate) and score.is_real(candidate.padding, score.key)):
                return True
            # A padded query may see less, or itself, or everything if it would see nothing.
            # One that sees other padding is in a segment of its own, and its result counts.
            excused = not shown or reduces or score.path.equal(score.key, own)
            return excused and has_own_key and not score.is_real(candidate.padding, own)

        return all(result for _, result in self._explore(agrees, case.facts))

    def _candidates(
        self, cases: Sequence[Path], given: Visibility, spans: ir.Value | None
    ) -> Iterator[Visibility]:
        """Each comparison of key and query may be an edge, and each key's entry may be padding."""
        score = _Score(self, Path(self.solver))
        facts = dict.fromkeys(fact for case in cases for fact in case.facts)
        # A fact says `key <= edge`, or the opposite.
        edges = [edge for fact in facts for edge in (fact + score.key, score.key - fact - 1)]
        sources = dict.fromkeys(
            value
            for value, place in self._elements(cases)
            if place[-1:] == (score.key,) and self._has_row_of_keys(value)
        )
        paddings = [None, *(KeyMask(source, test) for source in sources for test in KEY_TESTS)]
        free = (Alignment.BOTTOM_RIGHT, Alignment.TOP_LEFT)
        for alignment in (given.alignment,) if given.is_banded else free:
            distances = {edge - score.position(alignment) for edge in edges} | {0}
            known = sorted(distance for distance in distances if isinstance(distance, int))
            windows = [None, *(-distance for distance in known if distance < 0)]
            aheads = [None, *(distance for distance in known if distance >= 0)]
            for window, ahead, padding in itertools.product(windows, aheads, paddings):
                yield Visibility(window, ahead, alignment, padding, spans if ahead == 0 else None)

    def _elements(self, cases: Sequence[Path]) -> list[Element]:
        """The unknown elements that these paths depend on."""
        read = {symbol for case in cases for fact in case.facts for symbol in symbols_of(fact)}
        return [element for symbol, element in self.symbols.elements.items() if symbol in read]

    def _has_row_of_keys(self, value: ir.Value) -> bool:
        analysis = self.symbols.analysis
        *lead, _ = analysis.lengths(value) or ((),)
        ones = all(max(axis) == 1 for axis in lead[1:])
        by_sequence = not lead or lead[0] == self.shape.batch or max(lead[0]) == 1
        return ones and by_sequence and bool(analysis.flow.sources(value))
