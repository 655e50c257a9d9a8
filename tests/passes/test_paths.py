"""The symbolic executor against brute force."""

import itertools

import numpy as np
import pytest

from ortops.passes.symbolic.paths import Exhausted, Path, Solver, explore
from ortops.passes.symbolic.polynomial import Polynomial, Symbol, substitute

SYMBOLS = [Symbol(name, (0, 5)) for name in "xyz"]


@pytest.mark.parametrize("seed", range(20))
def test_each_input_lies_on_one_path_that_has_its_result(seed):
    weights = np.random.default_rng(seed).integers(-3, 4, (4, 5)).tolist()

    def function(path, x, y, z):
        sums = (a * x + b * y + c * z + d // 3 * x * y + e for a, b, c, d, e in weights)
        return [path.equal(x * z, 0), *(path.at_most(total, 0) for total in sums)]

    solver = Solver(10**7)
    paths = list(explore(lambda path: function(path, *map(Polynomial.of, SYMBOLS)), solver))
    for numbers in itertools.product(range(6), repeat=3):
        values = dict(zip(SYMBOLS, numbers))
        taken = [
            result
            for path, result in paths
            if all(substitute(fact, values) >= 0 for fact in path.facts)
        ]
        assert taken == [function(Path(solver), *numbers)]


def test_the_count_of_steps_does_not_depend_on_earlier_proofs():
    x, y, z = map(Polynomial.of, SYMBOLS)

    def steps_left(steps):
        solver = Solver(steps)
        list(explore(lambda path: [path.equal(x, y), path.equal(y + x, z)], solver))
        return solver.steps

    needed = 10**6 - steps_left(10**6)
    assert steps_left(needed) == 0
    with pytest.raises(Exhausted):
        steps_left(needed - 1)
