"""Random caches in each format, and the numbers that their codes stand for."""

import ml_dtypes
import numpy as np
import torch

from ortops._bench.layers.workload import CACHE_FORMATS, GROUP_SIZE

_CODE_TYPES = {
    "int8": np.int8,
    "fp8": ml_dtypes.float8_e4m3fn,
    "float8e4m3fn": ml_dtypes.float8_e4m3fn,
    "float4e2m1": ml_dtypes.float4_e2m1fn,
}
_TENSOR_TYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}


def random_codes(name: str, rows: tuple[int, ...], width: int, device: str) -> torch.Tensor:
    if _CODE_TYPES.get(name) is ml_dtypes.float8_e4m3fn:  # random bytes would include NaN
        values = torch.randn(*rows, width, dtype=torch.bfloat16, device=device)
        codes = values.to(torch.float8_e4m3fn)
    else:
        shape = (*rows, width * CACHE_FORMATS[name].bits // 8)
        codes = torch.randint(256, shape, dtype=torch.uint8, device=device)
    return codes.view(_TENSOR_TYPES.get(name, torch.uint8))


def random_group_params(name: str, rows: tuple[int, ...], width: int, device: str) -> torch.Tensor:
    """Scales and offsets that give `random_codes` a spread of about one."""
    spread = 0.75 + 0.5 * torch.rand(*rows, width // GROUP_SIZE, device=device)
    if name.startswith("uint"):
        scale, offset = 4 * spread / (2 ** CACHE_FORMATS[name].bits - 1), -2 * spread
    else:
        scale, offset = spread / (3 if name == "float4e2m1" else 1), 0 * spread
    return torch.stack([scale, offset], -1).half()


def decode_bytes(name: str, packed: torch.Tensor) -> torch.Tensor:
    """The codes in rows of bytes, as fp32 numbers that have not been scaled."""
    bits = CACHE_FORMATS[name].bits
    numbers = np.arange(2**bits, dtype=np.uint8).view(_CODE_TYPES.get(name, np.uint8))
    table = torch.from_numpy(numbers.astype(np.float32)) - (8 if name == "int4" else 0)
    first_bit = torch.arange(0, packed.shape[-1] * 8, bits, device=packed.device)
    padded = torch.nn.functional.pad(packed.int(), (0, 1))  # a code may straddle two bytes
    pairs = padded[..., first_bit // 8] | padded[..., first_bit // 8 + 1] << 8
    return table.to(packed.device)[pairs >> first_bit % 8 & 2**bits - 1]
