"""Runs a function of symbolic numbers once for each way in which its comparisons can come out.

A comparison that the earlier ones do not decide forks the run. Fourier-Motzkin elimination prunes
the forks that no integers can reach. It may keep one that is unreachable, and never drops one that
is reachable, so what holds on every path holds for all values.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from ortops.passes.symbolic.polynomial import Monomial, Number, Polynomial, collect, terms_of

T = TypeVar("T")
_MAX_FACTS = 200
_COMBINATION_STEPS = 8  # adding two facts takes about as long as looking at this many


class Underivable(Exception):
    """What is computed lies outside the arithmetic that is modelled."""


class Impossible(Exception):
    """The current path needs no verdict, for instance because the model would fail on it."""


class Exhausted(Exception):
    """The budget is spent. Unlike `Underivable`, this ends the proof wherever it is raised."""


class Solver:
    """Decides what facts imply, within a budget that all paths of a proof share.

    It counts steps and not seconds, so that a model is fused alike on every machine.
    """

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self._verdicts: dict[frozenset[Polynomial], bool] = {}

    def spend(self, steps: int) -> None:
        self.steps -= steps
        if self.steps < 0:
            raise Exhausted

    def implies(self, facts: Sequence[Polynomial], fact: Number) -> bool:
        self.spend(1)
        if not isinstance(fact, Polynomial):
            return bool(fact >= 0)
        self.spend(len(facts))
        if (system := _connected(_compare(0, fact)[1], facts)) not in self._verdicts:
            self._verdicts[system] = not _satisfiable(system, self.spend)
        return self._verdicts[system]


class Path:
    """One run. Its `facts` are polynomials that are known not to be negative."""

    def __init__(
        self, solver: Solver, facts: Iterable[Polynomial] = (), choices: Sequence[bool] = ()
    ) -> None:
        self.solver, self.facts = solver, list(facts)
        self.choices = list(choices)  # the outcome of each fork, given or made
        self._forks = 0

    def at_most(self, a: Number, b: Number) -> bool:
        """Whether a <= b."""
        if not isinstance(a, Polynomial) and not isinstance(b, Polynomial):
            return bool(a <= b)
        if not all(isinstance(x, Polynomial) or math.isfinite(x) for x in (a, b)):
            return bool(a == -math.inf or b == math.inf)
        fact, opposite = _compare(a, b)
        if self._implies(fact):
            return True
        if self._implies(opposite):
            return False
        if self._forks == len(self.choices):
            self.choices.append(True)
        choice, self._forks = self.choices[self._forks], self._forks + 1
        self.facts.append(fact if choice else opposite)
        return choice

    def equal(self, a: Number, b: Number) -> bool:
        if isinstance(a, Polynomial) and b == 0 and len(a.terms) == 1 and len(a.terms[0][0]) > 1:
            return any(self.equal(Polynomial.of(factor), 0) for factor in a.terms[0][0])
        return self.at_most(a, b) and self.at_most(b, a)

    def clamp(self, x: Number, least: Number, most: Number) -> Number:
        return most if not self.at_most(x, most) else x if self.at_most(least, x) else least

    def proves(self, a: Number, b: Number) -> bool:
        """Whether a <= b follows from the facts. It never forks."""
        return self._implies(_compare(a, b)[0])

    def assume(self, *ascending: Number) -> None:
        """Go on only where each number is at most the next."""
        for a, b in itertools.pairwise(ascending):
            fact, opposite = _compare(a, b)
            if self._implies(opposite):
                raise Impossible
            if not self._implies(fact):
                self.facts.append(fact)

    def _implies(self, fact: Number) -> bool:
        return self.solver.implies(self.facts, fact)


def explore(
    function: Callable[[Path], T], solver: Solver, facts: Sequence[Polynomial] = ()
) -> Iterator[tuple[Path, T]]:
    """Each path through `function` that begins with `facts`, and its result."""
    pending: list[list[bool]] = [[]]
    while pending:
        solver.spend(1)
        path = Path(solver, facts, given := pending.pop())
        try:
            result = function(path)
        except Impossible:
            pass
        except RecursionError as error:  # a chain of hundreds of operators
            raise Underivable from error
        else:
            yield path, result
        pending += ([*path.choices[:fork], False] for fork in range(len(given), len(path.choices)))


@functools.lru_cache(maxsize=1 << 14, typed=True)
def _compare(a: Number, b: Number) -> tuple[Number, Number]:
    """The fact that a <= b, and its opposite. Each path repeats the comparisons before its fork."""
    fact = _tighten(b - a)
    return fact, -fact - 1


def _tighten(fact: Number) -> Number:
    """`fact >= 0` with coprime whole coefficients, and its constant rounded down."""
    if not isinstance(fact, Polynomial):
        return math.floor(fact)
    scale = math.lcm(*(c.denominator for monomial, c in fact.terms if monomial))
    common = math.gcd(*(int(c * scale) for monomial, c in fact.terms if monomial))
    return collect((monomial, c * scale // common) for monomial, c in fact.terms)


def _connected(start: Polynomial, facts: Sequence[Polynomial]) -> frozenset[Polynomial]:
    """`start`, and the facts that are tied to it by shared unknowns."""
    found, unknowns = {start}, set(start.unknowns)
    while tied := [fact for fact in facts if fact not in found and fact.unknowns & unknowns]:
        found.update(tied)
        unknowns.update(*(fact.unknowns for fact in tied))
    return frozenset(found)


def _satisfiable(facts: frozenset[Polynomial], spend: Callable[[int], None]) -> bool:
    unknowns: set[Monomial] = set().union(*(fact.unknowns for fact in facts))
    remaining = set(facts)
    for monomial in unknowns:
        bounds = [symbol.bounds for symbol in monomial if symbol.bounds]
        if len(bounds) == len(monomial):  # bounds are never negative
            least, most = map(math.prod, zip(*bounds))
            remaining.update((collect([(monomial, 1)]) - least, most - collect([(monomial, 1)])))

    def sides(unknown: Monomial) -> list[list[tuple[Polynomial, Number]]]:
        weighted = [(fact, dict(terms_of(fact)).get(unknown, 0)) for fact in remaining]
        return [[(fact, c * sign) for fact, c in weighted if c * sign > 0] for sign in (1, -1)]

    while unknowns and len(remaining) <= _MAX_FACTS:
        unknown = min(sorted(unknowns), key=lambda unknown: math.prod(map(len, sides(unknown))))
        lower, upper = sides(unknown)
        # Paid in advance, since the order of a set must not change the count.
        spend(len(unknowns) * len(remaining) + _COMBINATION_STEPS * len(lower) * len(upper))
        unknowns.remove(unknown)
        remaining.difference_update(fact for fact, _ in (*lower, *upper))
        for combined in (_tighten(a * y + b * x) for a, x in lower for b, y in upper):
            if isinstance(combined, Polynomial):
                remaining.add(combined)
            elif combined < 0:
                return False
    return True
