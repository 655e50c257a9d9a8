"""PagedAttentionGrad."""

import pytest

from operators.cases import Case, prompts
from operators.checks import check, gradient_mismatches
from operators.kernels.grids import (
    CHUNK,
    CHUNKS,
    CONTEXTS,
    STEP,
    each,
    grid,
)


def backward(name, lengths, **features):
    return {name: Case("paged", lengths, read_only=True, **features)}


BACKWARD = {
    **backward("one-tile", prompts(16), heads=(1, 1)),
    **each(backward(f"d{d}", CHUNK, dim=d, heads=(2, 1)) for d in (64, 80, 128, 256)),
    **backward("fp16", CHUNKS, dtype="fp16", heads=(2, 1)),
    **backward("d192-128", STEP, dim=192, v_dim=128),
    **backward("g7", STEP, heads=(14, 2), block=48),
    **backward("decodes", CONTEXTS, block=1),
    **backward("window-nan", CHUNK, window=100, poison=True),
    **backward("softcap", CHUNK, softcap=3.0, scale=0.2, output_scale=0.5),
    **backward("band", CHUNK, causal=False, window=90, right_window=40),
    **backward("shared-blocks", ((64, 70), (64, 33), (100, 1)), shared_blocks=True, block=64),
    **backward("unmapped-nan", STEP, unmapped=True, poison=True),
    **backward("shard", ((-40, 100), (500, 20), (3, 5)), keys=(90, 130, 0)),
    **backward("fp32", STEP, dtype="fp32", window=50, softcap=3.0),
    **backward("d20", STEP, dim=20, dtype="fp16"),
    **backward("d512", STEP, dim=512, heads=(2, 1)),
}

BACKWARD_GRID = grid(BACKWARD, "shared-blocks unmapped-nan fp32")


@BACKWARD_GRID
def test_backward(case, device):
    check(case, device, gradient_mismatches)


@BACKWARD_GRID
def test_backward_on_a_small_gpu(case, small_gpu):
    check(case, small_gpu, gradient_mismatches)


@pytest.mark.parametrize("name", ["fp16", "d20", "fp32"])
def test_portable_cpu_path_backward(name, monkeypatch):
    monkeypatch.setenv("ORTOPS_CPU_KERNELS", "portable")
    check(BACKWARD[name], "cpu", gradient_mismatches)
