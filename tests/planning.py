"""Plans a Case for any GPU, on the host, through cuda/plan.cc."""

import ctypes
import subprocess
from dataclasses import dataclass
from pathlib import Path

from operators.cases import GROUP_FORMATS

CSRC = Path(__file__).parents[1] / "csrc"

# In the order of the enumerations in csrc/.
LAYOUTS = ("dense", "paged", "ragged")
FORMATS = (
    *("fp32", "fp16", "bf16", "float8e4m3fn", "float8e5m2", "float4e2m1", "int8", "int4"),
    *("uint2", "uint3", "uint4", "uint5", "uint6", "uint8"),
)
PREFILL_KERNELS = (None, "sm90", "sm90_fp8", "sm80", "sliced", "generic")
DECODE_KERNELS = (None, "decode", "mla", "sliced", "generic")
APPENDS = (None, "in_decode", "by_chunk", "by_element")


class Device(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int) for name in ("sm_count", "per_block", "per_sm", "l2_bytes")),
        ("has_wgmma", ctypes.c_bool),
        ("has_pdl", ctypes.c_bool),
    )


def _gpu(sm_count, smem_kb, l2_mb, has_wgmma=False):
    return Device(sm_count, smem_kb << 10, (smem_kb + 1) << 10, l2_mb << 20, has_wgmma)


GPUS = {
    "sm_80": _gpu(108, 163, 40),  # A100
    "sm_86": _gpu(72, 99, 6),  # A10
    "sm_89": _gpu(58, 99, 48),  # L4
    "sm_90": _gpu(132, 227, 50, has_wgmma=True),  # H100
    "sm_90-99KB": _gpu(132, 99, 50, has_wgmma=True),  # under ORTOPS_SHARED_MEMORY_KB alone
    "sm_100": _gpu(148, 227, 126),  # B200
    "sm_120": _gpu(170, 99, 96),  # RTX 5090
}


class Launch(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int) for name in ("kernel", "smem_bytes", "warps", "blocks_per_sm")
    )


@dataclass
class Plan:
    prefill: str | None
    shared_prefixes: str | None
    decode: str | None
    append: str | None
    launches: list[Launch]


def _describe(case, fp8_compute, backward):
    """The fields of plan.cc's Description."""
    batch, dense = len(case.lengths), case.layout == "dense"
    longest, tokens = int(case.counts.max()), int(case.counts.sum())
    key = {"": case.dtype, "fp8": "float8e4m3fn"}.get(case.cache, case.cache)
    group = case.group if case.cache in GROUP_FORMATS else 0
    value, value_group = case.v_group or (key, group)
    return (
        *(LAYOUTS.index(case.layout), batch, batch * longest if dense else tokens),
        longest if dense or case.tight else tokens,
        *(max(int(case.totals.max()), case.table_keys), case.block, dense and case.query_seqlens),
        *(*case.heads, case.dim, case.value_dim, case.latent, case.rope_cache),
        *(case.rotary // 2, case.window),
        *(*map(FORMATS.index, (case.dtype, key, value)), group, value_group),
        *(not case.read_only, case.batch_invariant, fp8_compute, backward),
    )


class Planner:
    def __init__(self, folder):
        library = folder / "plan.so"
        sources = Path(__file__).parent / "cuda" / "plan.cc", CSRC / "cuda" / "plan.cc"
        flags = "-std=c++17", "-shared", "-fPIC", f"-I{CSRC}"
        subprocess.run(["c++", *flags, *sources, "-o", library], check=True)
        self._plan = ctypes.CDLL(str(library)).plan

    def __call__(self, case, gpu, fp8_compute=False, backward=False):
        fields = _describe(case, fp8_compute, backward)
        prefill, shared, decode = launches = (Launch * 3)()
        append = self._plan(
            (ctypes.c_int * len(fields))(*fields), ctypes.byref(GPUS[gpu]), launches
        )
        return Plan(
            PREFILL_KERNELS[prefill.kernel],
            PREFILL_KERNELS[shared.kernel],
            DECODE_KERNELS[decode.kernel],
            APPENDS[append],
            [launch for launch in launches if launch.kernel],
        )
