"""How a cache stores rows of K or V. All arrays end in the axes (kv heads, channels or bytes)."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from ortops.reference._attention import Array, Rounding

FLOAT_CODES: dict[str, DTypeLike] = {
    "float4e2m1": ml_dtypes.float4_e2m1fn,
    "float8e4m3fn": ml_dtypes.float8_e4m3fn,
    "float8e5m2": ml_dtypes.float8_e5m2,
}
Stored = tuple[Array, ...]  # the codes, then the group parameters if there are any


@dataclass(frozen=True)
class Unquantized:
    dtype: DTypeLike

    def encode(self, x: Array) -> Stored:
        return (x.astype(self.dtype),)

    def decode(self, stored: Stored, rounded: Rounding) -> Array:
        return rounded(stored[0])


@dataclass(frozen=True)
class Scaled:
    """`value = code * scale` with given scales: int8, float8, or int4 as `code + 8` in uint8."""

    dtype: DTypeLike
    scale: Array

    def _scale_for(self, x: Array) -> Array:
        return self.scale.astype(np.float64).reshape(x.shape[-2:] if self.scale.size > 1 else 1)

    def encode(self, x: Array) -> Stored:
        y = divide(x.astype(np.float64), self._scale_for(x))
        if self.dtype == np.uint8:
            return (pack(np.clip(np.rint(y), -8, 7) + 8, 4),)
        if self.dtype == np.int8:
            return (np.clip(np.rint(y), -128, 127).astype(np.int8),)
        return (saturate(y, self.dtype),)

    def decode(self, stored: Stored, rounded: Rounding) -> Array:
        (codes,) = stored
        if self.dtype == np.uint8:
            codes = unpack(codes, 4).astype(np.int8) - 8
        return rounded(rounded(codes) * rounded(self._scale_for(codes)))


@dataclass(frozen=True)
class Grouped:
    """`value = code * scale + offset`, with both derived from each group of channels."""

    name: str
    group_size: int
    channels: int
    params_dtype: DTypeLike

    @property
    def bits(self) -> int:
        return int(self.name.removeprefix("uint").removeprefix("float")[0])

    def _per_channel(self, params: Array) -> tuple[Array, Array]:
        group = np.arange(self.channels) // self.group_size
        return params[..., group, 0].astype(np.float64), params[..., group, 1].astype(np.float64)

    def encode(self, x: Array) -> Stored:
        x = x.astype(np.float64)
        starts = np.arange(0, self.channels, self.group_size)
        low, high = np.minimum.reduceat(x, starts, -1), np.maximum.reduceat(x, starts, -1)
        code_type = FLOAT_CODES.get(self.name)
        if code_type is None:
            scale, offset = (high - low) / (2**self.bits - 1), low
        else:
            scale, offset = np.maximum(high, -low) / largest(code_type), np.zeros_like(low)
        params = np.stack([scale, offset], axis=-1).astype(self.params_dtype)
        scale, offset = self._per_channel(params)
        y = divide(x - offset, scale)
        if code_type is None:
            return pack(np.clip(np.rint(y), 0, 2**self.bits - 1), self.bits), params
        return pack(saturate(y, code_type).view(np.uint8), self.bits), params

    def decode(self, stored: Stored, rounded: Rounding) -> Array:
        codes = unpack(stored[0], self.bits)[..., : self.channels]
        scale, offset = self._per_channel(stored[1])
        numbers = rounded(codes.view(FLOAT_CODES.get(self.name, np.uint8)))
        with np.errstate(invalid="ignore"):  # unused slots may hold anything
            return rounded(rounded(numbers * rounded(scale)) + rounded(offset))


Format = Unquantized | Scaled | Grouped


def divide(x: Array, scale: Array) -> Array:
    """`x / scale`, and zero for a zero scale."""
    return np.where(scale == 0, 0, x / np.where(scale == 0, 1, scale))


def largest(dtype: DTypeLike) -> float:
    return float(ml_dtypes.finfo(dtype).max)


def saturate(x: Array, dtype: DTypeLike) -> Array:
    clipped: Array = np.clip(x, -largest(dtype), largest(dtype))
    return clipped.astype(dtype)


def pack(codes: Array, bits: int) -> Array:
    """Lay codes end to end along the last axis, from the low bit of the first byte."""
    planes = np.unpackbits(codes.astype(np.uint8)[..., None], -1, bits, "little")
    return np.packbits(planes.reshape(*codes.shape[:-1], codes.shape[-1] * bits), -1, "little")


def unpack(rows: Array, bits: int) -> Array:
    byte, shift = np.divmod(np.arange(rows.shape[-1] * 8 // bits) * bits, 8)
    following = rows[..., np.minimum(byte + 1, rows.shape[-1] - 1)]
    words: Array = following.astype(np.uint16) << 8 | rows[..., byte]
    return (words >> shift.astype(np.uint16) & (2**bits - 1)).astype(np.uint8)
