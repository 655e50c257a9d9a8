"""The comparison itself: it must notice a small fault, and say where it is."""

import numpy as np
import pytest

from operators.builders import build
from operators.cases import Case, decodes
from operators.checks import mismatches

STEP = ((300, 1), (20, 40))


def results_of(node):
    exact = node.reference()
    return {name: exact[name].astype(dtype) for name, (_, dtype) in node.outputs.items()}


@pytest.mark.parametrize(
    ("features", "wrong"),
    [
        ({"window": 100}, {"is_causal": 0, "right_window_size": 1}),
        ({"window": 20}, {"local_window_size": 21}),
        ({"softcap": 8.0}, {"softcap": 0.0}),
        ({"scale": 0.125}, {"scale": 0.13}),
        ({"norm": "q"}, {"qk_norm_epsilon": 0.0, "qk_norm_shift": 0.05}),
        ({"rotary": 8, "cache": "uint4"}, {"rotary_interleaved": 1}),
        ({"lengths": decodes(3000), "window": 2900, "flat": True}, {"local_window_size": 2901}),
    ],
)
def test_a_slightly_different_attention_fails(features, wrong):
    case = Case("paged", **{"lengths": STEP} | features)
    node = build(case)
    assert not mismatches(case, node, results_of(node))
    assert mismatches(case, node, results_of(node.with_attributes(**wrong)))


@pytest.mark.parametrize("cache", ["", "int8", "fp8"])
def test_one_stray_bit_in_a_cache_fails(cache):
    case = Case("dense", STEP, cache=cache, rotary=64)
    node = build(case)
    for row in (3, 100):  # an old row, and an unused one
        results = results_of(node)
        results["present_key"].view(np.uint8)[1, 0, row, 0] ^= 1
        assert f"seq 1 row {row} head 0 ch 0;" in mismatches(case, node, results)[0]


def test_the_message_locates_a_nan():
    case = Case("paged", STEP)
    node = build(case)
    results = results_of(node)
    results["output"][5:9, 64 + 8 : 64 + 16] = np.nan
    (message,) = mismatches(case, node, results)
    assert message.startswith("output 32/10496 wrong, 32 NaN: seq 1 tok 4-7 head 1 ch 8-15;")
