"""`ortops bench`. Measurements run in a child process, so a crash or a hang costs one cell."""

import argparse
import multiprocessing
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ortops._bench.report import chart, table
from ortops._bench.results import Results, Row
from ortops._errors import OrtopsError
from ortops._runtime.device import choose_device


def bench(args: argparse.Namespace) -> int:
    if args.chart and args.chart.suffix not in (".svg", ".png"):
        raise OrtopsError(f"the chart must be a .svg or .png file, not {args.chart}")
    for path in filter(None, (args.json, args.chart)):
        if not path.parent.is_dir():
            raise OrtopsError(f"cannot write {path}: its folder does not exist")
    if args.load and (args.pattern or args.peers):
        raise OrtopsError("--load shows all that was saved; it takes no pattern and no --peers")
    results = Results.load(args.load) if args.load else _measure(args)
    print(table(results, args.markdown))
    if args.json:
        results.save(args.json)
    if args.chart:
        chart(results, args.chart)
    return int(any(peer.startswith("ours") for row in results.rows for peer in row.failures))


def _measure(args: argparse.Namespace) -> Results:
    from ortops._bench import suites  # needs torch, which --load does not

    device = choose_device(args.device)
    tasks = suites.tasks(args.suite, device, args.pattern, args.peers)
    rows = {row.name: Row(row.name, row.bytes_read, row.flops, row.twin) for row, _ in tasks}
    results = Results(args.suite, suites.describe_setup(device), rows=list(rows.values()))
    patience = 900 if args.suite == "model" else 120 if device == "cpu" else 45
    with tempfile.TemporaryDirectory(prefix="ortops-bench-") as scratch:
        outcomes = isolated(suites.work, [None, *tasks], (device, Path(scratch)), patience)
        if isinstance(ceilings := next(outcomes), str):
            raise OrtopsError(f"cannot measure the device's ceilings: {ceilings}")
        results.ceilings = ceilings
        for outcome, (subject, peer) in zip(outcomes, tqdm(tasks, leave=False, disable=None)):
            row = rows[subject.name]
            if isinstance(outcome, str):
                row.failures[peer] = outcome
                tqdm.write(f"{row.name}, {peer}: {outcome}", sys.stderr)
            else:
                microseconds, error, *twin = outcome
                row.microseconds[peer] = round(microseconds, 2)
                row.errors[peer] = float(f"{error:.2g}")
                if twin:
                    row.twin_microseconds = round(twin[0], 2)
            if args.json:  # so that an interrupted run keeps what it has
                results.save(args.json)
    return results


def isolated(
    work: Callable[..., None], tasks: Sequence[Any], arguments: tuple[Any, ...], patience: float
) -> Iterator[Any]:
    """Each task's outcome, or a string that says why there is none.

    `work(connection, tasks, *arguments)` sends `(outcome, whether it can go on)` for each task.
    """
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    done = 0
    while done < len(tasks):
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=work, args=(sender, tasks[done:], *arguments), daemon=True)
        child.start()
        sender.close()
        try:
            healthy, start_up = True, 45
            while healthy and done < len(tasks):
                outcome, healthy = f"no answer in {patience} s", False
                try:
                    if receiver.poll(patience + start_up):
                        outcome, healthy = receiver.recv()
                except EOFError:
                    child.join()
                    outcome = f"the process died with exit code {child.exitcode}"
                done, start_up = done + 1, 0
                yield outcome
        finally:
            child.kill()
            child.join()
            receiver.close()
