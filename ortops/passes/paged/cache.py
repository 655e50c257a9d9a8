"""The cache tensors of a paged model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from ortops._model.interface import WINDOWED_BLOCKS

FORMAT_BITS = {f"uint{bits}": bits for bits in (2, 3, 4, 5, 6, 8)}
FORMAT_BITS |= {"float4e2m1": 4, "float8e4m3fn": 8, "float8e5m2": 8}
GROUP_SIZE = 32  # the smallest that the decode kernel serves


class CacheTensor(NamedTuple):
    past: ir.Value  # a graph input
    present: ir.Value  # the same after the step
    present_name: str


@dataclass(frozen=True)
class CacheFormat:
    block_size: int
    quantization: str | None = None
    windowed: bool = False  # whether sliding-window layers have a pool of blocks of their own

    def attributes(self, side: str) -> dict[str, str | int]:
        """The node's attributes for its "k" or "v" cache."""
        if self.quantization is None:
            return {}
        return {
            f"{side}_quant_type": "PER_GROUP",
            f"{side}_cache_dtype": self.quantization,
            f"{side}_group_size": GROUP_SIZE,
        }

    def plain(self, name: str, dtype: ir.DataType, *row: int) -> ir.Value:
        blocks = WINDOWED_BLOCKS if self.windowed else "num_blocks"
        return ir.val(name, dtype, [blocks, self.block_size, *row])

    def tensors(
        self, name: str, dtype: ir.DataType, heads: int, head_size: int
    ) -> tuple[ir.Value, ir.Value | None]:
        """The graph inputs for one cache: its rows, and their scales and offsets if it has any."""
        if self.quantization is None:
            return self.plain(name, dtype, heads, head_size), None
        row_bytes = -(-head_size * FORMAT_BITS[self.quantization] // 8)
        # A float8 scale is the largest element over hundreds or more, which underflows in fp16.
        wide = self.quantization.startswith("float8")
        parameters = ir.DataType.FLOAT if wide else ir.DataType.FLOAT16
        return (
            self.plain(name, ir.DataType.UINT8, heads, row_bytes),
            self.plain(f"{name}_params", parameters, heads, -(-head_size // GROUP_SIZE), 2),
        )
