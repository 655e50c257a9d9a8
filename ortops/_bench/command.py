"""`ortops bench`: prepare a suite's models, measure its tasks, and show and save the results."""

import argparse
import functools
import itertools
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ortops._bench.fusion.suite import FusionSuite
from ortops._bench.generation.suite import GenerationSuite
from ortops._bench.isolation import Failure, isolated, side_by_side
from ortops._bench.layers.suite import LayerSuite, SweepSuite, VariantSuite
from ortops._bench.machine import Machine
from ortops._bench.report import chart, report
from ortops._bench.results import Results, Row, column_of, load, merge, save
from ortops._bench.suite import Suite, Task, select
from ortops._errors import OrtopsError
from ortops._runtime.device import choose_device

SUITES: dict[str, type[Suite[Any]]] = {
    "layers": LayerSuite,
    "variants": VariantSuite,
    "sweep": SweepSuite,
    "model": GenerationSuite,
    "fusion": FusionSuite,
}
_PREPARATION_SECONDS = 1800


def bench(args: argparse.Namespace) -> int:
    _check_arguments(args)
    if args.load:
        tables = [x for x in load(args.load) if args.suite in (None, x.suite)]
        if not tables:
            raise OrtopsError(f"{args.load} has no results of the {args.suite} suite")
    else:
        with tempfile.TemporaryDirectory(prefix="ortops-bench-") as scratch:
            suite = _open_suite(args, args.models or Path(scratch))
            tasks = select(suite.tasks(), args.pattern, args.peers)
            prepared = _prepare(suite, tasks)
            if args.prepare:
                return int(not prepared)
            tables = [_measure(suite, tasks, args)]
    print("\n\n".join(report(results, args.markdown) for results in tables))
    if args.json:
        save(tables, args.json)
    if args.chart:
        chart(tables[0], args.chart)
    failed = {column_of(peer) for x in tables for row in x.rows for peer in row.failures}
    return int(bool(failed & {"ours", "override"}))


def _check_arguments(args: argparse.Namespace) -> None:
    if args.chart and args.chart.suffix not in (".svg", ".png"):
        raise OrtopsError(f"the chart must be a .svg or .png file, not {args.chart}")
    for path in filter(None, (args.json, args.merge, args.chart)):
        if not path.parent.is_dir():
            raise OrtopsError(f"cannot write {path}: its folder does not exist")
    if args.load and (args.pattern or args.peers or args.merge):
        raise OrtopsError("--load shows what was saved; it takes no pattern, --peers or --merge")
    if args.prepare and not args.models:
        raise OrtopsError("--prepare needs --models, the folder that keeps what it makes")
    if args.threads < 0 or args.count < 1:
        raise OrtopsError("--threads and --count must be positive")


def _open_suite(args: argparse.Namespace, folder: Path) -> Suite[Any]:
    kind, device = SUITES[args.suite or "layers"], choose_device(args.device)
    if kind.needs_gpu and device == "cpu":
        raise OrtopsError(f"the {args.suite} suite needs a GPU")
    if args.threads and device == "cuda":
        raise OrtopsError("--threads is for --device cpu")
    return kind(Machine(device, args.threads), folder.absolute(), args.seed, args.count)


def _prepare(suite: Suite[Any], tasks: Sequence[Task[Any]]) -> bool:
    """Whether all went well. A model that is missing later fails its own cells and no others."""
    stages = suite.preparations(tasks)
    outcomes = [outcome for jobs in stages for outcome in side_by_side(jobs, _PREPARATION_SECONDS)]
    failures = [outcome for outcome in outcomes if isinstance(outcome, Failure)]
    for failure in failures:
        warnings.warn(f"cannot prepare a model: {failure.reason}", stacklevel=1)
    return not failures


def _measure(suite: Suite[Any], tasks: Sequence[Task[Any]], args: argparse.Namespace) -> Results:
    saved = load(args.merge) if args.merge and args.merge.exists() else []
    results = Results(args.suite or "layers", suite.machine.describe(*suite.packages))
    outcomes = _outcomes(suite, tasks)
    if isinstance(ceilings := next(outcomes), Failure):
        raise OrtopsError(f"cannot use the device: {ceilings.reason}")
    results.ceilings = ceilings
    rows: dict[str, Row] = {}
    for outcome, task in zip(outcomes, tqdm(tasks, leave=False, disable=None)):
        if isinstance(outcome, Failure):
            tqdm.write(f"{task.row.name}, {', '.join(task.peers)}: {outcome.reason}", sys.stderr)
            outcome = replace(task.row, failures=dict.fromkeys(task.peers, outcome.reason))
        rows[outcome.name] = rows.get(outcome.name, outcome).updated(outcome)
        results.rows = [*rows.values()]
        # After every task, so that an interrupted run keeps what it has.
        if args.json:
            save([results], args.json)
        if args.merge:
            save(merge(saved, results), args.merge)
    return results


def _outcomes(suite: Suite[Any], tasks: Sequence[Task[Any]]) -> Iterator[Any]:
    """That of the calibration, and then each task's."""
    first: list[Any] = [suite.calibrate]
    for _, group in itertools.groupby(tasks, key=lambda task: task.process):
        jobs = [functools.partial(suite.measure, task) for task in group]
        yield from isolated(first + jobs, suite.patience, suite.can_go_on)
        first = []
