"""A context attended in parts and merged equals the whole."""

import runpy
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from operators.builders import build, merge_node, offsets
from operators.cases import DTYPES, Case
from operators.checks import check_results, mismatch, tolerance

DECODE = ((500, 1), (20, 3), (130, 1))
PREFILL = ((200, 140), (0, 30))
# Sequences end in different shards, and the second shard is empty for all.
EDGES = (0, 96, 96, 256, 512)


def shard(case, node, start, end):
    lengths = np.clip(case.totals, start, end) - start
    if case.layout == "paged":
        table = node.inputs["block_table"][:, start // case.block :]
        return node.with_inputs(
            block_table=table, kv_seqlens=lengths, past_seqlens=case.pasts - start
        )
    firsts = offsets(case.totals)[:-1] + start
    rows = np.concatenate([np.arange(first, first + n) for first, n in zip(firsts, lengths)])
    return node.with_inputs(
        key=node.inputs["key"][rows],
        value=node.inputs["value"][rows],
        cumulative_key_length=offsets(lengths),
        query_starts=case.pasts - start,
    )


CASES = {
    "decode": Case("paged", DECODE, read_only=True),
    "decode-window": Case("paged", DECODE, "fp16", read_only=True, window=100),
    "decode-sink": Case("paged", DECODE, read_only=True, sink="heads", cache="int8"),
    "prefill-window": Case("paged", PREFILL, read_only=True, window=70, softcap=5.0),
    "generic": Case("paged", PREFILL, "fp32", read_only=True, window=70),
    "ragged": Case("ragged", PREFILL, "fp16"),
    "ragged-band": Case("ragged", DECODE, causal=False, window=300, right_window=1),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_merged_shards_equal_the_whole(case, device):
    case = case.but(lse=True)
    node, merged = build(case), None
    for start, end in pairwise(EDGES):
        part = shard(case, node, start, end)
        # The sink goes to exactly one shard.
        results = (part.with_inputs(head_sink=None) if start else part).run(device)
        merged = merge_node(merged, results).run(device) if merged else results
    check_results(case, node, merged)


@pytest.mark.parametrize(
    "dtype", ["fp32", "fp16", pytest.param("bf16", marks=pytest.mark.sanitize)]
)
@pytest.mark.parametrize(("lead", "size"), [((37,), 128), ((2, 5), 7), ((0,), 64)])
def test_merge_with_empty_and_distant_parts(lead, size, dtype, device):
    rng, dtype, parts = np.random.default_rng(0), DTYPES[dtype], []
    for _ in "ab":
        lse = rng.choice([-np.inf, -300, 0, 0, 300], (*lead, 3)) + rng.standard_normal((*lead, 3))
        output = np.where(np.isinf(lse)[..., None], np.nan, rng.standard_normal((*lead, 3, size)))
        output = output.reshape(*lead, 3 * size).astype(dtype)
        parts.append({"output": output, "lse": lse.astype(np.float32)})
    node = merge_node(*parts)
    exact = node.reference()
    for name, got in node.run(device).items():
        limit = tolerance(exact[name], exact[name], got.dtype)
        assert mismatch(name, got, exact[name], limit, " ".join("abc"[: got.ndim])) is None


def test_the_example_merges_to_the_whole(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "shard_and_merge.py"))
    assert float(capsys.readouterr().out.split()[-1]) < 1e-6
