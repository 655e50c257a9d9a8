"""The device that is timed: its description, its sessions and its clock."""

import importlib.metadata
import os
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnxruntime as ort

from ortops import __version__
from ortops._runtime.device import find_gpu, open_session, quiet_options
from ortops._runtime.library import build_info, register

Run = Callable[[], object]
_SECONDS = {"cuda": 0.08, "cpu": 0.7}  # for which a run is repeated
_LEAST_TURNS = {"cuda": 1, "cpu": 9}  # a CPU's speed varies with what its neighbours do
_CALLS_IN_A_TURN = 3


@dataclass(frozen=True)
class Machine:
    device: str
    threads: int = 0  # of a CPU session; 0 leaves the choice to ONNX Runtime

    def describe(self, *packages: str) -> dict[str, str]:
        """The device's name, and the versions of ortops, ORT and those packages that are here."""
        if self.device == "cuda" and (gpu := find_gpu()):
            name = gpu.name
        else:
            cores = f"{len(os.sched_getaffinity(0))} cores"
            share = f"{self.threads} of {cores}" if self.threads else cores
            name = f"{platform.machine()} CPU with {build_info()['cpu_kernels']}, {share}"
        found = (x for package in packages for x in importlib.metadata.distributions(name=package))
        setup = {"device": name, "ortops": __version__, "onnxruntime": ort.__version__}
        return setup | {package.name: package.version for package in found}

    def open(self, model: bytes | Path, ours: bool, **cuda_options: Any) -> ort.InferenceSession:
        options = quiet_options()
        options.intra_op_num_threads = self.threads
        # Sessions take turns, so one's idle threads must not spin through another's run.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if ours:
            register(options)
        return open_session(model, options, self.device, **cuda_options)

    def synchronize(self) -> None:
        if self.device == "cuda":
            import torch

            torch.cuda.synchronize()

    def medians_us(self, runs: Sequence[Run]) -> list[float]:
        """Each run's median time. They take turns, so that a drifting clock affects all alike."""
        seconds: list[list[float]] = [[] for _ in runs]
        deadline = time.perf_counter() + _SECONDS[self.device] * len(runs)
        least = _LEAST_TURNS[self.device] * _CALLS_IN_A_TURN
        while len(seconds[0]) < least or time.perf_counter() < deadline:
            for run, times in zip(runs, seconds):
                run()  # the caches then hold what they would without turns
                times += [self._seconds(run) for _ in range(_CALLS_IN_A_TURN)]
        return [statistics.median(times) * 1e6 for times in seconds]

    def _seconds(self, run: Run) -> float:
        # With one thread all the work is on this one, whose CPU time other programs do not inflate.
        clock = time.thread_time if self.threads == 1 else time.perf_counter
        self.synchronize()
        start = clock()
        run()
        self.synchronize()
        return clock() - start
