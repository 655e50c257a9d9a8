"""What `ortops.fuse` did to a model."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class BlockReport:
    """One attention block, named after its softmax or attention node."""

    name: str
    fused: bool
    absorbed: tuple[str, ...] = ()
    """What the fused node does that separate nodes did, such as "rotary" or "window 4096"."""
    reason: str | None = None
    """Why the block was left as it was."""
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Report:
    """`str(report)` is a table of the blocks, followed by the notes and the summary."""

    source: Path
    destination: Path
    target: str
    paged: bool
    in_place: bool
    """Whether past and present may be bound to one preallocated buffer."""
    blocks: tuple[BlockReport, ...]
    notes: tuple[str, ...] = ()
    norm_fusions: int = 0
    """How many fusions `norms` made."""
    packed_projections: int = 0
    """In how many blocks `pack_qkv` merged the projections."""

    @property
    def fused(self) -> int:
        return sum(block.fused for block in self.blocks)

    @property
    def left(self) -> int:
        return len(self.blocks) - self.fused

    @property
    def summary(self) -> str:
        if not self.blocks:
            return "Nothing was fused: the model has no attention block."
        if not self.fused:
            return f"Nothing was fused: 0 of {len(self.blocks)} attention blocks."
        operator = f"{self.target} {'PagedAttention' if self.paged else 'nodes'}"
        return f"{self.fused} of {len(self.blocks)} attention blocks are fused into {operator}."

    def to_json(self) -> str:
        fields = {**dataclasses.asdict(self), "fused": self.fused, "left": self.left}
        return json.dumps(fields, indent=2, default=str)

    def __str__(self) -> str:
        rows = [("Block", "Result", "Absorbed, or why it was left")] if self.blocks else []
        for block in self.blocks:
            details = filter(None, (", ".join(block.absorbed), block.reason, *block.notes))
            rows.append((block.name, "fused" if block.fused else "left", "; ".join(details)))
        width = max((len(name) for name, _, _ in rows), default=0)
        table = [f"{name:<{width}}  {result:<6}  {details}" for name, result, details in rows]
        return "\n".join([*table, *[""] * bool(table), *self.notes, self.summary])
