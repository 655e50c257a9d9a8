"""Q, K and V of SmolLM2 on real text, which have the outliers and sinks that noise lacks."""

from pathlib import Path

import numpy as np
import pytest

from operators.builders import build
from operators.cases import DTYPES, Case
from operators.checks import check_results
from operators.nodes import CACHES, Binding

TOKENS = 96


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("layout", "cache"), [("dense", ""), ("paged", ""), ("paged", "uint8")])
def test_prompt_then_decode(layout, cache, dtype, device):
    captured = np.load(Path(__file__).parent / "data" / "smollm2.npz")
    angles = np.arange(128)[:, None] * captured["theta"] ** (-np.arange(32) / 32)
    tables = {"cos_cache": np.cos(angles), "sin_cache": np.sin(angles)}
    whole = Case(layout, ((0, TOKENS),), dtype, heads=(9, 3), rotary=64, cache=cache, lse=True)
    node = build(whole).with_inputs(**{k: x.astype(DTYPES[dtype]) for k, x in tables.items()})
    session = node.session(device)
    for past, count in ((0, 90), (90, 4), (94, 1), (95, 1)):
        case = whole.but(lengths=((past, count),))
        shaped = build(case)  # for the lengths, and the shapes of a step this long
        changes = {k: x for k, x in shaped.inputs.items() if "seqlens" in k or "cumulative" in k}
        for name in ("query", "key", "value"):
            rows = captured[name][past : past + count].astype(DTYPES[dtype])
            changes[name] = rows.reshape(shaped.inputs[name].shape)
        node = node.with_inputs(**changes)
        node = node.with_outputs(output=shaped.outputs["output"], lse=shaped.outputs["lse"])
        results = Binding(node, session, device).run()
        check_results(case, node, results)
        node = node.with_inputs(**{CACHES[k]: x for k, x in results.items() if k in CACHES})
