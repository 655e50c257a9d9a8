"""What the passes have found and done so far, from which the report is made."""

from __future__ import annotations

from dataclasses import dataclass, field

import onnx_ir as ir

from ortops._report import BlockReport
from ortops.passes.graph.flow import Unproven

#: The model's metadata entry that says whether past and present may share a buffer.
IN_PLACE = "ortops.in_place"


@dataclass
class Outcome:
    blocks: list[BlockReport] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    in_place: bool = False
    norm_fusions: int = 0
    packed_projections: int = 0

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def settle_cache(self, growing_reason: str | None, has_cache: bool) -> None:
        """Record whether the cache works in place. `growing_reason` says why it does not."""
        self.in_place = has_cache and growing_reason is None
        if has_cache and growing_reason:
            self.note(f"The model keeps a growing cache only: {growing_reason}.")


class RequireFusedPass(ir.passes.InPlacePass):
    """Fails unless the passes before it found attention and fused all of it."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        blocks = self.outcome.blocks
        if not blocks:
            raise Unproven("it has no attention block")
        if left := [block for block in blocks if not block.fused]:
            raise Unproven(
                f"{len(left)} of {len(blocks)} attention blocks cannot be fused; "
                f"'{left[0].name}' because {left[0].reason}"
            )
        return ir.passes.PassResult(model, modified=False)
