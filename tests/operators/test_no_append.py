"""GroupQueryAttention on keys that it reads where they lie: encoders and cross-attention."""

import numpy as np
import pytest

from operators.builders import build
from operators.cases import Case, prompts
from operators.checks import check, check_results

ENCODER = Case("dense", prompts(197, 197, 60), buffers="none", causal=False, query_seqlens=False)
CROSS = Case("dense", prompts(150, 150, 150), keys=(77, 300, 0), causal=False, query_seqlens=False)
STEP = CROSS.but(lengths=prompts(1, 1, 1))

CASES = {
    "encoder": ENCODER,
    "encoder-packed": ENCODER.but(packed=True, heads=(3, 3), dim=32, poison=True),
    "encoder-mask": ENCODER.but(key_mask="holes", poison=True, dtype="fp16", dim=80),
    "encoder-bias": ENCODER.but(bias="nsk", heads=(3, 3)),
    "encoder-aligned-bias": ENCODER.but(lengths=prompts(392, 200), bias="bnsk", dim=128),
    "encoder-fp32": ENCODER.but(dtype="fp32", norm="q", gate=True),
    "encoder-many": ENCODER.but(lengths=prompts(*[128] * 40), heads=(12, 12), dim=32),
    "encoder-rotary": ENCODER.but(rotary=32),
    "causal": ENCODER.but(causal=True, query_seqlens=True, padding=5, v_dim=32),
    **{
        f"{source}-{name}": case.but(cross=source)
        for source in ("inputs", "past")
        for name, case in {
            "cross": CROSS.but(poison=True, lse=True),
            "cross-fp32": CROSS.but(dtype="fp32", v_dim=32, key_mask="holes", bias="nsk"),
            "step": STEP.but(key_mask="holes", poison=True, tight=True),
            "scores": STEP.but(qk_output=2, dtype="fp32"),
            "top-left": CROSS.but(causal=True, rotary=32),
            "bottom-right": CROSS.but(causal=True, lengths=((-73, 150), (150, 150), (-150, 150))),
            "window": CROSS.but(
                lengths=((9, 140), (200, 3), (0, 0)), query_seqlens=True, window=40
            ),
        }.items()
    },
    "past-int8": CROSS.but(cross="past", cache="int8"),
    "past-int4": STEP.but(cross="past", cache="int4"),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_matches_the_reference(case, device):
    check(case, device)


@pytest.mark.parametrize("dim", [1, 3, 64])
@pytest.mark.parametrize("cross", ["", "inputs", "past"])
def test_without_lengths_every_key_counts(cross, dim, device):
    case = CROSS.but(cross=cross, keys=(77,) * 3) if cross else ENCODER.but(lengths=prompts(90, 90))
    case = case.but(dim=dim, tight=True, key_mask="holes", packed=not cross)
    node = build(case)
    starts = np.int32([0]) if cross else None
    bare = node.with_inputs(seqlens_k=None, total_sequence_length=None, query_starts=starts)
    check_results(case, node, bare.run(device))
    np.testing.assert_array_equal(bare.reference()["output"], node.reference()["output"])


def test_more_queries_than_keys_each_get_the_mean_of_the_values(device):
    node = build(
        Case("dense", prompts(5), "fp32", keys=(2,), cross="inputs", causal=False, flat=True)
    )
    values = node.inputs["value"][0, :2].reshape(2, 2, 64).mean(axis=0).repeat(2, axis=0)
    output = node.run(device)["output"]
    np.testing.assert_allclose(output[0], np.tile(values.ravel(), (5, 1)), atol=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": None, "value": None}, "either 'key' and 'value' or a past"),
        ({"k_norm_weight": np.ones(64, np.float32)}, "k_norm_weight.*read-only"),
        ({"total_sequence_length": np.int32(999)}, "at most the 303 tokens of 'key'"),
        ({"query_starts": np.int32([0, 0])}, "query_starts"),
    ],
)
def test_bad_read_only_nodes_are_refused(change, message, device):
    node = build(STEP.but(cross="inputs", dtype="fp32")).with_inputs(**change)
    with pytest.raises(Exception, match=message):
        node.run(device)
