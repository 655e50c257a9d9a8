"""The generic kernel: sizes that are not whole chunks of eight channels."""

import pytest

from operators.cases import GROUP_FORMATS, Case
from operators.checks import check
from operators.kernels.grids import (
    STEP,
    both,
    each,
    grid,
    one,
)

GENERIC = {
    **each(both(f"d{d}", STEP, dim=d, rotary=4, dtype="fp16") for d in (4, 5, 36, 100)),
    **both("d12-520", STEP, dim=12, v_dim=520),
    **both("d1022", STEP, dim=1022, dtype="fp32", heads=(7, 1), gate=True),
    **each(both(f"fp32-{c}", STEP, dtype="fp32", cache=c, dim=20) for c in ("int8", "fp8", "int4")),
    **each(one("paged", c, STEP, cache=c, dim=44, group=16, rotary=44) for c in GROUP_FORMATS),
    **one("ragged", "fp32", STEP, dtype="fp32", dim=7, lse=True),
}


@grid(GENERIC, "paged-d5 paged-uint3 ragged-fp32")
def test_generic(case, device):
    check(case, device)


@pytest.mark.sanitize
@pytest.mark.parametrize("mode", [1, 2])
def test_scores_output(mode, device):
    check(Case("dense", STEP, qk_output=mode, bias="bsk", sink="heads"), device)


@pytest.mark.parametrize("name", [name for name in GENERIC if "fp32" in name or "d5" in name])
def test_portable_cpu_path(name, monkeypatch):
    monkeypatch.setenv("ORTOPS_CPU_KERNELS", "portable")
    check(GENERIC[name], "cpu")
