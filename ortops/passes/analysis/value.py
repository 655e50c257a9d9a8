"""The abstract value: what shape propagation knows of one tensor."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ortops.passes.analysis.evaluator import widen

Shape = tuple[int, ...]


class AbstractValue(NamedTuple):
    """What is known of a tensor without running the model. Small ones carry their elements."""

    dtype: ir.DataType = ir.DataType.UNDEFINED
    shape: Shape | None = None
    data: bytes | None = None

    @classmethod
    def of(cls, array: np.ndarray, dtype: ir.DataType = ir.DataType.INT64) -> AbstractValue:
        return cls(dtype, array.shape, array.astype(widen(dtype).numpy()).tobytes())

    def array(self) -> np.ndarray:
        assert self.data is not None and self.shape is not None
        return np.frombuffer(self.data, widen(self.dtype).numpy()).reshape(self.shape)


UNKNOWN = AbstractValue()
