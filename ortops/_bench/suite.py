"""What the command asks of a suite, and how it picks rows and peers."""

import abc
import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

from ortops._bench.isolation import Job
from ortops._bench.machine import Machine
from ortops._bench.results import Row
from ortops._errors import OrtopsError

Subject = TypeVar("Subject")
_OPTIONAL_PEERS = {"fa3", "cudnn"}  # naming one that is not installed here is no mistake


@dataclass(frozen=True)
class Task(Generic[Subject]):
    """Cells of one row that are timed in turns, and fail together."""

    subject: Subject
    row: Row  # with no figures
    peers: tuple[str, ...]
    process: str = ""  # neighbouring tasks that agree on this share a child process

    def blank_row(self) -> Row:
        return copy.deepcopy(self.row)


@dataclass(frozen=True)
class Suite(abc.ABC, Generic[Subject]):
    """`measure`, `calibrate` and `can_go_on` run in child processes."""

    machine: Machine
    folder: Path  # for its models
    seed: int = 0
    count: int = 0

    needs_gpu: ClassVar[bool] = False
    packages: ClassVar[tuple[str, ...]] = ()  # whose versions belong with the figures
    patience: ClassVar[float] = 120  # seconds for one task

    @abc.abstractmethod
    def tasks(self) -> list[Task[Subject]]: ...

    @abc.abstractmethod
    def measure(self, task: Task[Subject]) -> Row:
        """Check each peer's result, and time it."""

    def preparations(self, tasks: Sequence[Task[Subject]]) -> list[list[Job]]:
        """Stages of jobs that write the missing models. Those of a stage run side by side."""
        return []

    def calibrate(self) -> dict[str, float]:
        """The device's ceilings, if the suite's rates are compared with them."""
        return {}

    def can_go_on(self) -> bool:
        """Whether this process is still fit to measure, after a task has failed in it."""
        return False


def select(tasks: Sequence[Task[Subject]], pattern: str, peers: str | None) -> list[Task[Subject]]:
    """The tasks of the rows that match, cut down to the peers in a list with commas."""
    try:
        matching = [task for task in tasks if re.search(pattern, task.row.name)]
    except re.error as error:
        raise OrtopsError(f"{pattern!r} is not a regular expression: {error}") from error
    if not matching:
        raise OrtopsError(f"no row of that suite matches {pattern!r} on this device")
    known = {name for task in tasks for peer in task.peers for name in _names_of(peer)}
    wanted = known if peers is None else {name.strip() for name in peers.split(",")}
    if unknown := wanted - known - _OPTIONAL_PEERS:
        choices = ", ".join(sorted(known))
        raise OrtopsError(f"no peer is named {min(unknown)!r}; there are {choices}")
    chosen = [
        replace(task, peers=kept)
        for task in matching
        if (kept := tuple(peer for peer in task.peers if wanted & _names_of(peer)))
    ]
    if not chosen:
        raise OrtopsError(f"{peers} cannot run any of those rows here")
    return chosen


def _names_of(peer: str) -> set[str]:
    return {peer, *peer.split(":")}
