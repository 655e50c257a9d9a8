"""Seeded draws from the whole feature space. ORTOPS_TEST_EXAMPLES sets the draws per test."""

import os

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from operators.cases import DTYPES, FLOAT8, GROUP_FORMATS, SCALED_CACHES, Case
from operators.checks import forward_mismatches, gradient_mismatches, verdict

EXAMPLES = int(os.environ.get("ORTOPS_TEST_EXAMPLES", "50"))
HEAD_SIZES = (16, 4, 6, 8, 24, 32, 35, 64, 64, 80, 96, 128, 128, 192, 256, 512, 1024)


class Draws:
    """The first option of each draw is the plain one, which is what Hypothesis shrinks to."""

    def __init__(self, draw):
        self.draw = draw

    def pick(self, *options):
        return self.draw(st.sampled_from(options))

    def rarely(self, *options, plain=None):
        plain = type(options[0])() if plain is None else plain
        return self.pick(*options) if self.pick(False, False, True) else plain

    def between(self, low, high):
        return self.draw(st.integers(low, high))

    def head_size(self):
        return self.pick(*HEAD_SIZES)

    def lengths(self):
        most_new, most_cached = self.pick((3, 40), (1, 300), (20, 70), (70, 20))
        count = self.pick(1, 2, 4)
        return [(self.between(0, most_cached), self.between(0, most_new)) for _ in range(count)]


class PromptDraws(Draws):
    """Steps that reach the prompt kernels, which the others seldom do."""

    def head_size(self):
        return self.pick(64, 128, 8, 80, 256)

    def lengths(self):
        count = self.pick(2, 1, 3)
        return [(self.between(0, 200), self.pick(130, 161, 129, 200, 3)) for _ in range(count)]


def attention(d, layout, dtype):
    """Shapes, mask and scores: what every operator has."""
    dim = d.head_size()
    kv_heads = d.pick(1, 2, 3) if dim <= 128 else 1
    lengths = d.lengths()
    causal = d.pick(True, True, False)
    return Case(
        layout,
        ((lengths[0][0], max(lengths[0][1], 1)), *lengths[1:]),
        dtype=dtype,
        heads=(kv_heads * d.pick(1, 2, 4, 7), kv_heads),
        dim=dim,
        v_dim=d.rarely(8, 30, 64, 128),
        causal=causal,
        window=d.rarely(1, 2, 16, 33, plain=-1),
        right_window=-1 if causal else d.pick(-1, 0, 1, 17),
        scale=d.rarely(0.03125),
        softcap=d.rarely(1.0, 30.0),
        output_scale=d.rarely(0.75, -2.0, plain=1.0),
        lse=d.pick(False, True),
        poison=d.pick(False, True),
        seed=d.between(0, 999),
    )


