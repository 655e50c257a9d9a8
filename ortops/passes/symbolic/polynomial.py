"""Polynomials with rational coefficients over integer unknowns, such as lengths and indices.

Arithmetic gives a plain number whenever no unknown is left, so that callers mix the two freely.
"""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple


class Symbol(NamedTuple):
    """An unknown integer, with its bounds if it has any."""

    name: str
    bounds: tuple[int, int] | None = None


Monomial = tuple[Symbol, ...]
Terms = tuple[tuple[Monomial, int | Fraction], ...]
#: A bool, an int, a Fraction, a float or a `Polynomial`.
Number = Any


@dataclass(frozen=True)
class Polynomial:
    terms: Terms

    @classmethod
    def of(cls, symbol: Symbol) -> Polynomial:
        return cls((((symbol,), 1),))

    @functools.cached_property
    def unknowns(self) -> frozenset[Monomial]:
        """A product of symbols counts as an unknown of its own, which keeps facts linear."""
        return frozenset(monomial for monomial, _ in self.terms if monomial)

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.terms)

    def __hash__(self) -> int:
        return self._hash

    def __add__(self, other: Number) -> Number:
        return collect(self.terms + terms_of(other))

    def __mul__(self, other: Number) -> Number:
        pairs = ((a, b) for a in self.terms for b in terms_of(other))
        return collect((tuple(sorted(m + n)), x * y) for (m, x), (n, y) in pairs)

    def __neg__(self) -> Number:
        return self * -1

    def __sub__(self, other: Number) -> Number:
        return self + other * -1

    def __rsub__(self, other: Number) -> Number:
        return -self + other

    __radd__, __rmul__ = __add__, __mul__


def terms_of(number: Number) -> Terms:
    if isinstance(number, Polynomial):
        return number.terms
    return (((), Fraction(number) if isinstance(number, float) else number),)


def collect(terms: Iterable[tuple[Monomial, int | Fraction]]) -> Number:
    """The sum of the terms."""
    sums: dict[Monomial, int | Fraction] = defaultdict(int)
    for monomial, coefficient in terms:
        sums[monomial] += coefficient
    kept = {m: int(c) if c.denominator == 1 else c for m, c in sums.items() if c}
    return Polynomial(tuple(sorted(kept.items()))) if any(kept) else kept.get((), 0)


def symbols_of(number: Number) -> set[Symbol]:
    terms = number.terms if isinstance(number, Polynomial) else ()
    return {symbol for monomial, _ in terms for symbol in monomial}


def size_of(number: Number) -> int:
    """How many symbols it takes to write the number."""
    terms = number.terms if isinstance(number, Polynomial) else ()
    return sum(len(monomial) for monomial, _ in terms)


def substitute(number: Number, values: Mapping[Symbol, int]) -> Number:
    return sum(c * math.prod(values[symbol] for symbol in m) for m, c in terms_of(number))


def divide(dividend: Number, divisor: Number) -> tuple[Number, Number]:
    """A quotient and a remainder by long division. The remainder may be out of range."""
    leading, scale = max(terms_of(divisor), key=lambda term: (len(term[0]), term[0]))
    quotient = 0
    while scale:
        part = collect(
            (tuple((Counter(monomial) - Counter(leading)).elements()), coefficient // scale)
            for monomial, coefficient in terms_of(dividend)
            if Counter(leading) <= Counter(monomial) and not (monomial and coefficient % scale)
        )
        if part == 0:
            break
        quotient, dividend = quotient + part, dividend - part * divisor
    return quotient, dividend
