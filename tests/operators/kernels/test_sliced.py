"""The sliced kernels: fp32, heads over 512, and K and V of different formats."""

import pytest

from operators.cases import SCALED_CACHES, decodes
from operators.checks import check
from operators.kernels.grids import (
    CHUNK,
    CONTEXTS,
    GATED,
    MIXED,
    STEP,
    VERIFY,
    both,
    each,
    grid,
    one,
)

FP32 = {"dtype": "fp32"}

SLICED = {
    **both("fp32", STEP, rotary=64, lse=True, **FP32),
    **both("fp32-long", decodes(3001), sink="heads", **FP32),
    **both("fp32-prompt", CHUNK, window=100, softcap=4.0, poison=True, **FP32),
    **both("fp32-count", CONTEXTS, flat=True, **FP32),
    **each(
        both(f"fp32-d{d}", MIXED, dim=d, heads=(4, 1), rotary=8, **GATED, **FP32)
        for d in (8, 72, 128, 256, 520)
    ),
    **one("dense", "fp32-bias", CHUNK, bias="bnsk", key_mask="holes", poison=True, **FP32),
    **each(both(f"fp32-{c}", MIXED, cache=c, per_channel="v", **FP32) for c in SCALED_CACHES),
    **both("fp32-int8-d72", VERIFY, cache="int8", dim=72, per_channel="kv", **FP32),
    **one(
        "paged", "fp32-uint4-d80", VERIFY, cache="uint4", dim=80, group=48, params="fp32", **FP32
    ),
    **one("paged", "fp32-uint5", MIXED, cache="uint5", **FP32),
    **both("d1024-fp32", STEP, dim=1024, heads=(7, 1), gate=True, **FP32),
    # One chain of 1024 additions would lose too much.
    **one("paged", "d1024-fp32-prompt", ((16, 56), (0, 11)), dim=1024, heads=(4, 1), **FP32),
    **each(both(f"d{d}", MIXED, dim=d, rotary=d, norm="qk", heads=(2, 1)) for d in (576, 1024)),
    **both("d640-nan", CHUNK, dim=640, window=100, poison=True, dtype="fp16", lse=True),
    **both("d768-int8", VERIFY, dim=768, cache="int8"),
    **each(
        one("paged", f"{k}-{v}", VERIFY, cache=k, v_group=(v, 16), dim=d, poison=True)
        for k, v, d in (("uint6", "uint2", 128), ("float8e5m2", "float4e2m1", 256))
    ),
}


@grid(SLICED, "dense-fp32 paged-fp32-d256 paged-d1024 paged-uint6-uint2")
def test_sliced(case, device):
    check(case, device)


@pytest.mark.parametrize("name", [name for name in SLICED if name.startswith("paged-fp32")])
def test_portable_cpu_path(name, monkeypatch):
    monkeypatch.setenv("ORTOPS_CPU_KERNELS", "portable")
    check(SLICED[name], "cpu")
