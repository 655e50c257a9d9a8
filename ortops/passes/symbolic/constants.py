"""Reads a constant at a symbolic index, if it has a pattern: a count, a few runs or a band."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from ortops.passes.symbolic.paths import Path, Underivable
from ortops.passes.symbolic.polynomial import Number, Polynomial
from ortops.passes.symbolic.tensor import Index

Pattern = Callable[[Path, Index], Number]
_MAX_RUNS = 4


class Constant:
    def __init__(self, array: np.ndarray) -> None:
        self._pattern = functools.cache(
            lambda fixed: _find_pattern(
                array[tuple(slice(None) if i is None else i for i in fixed)]
            )
        )
        self._shape = array.shape

    def at(self, path: Path, index: Index) -> Number:
        fixed = tuple(None if isinstance(place, Polynomial) else place for place in index)
        inside = all(i is None or 0 <= i < length for i, length in zip(fixed, self._shape))
        if not inside or (pattern := self._pattern(fixed)) is None:
            raise Underivable
        return pattern(path, [place for place in index if isinstance(place, Polynomial)])


def _find_pattern(array: np.ndarray) -> Pattern | None:
    array = np.asarray(array)
    if not array.size or (array != array).any():
        return None
    axes = [axis for axis in range(array.ndim) if (array != array.take([0], axis)).any()]
    array = np.asarray(array[tuple(slice(None) if a in axes else 0 for a in range(array.ndim))])
    if (pattern := _count(array) or _runs(array) or _band(array)) is None:
        return None
    return lambda path, index: pattern(path, [index[axis] for axis in axes])


def _count(array: np.ndarray) -> Pattern | None:
    """Whole numbers that rise evenly along each axis, or a single number of any type."""
    if array.ndim and array.dtype.kind != "i":
        return None
    first, steps = array.flat[0].item(), []
    for axis in range(array.ndim):
        differences = np.diff(array, axis=axis)
        steps.append(differences.flat[0].item())
        if (differences != steps[-1]).any():
            return None
    return lambda path, index: sum((step * place for step, place in zip(steps, index)), first)


def _runs(array: np.ndarray) -> Pattern | None:
    if array.ndim != 1 or len(ends := np.flatnonzero(array[1:] != array[:-1])) >= _MAX_RUNS:
        return None

    def read(path: Path, index: Index) -> Number:
        end = next((end for end in ends.tolist() if path.at_most(index[0], end)), -1)
        return array[end].item()

    return read


def _band(array: np.ndarray) -> Pattern | None:
    """A matrix with one value along each diagonal, such as GPT-2's table of causal masks."""
    if array.ndim != 2 or (array[1:, 1:] != array[:-1, :-1]).any():
        return None
    if (pattern := _runs(np.concatenate([array[:0:-1, 0], array[0]]))) is None:
        return None
    rows = len(array)
    return lambda path, index: pattern(path, [index[1] - index[0] + rows - 1])
