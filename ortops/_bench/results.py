"""What a run measured, as it is saved to JSON."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from ortops._errors import OrtopsError

Cell = TypeVar("Cell")
# The columns that ours is compared with: what a user would run instead.
_BASELINES = ("ort", "sdpa", "genai")


def column_of(peer: str) -> str:
    """Peers are named `column` or `column:setting`. A column shows its fastest setting."""
    return peer.partition(":")[0]


@dataclass
class Row:
    name: str
    bytes_read: float = 0
    flops: float = 0
    twin: str = ""  # the row that this one is a variant of
    microseconds: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)  # relative, from the check
    failures: dict[str, str] = field(default_factory=dict)
    twin_microseconds: float | None = None  # ours on the twin, timed in turns with this row
    tokens: int = 0  # generated in that time

    @property
    def columns(self) -> set[str]:
        return set(map(column_of, self.microseconds | self.failures))

    def best(self, *columns: str) -> float | None:
        times = (time for peer, time in self.microseconds.items() if column_of(peer) in columns)
        return min(times, default=None)

    def speedup(self, column: str = "ours") -> float | None:
        baseline, time = self.best(*_BASELINES), self.best(column)
        return baseline / time if baseline and time else None

    def record(self, peer: str, microseconds: float, error: float) -> None:
        self.microseconds[peer] = round(microseconds, 2)
        self.errors[peer] = float(f"{error:.2g}")

    def updated(self, newer: "Row", dropped: Sequence[str] = ()) -> "Row":
        """`newer`, together with this row's cells outside the `dropped` columns."""

        def join(old: dict[str, Cell], new: dict[str, Cell]) -> dict[str, Cell]:
            return {peer: x for peer, x in old.items() if column_of(peer) not in dropped} | new

        return replace(
            newer,
            microseconds=join(self.microseconds, newer.microseconds),
            errors=join(self.errors, newer.errors),
            failures=join(self.failures, newer.failures),
            twin_microseconds=newer.twin_microseconds or self.twin_microseconds,
        )


@dataclass
class Results:
    """One suite on one device."""

    suite: str
    setup: dict[str, str] = field(default_factory=dict)  # the device and the versions
    ceilings: dict[str, float] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)

    def rate(self, row: Row, microseconds: float) -> tuple[str, float]:
        """The rate of whichever resource bounds the row, and its share of that ceiling."""
        copy, matmul = self.ceilings["copy_tb_s"], self.ceilings["matmul_tflop_s"]
        terabytes, teraflops = row.bytes_read / microseconds / 1e6, row.flops / microseconds / 1e6
        if terabytes / copy >= teraflops / matmul:
            return tera(terabytes, "B/s"), terabytes / copy
        return tera(teraflops, "FLOP/s"), teraflops / matmul


def tera(value: float, unit: str) -> str:
    return f"{value:.3g} T{unit}" if value >= 0.1 else f"{value * 1000:.3g} G{unit}"


def merge(saved: Sequence[Results], newer: Results) -> list[Results]:
    """What `newer` measured replaces the same cells of the same suite on the same device."""
    tables = {(results.suite, results.setup["device"]): results for results in saved}
    key = (newer.suite, newer.setup["device"])
    older = tables.get(key, Results(newer.suite))
    rows = {row.name: row for row in older.rows}
    for row in newer.rows:
        rows[row.name] = rows.get(row.name, row).updated(row, dropped=[*row.columns])
    tables[key] = replace(newer, setup=older.setup | newer.setup, rows=[*rows.values()])
    return [*tables.values()]


def save(tables: Sequence[Results], path: Path) -> None:
    """One table is a JSON object, and several are a list of them."""
    plain = [asdict(results) for results in tables]
    draft = path.with_name(f".{path.name}.draft")  # an interrupted run must not lose the file
    draft.write_text(json.dumps(plain[0] if len(plain) == 1 else plain, indent=1) + "\n")
    draft.replace(path)


def load(path: Path) -> list[Results]:
    try:
        saved = json.loads(path.read_bytes())
        return [
            Results(**table | {"rows": [Row(**row) for row in table["rows"]]})
            for table in (saved if isinstance(saved, list) else [saved])
        ]
    except (ValueError, TypeError, KeyError) as error:
        raise OrtopsError(f"{path} was not written by `ortops bench`") from error