def block_features(d, case):
    """What the two main operators do around the attention."""
    case = case.but(
        sink=d.rarely("heads"),
        norm=d.rarely("qk", "q", "k"),
        spans=d.rarely(True),
        tight=d.pick(False, True),
        batch_invariant=d.rarely(True),
    )
    if case.norm:
        case = case.but(norm_shift=d.pick(0.0, 1.0))
    if not case.v_dim:
        case = case.but(packed=d.rarely(True), gate=d.rarely(True))
    if d.pick(False, True):
        case = case.but(
            rotary=2 * d.pick(case.dim // 2, case.dim // 4, d.between(1, case.dim // 2)),
            interleaved=d.rarely(True),
            position_ids=d.rarely(True),
            mrope=d.rarely("sections", "interleaved"),
        )
    return case


def scaled_cache(d, case, *formats):
    whole_bytes = case.dim % 2 == case.value_dim % 2 == 0
    cache = d.rarely(*(name for name in formats if name != "int4" or whole_bytes))
    return case.but(cache=cache, per_channel=d.pick("", "kv", "k", "v") if cache else "")


def grouped_cache(d, case):
    return case.but(
        cache=d.pick(*GROUP_FORMATS, "uint4", "uint8"),
        group=d.pick(32, 1, 5, 16, 64, 2000),
        params=d.pick("fp16", "fp32"),
    )


def shard(d, case):
    """Queries anywhere before, in or after the keys."""
    keys = tuple(past for past, _ in case.lengths)
    lengths = tuple((d.between(-n - 2, t + 40), n) for t, n in case.lengths)
    return case.but(keys=keys, lengths=lengths)


def paging(d, case):
    return case.but(block=d.pick(16, 1, 3, 48, 64, 256), unmapped=d.rarely(True))


def dense(d, dtype):
    case = scaled_cache(d, block_features(d, attention(d, "dense", dtype)), *SCALED_CACHES)
    case = case.but(
        sink=case.sink or d.rarely("smooth", "both"),
        key_mask=d.rarely("left", "holes"),
        bias=d.rarely("bnsk", "sk", "nk", "bk", "nsk", "bsk"),
        qk_output=d.rarely(1, 2),
        buffers=d.pick("in_place", "separate", "growing"),
    )
    width = int(case.counts.max())
    phase = d.pick("query_seqlens", "query_seqlens", "first prompt", "later")
    if phase == "first prompt":
        case = case.but(lengths=tuple((0, max(n, 1)) for _, n in case.lengths))
        if case.cache != "fp8":  # only a past can say that the codes are fp8
            case = case.but(buffers=d.pick(case.buffers, "no_past"))
    elif phase == "later":
        case = case.but(lengths=tuple((past, width) for past, _ in case.lengths))
    case = case.but(query_seqlens=phase == "query_seqlens")

    if case.buffers in ("growing", "no_past"):
        return case
    form = d.pick("plain", "plain", "window", "shared", "no present")
    if form == "window" and case.window > 0:
        return case.but(window_rows=case.window + d.pick(0, 1, 9))
    if form == "shared" and not case.packed:
        return case.but(shared_kv=True, buffers=d.pick(case.buffers, "no_present"))
    return case.but(buffers="no_present", exact=True) if form == "no present" else case


def paged(d, dtype):
    case = paging(d, block_features(d, attention(d, "paged", dtype)))
    case = case.but(buffers=d.pick("in_place", "separate"), slot_mapping=d.rarely("natural", "odd"))
    if case.rotary:
        case = case.but(rotary_offset=(case.dim - case.rotary) // 8 * 8 * d.pick(0, 1))
    return grouped_cache(d, case) if d.rarely(True) else scaled_cache(d, case, *SCALED_CACHES)


def grouped(d, dtype):
    case = grouped_cache(d, paged(d, dtype).but(per_channel=""))
    return case.but(v_group=d.rarely(("uint4", 32), ("uint5", 7), ("float8e5m2", 64)))


def latent(d, dtype):
    case = paging(d, attention(d, "paged", dtype))
    dim, v_dim = d.pick((24, 16), (64, 64), (96, 64), (576, 512), (576, 512))
    case = case.but(latent=True, dim=dim, v_dim=v_dim, heads=(d.pick(1, 5, 16), 1))
    if dim > v_dim:
        case = case.but(rotary=dim - v_dim, rotary_offset=v_dim, rope_cache=d.pick(False, True))
    case = case.but(buffers=d.pick("in_place", "separate"), slot_mapping=d.rarely("odd"))
    if d.rarely(True):
        return grouped_cache(d, case)
    case = scaled_cache(d, case, "int8", "fp8")
    return case.but(per_channel="" if case.rope_cache else case.per_channel)


def read_only(d, dtype):
    case = paging(d, block_features(d, attention(d, "paged", dtype)))
    case = case.but(read_only=True, packed=False, norm=case.norm.replace("k", ""))
    if d.pick(False, True):
        case = shard(d, case).but(position_ids=bool(case.rotary))
    if d.rarely(True):
        return grouped_cache(d, case.but(v_dim=0))
    return scaled_cache(d, case, *SCALED_CACHES)


def float8(d, dtype):
    case = paging(d, attention(d, "paged", dtype)).but(read_only=True, float8=d.pick(*FLOAT8))
    return shard(d, case) if d.rarely(True) else case


def ragged(d, dtype):
    case = attention(d, "ragged", dtype)
    return shard(d, case) if d.pick(False, True) else case


def backward(d, dtype):
    case = paging(d, attention(d, "paged", dtype)).but(read_only=True, lse=False)
    case = case.but(shared_blocks=d.rarely(True))
    return shard(d, case) if d.rarely(True) else case


@st.composite
def cases(draw, family, dtype, draws):
    return family(draws(draw), dtype)


FAMILIES = [
    pytest.param(family, dtype, id=f"{family.__name__}-{dtype}")
    for family in (dense, paged, grouped, latent, read_only, float8, ragged, backward)
    for dtype in (["bf16"] if family is float8 else DTYPES)
]


@pytest.mark.parametrize(("family", "dtype"), FAMILIES)
def test_matches_the_reference(family, dtype, device):
    check_draws(family, dtype, device, Draws)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("family", [dense, paged, grouped, read_only, ragged])
def test_prompts_match_the_reference(family, dtype, gpu):
    check_draws(family, dtype, gpu, PromptDraws)


def check_draws(family, dtype, device, draws):
    find = gradient_mismatches if family is backward else forward_mismatches
    failures = []

    @seed(f"{family.__name__} {dtype}")
    @settings(
        max_examples=EXAMPLES if family in (dense, paged) else EXAMPLES // 2,
        phases=[Phase.generate, Phase.shrink],
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(cases(family, dtype, draws))
    def explore(case):
        line = verdict(case, device, find)
        # GPU time is dear: there, list the failures instead of shrinking the first.
        assert line is None or device == "cuda", line
        failures.extend([line] * bool(line))

    explore()
    if failures:
        shortest = sorted(failures, key=lambda line: len(line.rpartition("|")[2]))[:2]
        pytest.fail("\n".join([*shortest, f"{len(failures)} cases failed"]), pytrace=False)
