"""Run jobs in child processes, so that a crash or a hang costs one job."""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from ortops._errors import one_line

Job = Callable[[], Any]  # it must pickle
_START_UP_SECONDS = 45


@dataclass(frozen=True)
class Failure:
    reason: str


def isolated(
    jobs: Sequence[Job], patience: float, can_go_on: Callable[[], bool] | None = None
) -> Iterator[Any]:
    """Each job's result, or its `Failure`.

    Jobs share a process until one fails. A new process then takes over, unless `can_go_on`, which
    is called in the old one, says that it is unharmed.
    """
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    done = 0
    while done < len(jobs):
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=_work, args=(sender, jobs[done:], can_go_on), daemon=True)
        child.start()
        sender.close()
        try:
            healthy, start_up = True, _START_UP_SECONDS
            while healthy and done < len(jobs):
                outcome, healthy = Failure(f"no answer in {patience} s"), False
                try:
                    if receiver.poll(patience + start_up):
                        outcome, healthy = receiver.recv()
                except EOFError:
                    child.join()
                    outcome = Failure(f"the process died with exit code {child.exitcode}")
                done, start_up = done + 1, 0
                yield outcome
        finally:
            child.kill()
            child.join()
            receiver.close()


def _work(parent: Connection, jobs: Sequence[Job], can_go_on: Callable[[], bool] | None) -> None:
    for job in jobs:
        try:
            parent.send((job(), True))
        except Exception as error:
            healthy = can_go_on is not None and can_go_on()
            parent.send((Failure(one_line(error)), healthy))
            if not healthy:
                return


def side_by_side(jobs: Sequence[Job], patience: float) -> list[Any]:
    """Like `isolated`, with a process for each job and a job for every two cores."""
    with ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) // 2)) as pool:
        return [outcome for (outcome,) in pool.map(lambda job: [*isolated([job], patience)], jobs)]
