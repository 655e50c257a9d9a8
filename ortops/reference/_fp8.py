"""What `fp8_compute` rounds, so that both products of a prompt take e4m3 operands.

K and V are the cache's codes already. Sums, the softmax and its denominator are not rounded.
"""

import ml_dtypes
import numpy as np

from ortops.reference._attention import Array
from ortops.reference._formats import Format, Scaled, divide, largest, saturate

E4M3 = ml_dtypes.float8_e4m3fn
# Below 448, so that a kernel's running maximum may lag behind the row's.
_LARGEST_PROBABILITY = 256


def is_e4m3(cache: Format) -> bool:
    return isinstance(cache, Scaled) and cache.dtype == E4M3


def round_query(q: Array, k_scale: Array, kv_heads: int) -> Array:
    """Q takes K's scales before it is rounded, so that it can meet K's bare codes."""
    scales = k_scale.astype(np.float64).reshape(-1)
    if scales.size > 1:
        scales = scales.reshape(kv_heads, -1).repeat(q.shape[1] // kv_heads, axis=0)
    return divide(_round_rows(q * scales, largest(E4M3)), scales)


def round_probabilities(probabilities: Array) -> Array:
    return _round_rows(probabilities, _LARGEST_PROBABILITY)


def _round_rows(x: Array, top: float) -> Array:
    """Each row in e4m3, under the scale that takes its largest magnitude to `top`."""
    scale = np.abs(x).max(axis=-1, keepdims=True, initial=0).astype(np.float64) / top
    rounded: Array = saturate(divide(x, scale), E4M3).astype(np.float64) * scale
    return rounded
