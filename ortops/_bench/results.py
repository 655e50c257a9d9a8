"""What a run measured, as it is saved to JSON."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ortops._errors import OrtopsError


@dataclass
class Row:
    """Peers are named `column` or `column:setting`; a column shows its fastest setting."""

    name: str
    bytes_read: float
    flops: float
    twin: str = ""
    microseconds: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)  # relative, from the check
    failures: dict[str, str] = field(default_factory=dict)
    twin_microseconds: float | None = None  # ours on the twin, timed in turns with this row

    def best(self, column: str) -> float | None:
        times = (time for peer, time in self.microseconds.items() if column_of(peer) == column)
        return min(times, default=None)


@dataclass
class Results:
    suite: str
    setup: dict[str, str] = field(default_factory=dict)  # the device and the versions
    ceilings: dict[str, float] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            saved = json.loads(path.read_bytes())
            return cls(**saved | {"rows": [Row(**row) for row in saved["rows"]]})
        except (ValueError, TypeError, KeyError) as error:
            raise OrtopsError(f"{path} was not written by `ortops bench --json`") from error

    def rate(self, row: Row, microseconds: float) -> tuple[str, float | None]:
        """The rate of whichever resource bounds the row, and its share of that ceiling."""
        copy, matmul = self.ceilings.get("copy_tb_s"), self.ceilings.get("matmul_tflop_s")
        if not copy or not matmul:
            return "", None
        terabytes, teraflops = row.bytes_read / microseconds / 1e6, row.flops / microseconds / 1e6
        if terabytes / copy >= teraflops / matmul:
            return tera(terabytes, "B/s"), terabytes / copy
        return tera(teraflops, "FLOP/s"), teraflops / matmul


def tera(value: float, unit: str) -> str:
    return f"{value:.3g} T{unit}" if value >= 0.1 else f"{value * 1000:.3g} G{unit}"


def column_of(peer: str) -> str:
    return peer.partition(":")[0]
