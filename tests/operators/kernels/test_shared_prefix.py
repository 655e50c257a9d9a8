"""Decoding sequences whose block tables begin alike."""

import numpy as np

from operators.builders import build
from operators.cases import Case
from operators.checks import check, check_results
from operators.kernels.grids import (
    GATED,
    grid,
)
from operators.nodes import Binding


def sharing(name, prefixes, queries=(1,), **features):
    """Each sequence has one of `prefixes`, as (label, keys), and then some keys of its own."""
    lengths = tuple(
        (keys + 37 * b % 90, queries[b % len(queries)]) for b, (_, keys) in enumerate(prefixes)
    )
    # The search runs only where the table has room for long sequences.
    shape = {"heads": (16, 8), "dim": 128, "table_keys": 1 << 16}
    return {name: Case("paged", lengths, prefixes=tuple(prefixes), **shape | features)}


ONE = [("a", 1024)] * 10
SEVERAL = [("a", 2064), ("b", 528), ("c", 300), ("a", 2064), ("d", 0), ("b", 528)] * 3
# Sequences that part at several depths.
NESTED = [("a", keys) for keys in (4096, 4096, 4096, 3000, 2048, 1040, 600, 16, 4096, 2048)]

SHARED = {
    **sharing("one", ONE),
    **sharing("several", SEVERAL, rotary=128, norm="qk", lse=True),
    **sharing("nested", NESTED, flat=True),
    **sharing("none", [(b, 300) for b in range(8)]),
    **sharing("speculative", SEVERAL, (4, 1, 8, 0, 2), rotary=64, dtype="fp16"),
    **sharing("beside-a-prompt", ONE * 2, (*[1] * 19, 70), rotary=32, **GATED),
    **sharing("sink", ONE, sink="heads", softcap=5.0, output_scale=0.5),
    **sharing("window", ONE, window=700, poison=True),
    **sharing("unmapped", ONE, unmapped=True, read_only=True),
    **sharing("two-tiles", [("a", 512)] * 40, heads=(28, 4), block=256),
    **sharing("d64", [("a", 2048)] * 10, dim=64, block=48),
    **sharing("d256", ONE, dim=256, heads=(8, 4), rotary=64, position_ids=True),
    **sharing("d512", ONE, dim=512, heads=(4, 2)),
    **sharing("int8", ONE, cache="int8"),
}

SHARED_GRID = grid(SHARED, "speculative")


@SHARED_GRID
def test_shared_prefix(case, gpu):
    check(case, gpu)


@SHARED_GRID
def test_shared_prefix_on_a_small_gpu(case, small_gpu):
    check(case, small_gpu)


def test_a_common_block_proves_nothing_about_earlier_ones(gpu):
    case = SHARED["one"].but(prefixes=tuple(ONE * 2), lengths=((1030, 1),) * 20)
    node = build(case)
    table = node.inputs["block_table"]
    table[0, 40], table[5, 3], table[6, 62] = table[1, 7:10]
    check_results(case, node, node.run(gpu))


def test_a_graph_follows_the_table(gpu):
    """Captured while sequences share, and replayed when they do so differently or not at all."""
    case = SHARED["one"].but(read_only=True)
    node = build(case)
    binding = Binding(node, node.session(gpu, enable_cuda_graph=1), gpu)
    table = node.inputs["block_table"]
    for shifts in (np.zeros(10, int), np.arange(10), np.arange(10) // 9):
        changed = table.copy()
        changed[:, :64] = [np.roll(table[0, :64], shift) for shift in shifts]
        binding.write(block_table=changed)
        check_results(case, node.with_inputs(block_table=changed), binding.run())
