import os
import time
from functools import partial

from ortops._bench.isolation import Failure, isolated, side_by_side


def test_a_crash_or_a_hang_costs_one_job():
    jobs = [partial(abs, -1), partial(os._exit, 3), partial(abs, -2), partial(time.sleep, 60), int]
    died, hung = Failure("the process died with exit code 3"), Failure("no answer in 1 s")
    assert list(isolated(jobs, patience=1)) == [1, died, 2, hung, 0]


def test_a_process_outlives_an_error_only_if_it_is_unharmed():
    jobs = [os.getpid, partial(int, "x"), os.getpid]
    for unharmed in True, False:
        before, failure, after = isolated(jobs, 10, can_go_on=partial(bool, unharmed))
        assert "invalid literal" in failure.reason
        assert (before == after) == unharmed


def test_jobs_side_by_side_keep_their_order():
    assert side_by_side([partial(abs, -1), partial(abs, -2)], 10) == [1, 2]
