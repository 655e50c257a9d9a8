"""`fp8_compute`: a kernel may err as much as the rounding that the reference states."""

import numpy as np
import pytest

from operators.builders import build
from operators.cases import Case, decodes, prompts
from operators.checks import assert_same_bits, check, exact_reference, wide
from operators.nodes import ints
from ortops._runtime.device import find_gpu

PROMPT = Case("paged", prompts(300), cache="fp8", dim=128, fp8_compute=True)
MIXED = PROMPT.but(lengths=((0, 131), *decodes(1, 200), (260, 70), (5, 0), (90, 3), (129, 128)))
READ_ONLY = PROMPT.but(read_only=True)
FLOAT8 = READ_ONLY.but(cache="", float8="e4m3")

QUICK = [MIXED.but(rotary=128, lse=True), MIXED.but(dim=256, per_channel="kv"), FLOAT8]
CASES = [
    *(PROMPT.but(dim=dim, dtype=t) for dim in (64, 128, 256) for t in ("fp16", "bf16")),
    PROMPT.but(dim=80, per_channel="kv"),
    PROMPT.but(dim=192, v_dim=128, per_channel="v"),
    PROMPT.but(heads=(14, 2), block=256, tight=True),
    PROMPT.but(lengths=prompts(130) * 18, heads=(4, 4), dim=64),  # more work tiles than SMs
    PROMPT.but(scale=-0.1, output_scale=0.5),
    PROMPT.but(causal=False, right_window=20, window=50),
    MIXED.but(flat=True),
    MIXED.but(window=100, poison=True, flat=True),
    MIXED.but(window=100, poison=True, dim=256),
    MIXED.but(unmapped=True, poison=True, block=7),
    MIXED.but(softcap=5.0, sink="heads", spans=True, lse=True),
    MIXED.but(gate=True, norm="qk", rotary=64, mrope="interleaved", per_channel="k"),
    MIXED.but(batch_invariant=True, packed=True),
    FLOAT8.but(lengths=MIXED.lengths),
    FLOAT8.but(dim=64),
    FLOAT8.but(dim=256),
    FLOAT8.but(per_channel="kv"),
]


@pytest.mark.parametrize(
    "case", [*(pytest.param(x, marks=pytest.mark.sanitize) for x in QUICK), *CASES], ids=repr
)
def test_no_element_errs_beyond_the_stated_rounding(case, device):
    check(case, device)


@pytest.mark.parametrize(
    "case", [READ_ONLY, READ_ONLY.but(dim=256, per_channel="kv", rotary=64), FLOAT8], ids=repr
)
def test_hopper_errs_about_as_much_as_the_reference_says(case, gpu, monkeypatch):
    if find_gpu().capability != (9, 0):
        pytest.skip("only Hopper rounds")
    for setting in ("ORTOPS_FORCE_SM80", "ORTOPS_SHARED_MEMORY_KB"):
        monkeypatch.delenv(setting, raising=False)
    node = build(case)
    exact = wide(exact_reference(node)["output"])
    got, stated = (
        np.linalg.norm(wide(results["output"]) - exact)
        for results in (node.run(gpu), node.reference())
    )
    assert 0.6 < got / stated < 1.25


@pytest.mark.parametrize(
    "case",
    [
        PROMPT.but(lengths=decodes(300, 17)),
        PROMPT.but(cache=""),
        PROMPT.but(cache="int8"),
        PROMPT.but(cache="float8e4m3fn"),  # in groups
        FLOAT8.but(float8="e5m2"),
    ],
    ids=repr,
)
def test_decodes_and_other_caches_are_not_rounded(case, device):
    node, plain = build(case), build(case.but(fp8_compute=False))
    assert_same_bits(node.run(device), plain.run(device))
    assert_same_bits(node.reference(), plain.reference())


def test_other_devices_compute_as_without_it(device, monkeypatch):
    monkeypatch.setenv("ORTOPS_FORCE_SM80", "1")
    assert_same_bits(build(MIXED).run(device), build(MIXED.but(fp8_compute=False)).run(device))


def test_the_reference_rounds_the_query_and_the_probabilities():
    node = build(READ_ONLY.but(lengths=prompts(2), heads=(1, 1), dim=2, scale=1 / 128))
    rows = np.eye(2).reshape(1, 2, 1, 2).astype(node.inputs["key_cache"].dtype)
    node = node.with_inputs(
        query=np.float32([[0, 0], [7, 9.375]]),
        key_cache=rows,
        value_cache=rows,
        block_table=ints([[0]]),
        k_scale=np.float32([64, 32]),
        v_scale=np.float32([1]),
    )
    # With K's scales the query is (448, 300), and 300 rounds to 288. The lesser key then weighs
    # 256 * exp(-160 / 128) = 73.3, which rounds to 72 in the numerator alone.
    expected = np.array([256, 72]) / (256 + 256 * np.exp(-160 / 128))
    np.testing.assert_allclose(node.reference()["output"][1], expected)
