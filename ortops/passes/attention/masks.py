"""Sorts what is added to a block's scores into masks that have a name, and a bias."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from ortops.passes.analysis.interface import Sizes
from ortops.passes.analysis.probe import Probe
from ortops.passes.analysis.shapes import ShapeAnalysis
from ortops.passes.attention.block import HIDDEN, Alignment, Block, ScoreShape, Term, Visibility
from ortops.passes.attention.predicate import MaskProver
from ortops.passes.graph.flow import MOVES, Unproven, operands, unprojected
from ortops.passes.symbolic.interpreter import Symbols
from ortops.passes.symbolic.paths import Exhausted, Solver

T = TypeVar("T")
#: For the proofs about one block's masks. Those of Gemma 4's image spans take about a million.
_MAX_STEPS = 3_000_000
_MAX_CROSS_CHECKED = 1 << 24  # scores of one head
_SHORTEST_CROSS_CHECK = 19
_MAX_ROWS_TRIED = 16
_SPLIT_STEPS = 100
#: Gives a block's own sizes in a probe of the whole graph.
Measure = Callable[[Probe], Sizes]


class MaskNamer:
    """Names masks by proof, and remembers its verdicts, since layers repeat their masks."""

    def __init__(self, analysis: ShapeAnalysis) -> None:
        self.analysis, self._symbols = analysis, Symbols(analysis)
        self._solver = Solver(_MAX_STEPS)
        self._verdicts: dict[Hashable, Any] = {}
        self._abandoned: set[tuple[Term, ...]] = set()

    def resolve(
        self,
        terms: Sequence[Term],
        given: Visibility,
        heads: int,
        measure: Measure = lambda probe: probe.sizes,
    ) -> tuple[Visibility, tuple[Term, ...]]:
        """What the block sees, and the terms that remain a bias. `given` is from attributes."""
        self._solver = Solver(_MAX_STEPS)
        try:
            return self._resolve(terms, given, heads, measure)
        except Exhausted:
            self._abandoned.add(tuple(terms))
            return given, tuple(terms)

    def notes(self, block: Block) -> tuple[str, ...]:
        """For the report, if the block has a bias only because a proof was given up."""
        note = f"its mask stays a bias, as no name was proven within {_MAX_STEPS:,} steps"
        return (note,) if block.bias in self._abandoned else ()

    def _resolve(
        self, terms: Sequence[Term], given: Visibility, heads: int, measure: Measure
    ) -> tuple[Visibility, tuple[Term, ...]]:
        shape = ScoreShape.of(heads, map(measure, self.analysis.probes))
        parts = [part for term in terms for part in self._split(term, shape)]
        masks = [part for part in parts if self._only_hides(part, shape)]
        # The terms know nothing of an operator's lengths or past, so a band from those stays apart.
        apart = given.lengths is not None or given.alignment is Alignment.AFTER_PAST
        band = Visibility() if apart else replace(given, padding=None)

        def name() -> Visibility | None:
            found = self._name(masks, band, shape) if masks else band
            checked = found is None or self._agrees_with_probe(masks, band, found, measure)
            return found if checked else None

        found = self._once(("name", shape, band, *map(self._key, masks)), name)
        if found is None or (found.padding and given.padding) or (apart and found.is_banded):
            return given, tuple(terms)
        seen = replace(given if apart else found, padding=found.padding or given.padding)
        return seen, tuple(part for part in parts if part not in masks)

    def hides_padding(self, block: Block) -> bool:
        """Whether a decoder's block is proven to hide the keys whose attention mask is zero."""
        mask, padding, shape = self.analysis.interface.mask, block.visibility.padding, block.scores
        if mask is None or (padding and padding.source is mask):
            return padding is not None and padding.test != "zero"
        self._solver = Solver(_MAX_STEPS)
        try:
            parts = [part for term in block.bias for part in self._split(term, shape)]
            masks = [part for part in parts if self._only_hides(part, shape)]
            key = ("hides zeros", *map(self._key, masks))
            return self._once(key, lambda: self._prover(shape).hides_zeros(masks, mask))
        except Exhausted:
            return False

    def _once(self, key: Hashable, prove: Callable[[], T]) -> T:
        """A proof that ran out of steps is remembered too, or each layer would repeat it."""
        if key not in self._verdicts:
            try:
                self._verdicts[key] = prove()
            except Exhausted:
                self._verdicts[key] = Exhausted
        if self._verdicts[key] is Exhausted:
            raise Exhausted
        verdict: T = self._verdicts[key]
        return verdict

    def _prover(self, shape: ScoreShape, *opaque: ir.Value) -> MaskProver:
        return MaskProver(self._symbols, self._solver, shape, set(opaque).__contains__)

    def _key(self, term: Term) -> Hashable:
        return replace(term, value=self.analysis.flow.inputs[0]), self.analysis.identity(term.value)

    def _only_hides(self, term: Term, shape: ScoreShape) -> bool:
        def is_boolean(value: ir.Value) -> bool:
            return self.analysis.dtype(value) == ir.DataType.BOOL

        # `Where(visible, 0, lowest)` only hides whatever is visible, so that is tried first.
        provers = MaskProver(self._symbols, self._solver, shape, is_boolean), self._prover(shape)
        return term.hides_when is not None or self._once(
            ("only hides", shape, self._key(term)),
            lambda: any(prover.only_hides(term) for prover in provers),
        )

    def _split(self, term: Term, shape: ScoreShape) -> list[Term]:
        """Take apart a sum of a mask and a bias."""
        analysis, node = self.analysis, term.value.producer()
        self._solver.spend(_SPLIT_STEPS)  # a sum may reach one term by ever more ways
        hides = self._only_hides(term, shape)
        if node is None or (hides and node.op_type != "Add"):
            return [term]
        inputs, parts = operands(node), []
        lengths = analysis.lengths(term.value)
        if not inputs or not lengths or (term.may_be_short and lengths[-1] != shape.keys):
            return [term]
        term = replace(whole := term, may_be_short=False)
        if node.op_type == "Add":
            parts = [replace(term, value=value) for value in inputs]
        elif node.op_type in ("Cast", "Expand", "Identity", "Slice", "Reshape"):
            unchanged = analysis.lengths(inputs[0]) == lengths
            if unchanged and analysis.dtype(inputs[0]).is_floating_point():
                parts = [replace(term, value=inputs[0])]
        elif node.op_type == "Where":
            for fill, kept in ((1, 2), (2, 1)):
                if (analysis.scalar(inputs[fill]) or 0) * term.gain <= HIDDEN:
                    condition = Term(inputs[0], term.lead, hides_when=fill == 1)
                    parts = [condition, replace(term, value=inputs[kept])]
        pieces = [piece for part in parts for piece in self._split(part, shape)]
        masks = [self._only_hides(piece, shape) for piece in pieces]
        return pieces if (all if hides else any)(masks) else [whole]

    def _name(
        self, masks: Sequence[Term], given: Visibility, shape: ScoreShape
    ) -> Visibility | None:
        """Try the masks as functions of the inputs, then of rows that the graph computes."""
        analysis, prover = self.analysis, self._prover(shape)
        # A decoder's cache and its paged form go by an input, so its padding must be one.
        is_decoder = bool(analysis.interface.pasts) and shape.keys == analysis.sizes("total")

        def usable(found: Visibility | None) -> bool:
            computed = found and found.padding and not found.padding.source.is_graph_input()
            return found is not None and not (is_decoder and computed)

        if usable(found := prover.name(masks, given)):
            return found
        for row in self._computed_rows(masks, shape):
            cut = self._prover(shape, row)
            are_labels = analysis.dtype(row).is_integer() and prover.numbers_runs(row)
            if is_decoder and not are_labels:
                continue  # the row could only be padding
            if usable(found := cut.name(masks, given, spans=row if are_labels else None)):
                return found
        return None

    def _computed_rows(self, masks: Sequence[Term], shape: ScoreShape) -> list[ir.Value]:
        """The values with an entry for each key of each sequence that the masks are made from."""
        analysis = self.analysis

        def is_row(value: ir.Value) -> bool:
            node, lengths = value.producer(), analysis.lengths(value) or ()
            long = [axis for axis in lengths[:-1] if max(axis) > 1]
            shaped = lengths[-1:] == (shape.keys,) and long in ([], [shape.batch])
            computed = node is not None and node.op_type not in MOVES
            whole = not analysis.dtype(value).is_floating_point()
            return bool(computed and shaped and whole and analysis.flow.sources(value))

        return list(filter(is_row, unprojected(term.value for term in masks)))[:_MAX_ROWS_TRIED]

    def _agrees_with_probe(
        self, masks: Sequence[Term], given: Visibility, found: Visibility, measure: Measure
    ) -> bool:
        """Cross-check a proven band by computing the masks, in a step that reaches past its edges.

        Padding and spans are cross-checked with the whole block, in the small probes.
        """
        analysis = self.analysis
        reach = max(found.window or 0, found.ahead or 0, _SHORTEST_CROSS_CHECK) + 3
        new = 3 if analysis.interface.pasts else reach
        probe = analysis.probe(Sizes(1, new, reach, reach))
        try:
            if not masks or (sizes := measure(probe)).new * sizes.total > _MAX_CROSS_CHECKED:
                return True
            padding = found.padding
            fills = {padding.source: int(padding.test != "zero")} if padding else {}
            fills |= {found.spans: -1} if found.spans else {}
            probe.feed({value: np.full_like(probe.noise(value), x) for value, x in fills.items()})
            visible = given.band(sizes)
            for term in masks:
                array = probe.steady(term.value)
                if any(a not in (1, b) for a, b in zip(array.shape[::-1], visible.shape[::-1])):
                    return True  # a table of the model is shorter than this step
                shown = (array == 0) == (term.hides_when is not False)
                visible = visible & shown.reshape(-1, *(1, 1, *shown.shape)[-2:]).all(0)
        except Unproven:
            return True  # the model cannot run at this length
        return bool((visible == found.band(sizes)).all())
