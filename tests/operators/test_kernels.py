"""Directed shapes that reach each CUDA kernel with several tiles and splits of the keys."""

import pytest

from operators.cases import GROUP_FORMATS, Case, decodes, prompts
from operators.checks import check, gradient_mismatches


def grid(cases, sanitize):
    """Parameters from named cases; those named in `sanitize` also run under the sanitizers."""
    marked = set(sanitize.split())
    assert marked <= set(cases), marked - set(cases)
    params = [
        pytest.param(case, id=name, marks=[pytest.mark.sanitize] * (name in marked))
        for name, case in cases.items()
    ]
    return pytest.mark.parametrize("case", params)


def both(name, lengths, **features):
    return {f"{layout}-{name}": Case(layout, lengths, **features) for layout in ("dense", "paged")}


def one(layout, name, lengths, **features):
    return {f"{layout}-{name}": Case(layout, lengths, **features)}


def each(parts):
    return {name: case for part in parts for name, case in part.items()}


def scattered(count, longest):
    return decodes(*(1 + i * 2654435761 % longest for i in range(count)))


CONTEXTS = decodes(1, 17, 130, 1025)
VERIFY = ((0, 4), (61, 4), (700, 3), (300, 0), (254, 1))
PAIR = decodes(70, 531)


def partly_rotated(lengths):
    """Heads whose other channels lie before, after and around those that turn."""
    return each(
        one("paged", f"rest-{name}", lengths, heads=(2 * group, 2), norm="qk", **shape)
        for name, group, shape in (
            ("d16", 2, {"dim": 16}),
            ("d56", 4, {"dim": 56, "rotary": 16, "rotary_offset": 24}),
            ("d128", 2, {"dim": 128, "rotary": 48, "rotary_offset": 8, "cache": "uint4"}),
            ("d192-128", 2, {"dim": 192, "v_dim": 128, "rotary": 64, "rotary_offset": 128}),
            ("d200", 5, {"dim": 200, "rotary": 80, "rotary_offset": 72, "interleaved": True}),
            ("d256", 6, {"dim": 256, "rotary": 144, "dtype": "fp16"}),
            ("d256-g1", 1, {"dim": 256, "rotary": 240, "rotary_offset": 8}),
        )
    )


DECODE = {
    **both("one-key", decodes(1), heads=(1, 1)),
    **both("one-tile", decodes(13), dim=128),
    **both("short", decodes(200), heads=(8, 2), dim=128),
    **both("long", decodes(3001), heads=(8, 2), dim=128, rotary=128, tight=True, lse=True),
    **both("count", decodes(1, 63, 64, 65, 2999), flat=True),
    **both("count-window", VERIFY, flat=True, window=200),
    **each(both(f"d{d}", CONTEXTS, dim=d, dtype="fp16", rotary=d) for d in (64, 128, 256)),
    **each(both(f"d{d}", PAIR, dim=d, rotary=d) for d in (8, 40, 80, 96, 136, 192, 248)),
    **both("d192-128", PAIR, dim=192, v_dim=128),
    **both("d64-128", PAIR, v_dim=128),
    **each(both(f"g{g}", PAIR, heads=(2 * g, 2), rotary=64) for g in (1, 7, 16, 17)),
    **each(both(f"rows{4 * g}", VERIFY, heads=(g, 1), dim=128, rotary=128) for g in (4, 7, 16, 32)),
    **both("rows128-d256", ((500, 16),), heads=(8, 1), dim=256),
    **both("rows100-g1", ((0, 100), (333, 70)), heads=(2, 2), rotary=32),
    **both("batch300", scattered(300, 150), dim=32, rotary=32),
    **each(  # so many pieces that `prepare` appends
        one(layout, f"batch300-{cache}", scattered(300, 90), cache=cache, rotary=32, **rest)
        for layout, cache, rest in (
            ("dense", "int4", {}),
            ("paged", "uint4", {"group": 32, "norm": "qk", "mrope": "sections", "gate": True}),
        )
    ),
    **both("batch37", scattered(37, 700), heads=(8, 2), dim=32, tight=True),
    **one("paged", "one-long", (*scattered(70, 40), (2900, 1)), dim=128),
    **each(one("paged", f"block{b}", CONTEXTS, block=b, dim=128, rotary=128) for b in (1, 48, 256)),
    **both("partial-rotary", VERIFY, dim=128, rotary=32),
    **partly_rotated(VERIFY),
    **both("interleaved", VERIFY, dim=128, rotary=64, interleaved=True, packed=True),
    **both("odd-rotary", VERIFY, rotary=22, position_ids=True),
    **both("window", VERIFY, window=100, rotary=64),
    **both("softcap", PAIR, dim=256, softcap=3.0, scale=0.1),
    **both("sink", CONTEXTS, sink="heads", lse=True),
    **both("norm", VERIFY, dim=128, norm="qk", rotary=128),
    **both(
        "qwen", PAIR, dim=256, gate=True, norm="qk", norm_shift=1.0, rotary=64, mrope="sections"
    ),
    **both("non-causal", VERIFY, causal=False, right_window=1, output_scale=0.5),
    **both("spans", VERIFY, spans=True, window=64),
    **both("nan", VERIFY, dim=128, window=90, poison=True, rotary=128),
    **both("invariant", CONTEXTS, batch_invariant=True, sink="heads"),
    **both("separate", VERIFY, buffers="separate", rotary=64),
    **one("dense", "phase", CONTEXTS, query_seqlens=False, rotary=64, dim=128),
    **one("dense", "growing", PAIR, query_seqlens=False, rotary=64, buffers="growing"),
    **one("dense", "left-padding", CONTEXTS, key_mask="left", rotary=64),
    **one("dense", "holes-nan", VERIFY, key_mask="holes", poison=True, lse=True),
    **one("dense", "bias", VERIFY, bias="bnsk", softcap=5.0, sink="smooth"),
    **one("dense", "shared-kv", VERIFY, shared_kv=True, rotary=64, norm="q"),
    **one("paged", "read-only", VERIFY, read_only=True, rotary=64, norm="q", position_ids=True),
    **one("dense", "window-cache", VERIFY, window=100, window_rows=128, rotary=64),
    **one("paged", "unmapped-nan", CONTEXTS, unmapped=True, poison=True, lse=True),
    **one("paged", "slots", VERIFY, slot_mapping="odd", rotary=32, rotary_offset=32),
    **one(
        "paged", "shard", ((900, 1), (-2, 4), (5, 2)), keys=(600, 90, 0), read_only=True, lse=True
    ),
    **one("paged", "float8", PAIR, read_only=True, float8="e4m3", dim=128),
    **one("ragged", "plain", VERIFY, lse=True),
    **each(
        both(f"{cache}-d{d}", PAIR, cache=cache, dim=d, rotary=d, dtype=dtype)
        for cache in ("int8", "fp8", "int4")
        for d, dtype in ((64, "fp16"), (128, "bf16"), (256, "fp16"), (96, "bf16"))
    ),
    **each(
        both(f"{cache}-channels-nan", VERIFY, cache=cache, dim=128, per_channel="kv", poison=True)
        for cache in ("int8", "fp8", "int4")
    ),
    **one("paged", "int4-long", decodes(2500), cache="int4", dim=128, heads=(8, 2), dtype="fp16"),
    **one("paged", "int8-d40", PAIR, cache="int8", dim=40, per_channel="k"),
    **each(
        one("paged", f"{cache}-d{d}-g{g}", lengths, cache=cache, dim=d, group=g, rotary=d, **rest)
        for cache in ("uint4", "uint8")
        for d, g, lengths, rest in (
            (128, 32, CONTEXTS, {}),
            (128, 128, VERIFY, {"dtype": "fp16", "params": "fp32"}),
            (64, 32, PAIR, {"poison": True, "block": 48}),
            (256, 64, PAIR, {"dtype": "fp16", "heads": (16, 2)}),
            (96, 64, PAIR, {}),
            (128, 48, PAIR, {}),
            (224, 40, VERIFY, {}),
            (256, 56, PAIR, {"interleaved": True}),
            (96, 32, PAIR, {"params": "fp32", "poison": True}),
            (256, 32, PAIR, {"params": "fp32", "heads": (4, 1)}),
        )
    ),
    **one("paged", "uint8-uint4", PAIR, cache="uint8", group=64, v_group=("uint4", 32), dim=128),
}

PROMPT = prompts(333)
CHUNKS = ((0, 130), (517, 201), (100, 0), (45, 259))
CHUNK = ((301, 197),)
MIXED = ((700, 1), (0, 300), (33, 1), (1200, 4), (150, 141), (0, 1), (9, 0), (400, 40))
BLOCK = {"gate": True, "norm": "qk", "mrope": "interleaved"}
LEAN = {"rotary": 64, "window": 300, "poison": True, **BLOCK}
IDS = {"rotary": 32, "position_ids": True}

PREFILL = {
    **each(both(f"d{d}", PROMPT, dim=d, heads=(2, 1)) for d in (64, 128, 256)),
    **both("whole-tiles", prompts(256), dim=128, dtype="fp16"),
    **both("long", prompts(700), dim=128, heads=(2, 1), rotary=128, lse=True, tight=True),
    **both("count", CHUNKS, flat=True, heads=(2, 1)),
    **both("count-window", CHUNK, flat=True, window=150, dim=128),
    **each(
        both(f"chunks-d{d}", CHUNKS, dim=d, heads=(2, 1), rotary=d, dtype="fp16")
        for d in (64, 80, 128, 256)
    ),
    **both("d192-128", CHUNK, dim=192, v_dim=128, heads=(2, 2), rotary=64),
    **each(one("dense", f"d{d}", CHUNK, dim=d) for d in (8, 96, 160)),
    **both("g1", PROMPT, heads=(3, 3), dim=128),
    **both("g7", ((70, 131),), heads=(14, 2), dim=128, rotary=128),
    **both("long-past", ((2500, 140),), heads=(2, 1), dim=128),
    **both("many-tiles", prompts(*[130, 257, 141] * 3), heads=(16, 8), dim=16, dtype="fp16"),
    **one("paged", "many-tiles-d128", prompts(*[130] * 10), heads=(8, 8), dim=128),
    **one(  # six items for each block of an H100
        "paged",
        "many-rounds",
        prompts(*[70, 33] * 20),
        heads=(32, 8),
        dim=72,
        rotary=64,
        **BLOCK,
    ),
    **each(  # a block's gates are of full and nearly empty tiles in turn
        one("paged", f"many-gates-g7{name}", lengths, heads=(28, 4), dim=d, dtype="fp16", gate=True)
        for name, d, lengths in (
            ("", 128, prompts(*[19, 37, 55] * 12)),
            ("-d40", 40, prompts(*[28, 55] * 15)),
            ("-d136", 136, prompts(*[19, 37] * 15)),
        )
    ),
    **each(  # over one item for each block, with groups that the copy engine's boxes split up
        one("paged", f"boxes-g{g}-d{d}", lengths, heads=(2 * g, 2), dim=d, v_dim=v, gate=d == v)
        for g in (1, 3, 6, 12, 48, 64, 71, 160)
        for d, v in ((24, 24), (72, 72), (80, 16), (136, 136))
        for lengths in [prompts(*[650 // g + 1] * 20)]
    ),
    **each(  # wide heads borrow stages, after odd and even numbers of key tiles
        one("paged", f"borrowed-{name}", ((0, 70), (90, 40), (170, 33)) * 8, heads=(32, 8), **rest)
        for name, rest in (
            ("plain", {"dim": 200, "rotary": 32}),
            ("gated-nan", {"dim": 136, "gate": True, "window": 50, "poison": True}),
            ("d136-16", {"dim": 136, "v_dim": 16, "dtype": "fp16"}),
        )
    ),
    **each(  # the first sequence is no guide to a block's first tile
        one("paged", f"first-{name}-d{d}", (first, (30, 200)), dim=d, rotary=64, **BLOCK)
        for name, first in (("empty", (9, 0)), ("decode", (200, 1)))
        for d in (128, 256)
    ),
    **both("mixed", MIXED, heads=(4, 1), dim=128, rotary=128, lse=True),
    **one("paged", "mixed-b256", MIXED, block=256, dtype="fp16", tight=True, sink="heads"),
    **one("paged", "mixed-batch", (*scattered(150, 90), (20, 280)), rotary=64),
    **each(one("paged", f"block{b}", CHUNK, block=b, dim=128) for b in (1, 48, 64, 128, 256)),
    **both("interleaved", CHUNK, dim=128, rotary=64, interleaved=True, packed=True),
    **partly_rotated(CHUNK),
    **both("odd-rotary", CHUNK, rotary=22, position_ids=True),
    **both("ids-few-queries", ((300, 7),), heads=(32, 1), rotary=64, mrope="sections"),
    **both("ids-mixed", MIXED, heads=(4, 1), dim=128, rotary=32, mrope="interleaved"),
    **each(  # tokens that straddle the append's runs, and a group wider than a tile
        both(f"ids-{n}-{k}", lengths, heads=(n, k), dim=128, rotary=128, **BLOCK)
        for n, k, lengths in ((9, 3, CHUNK), (5, 5, CHUNK), (132, 1, ((40, 9),)))
    ),
    **each(  # the append's runs: of whole tokens, of split ones, and shorter than one
        one(
            "paged", f"ids-runs-{heads}", lengths, heads=(heads, heads), dim=128, rotary=96, **BLOCK
        )
        for heads, lengths in ((8, prompts(300)), (7, CHUNKS), (72, ((5, 70),)))
    ),
    **each(  # on an H100: the longest runs of one turn, and runs of two
        one("dense", f"ids-runs-{n}", prompts(*[n] * 17), heads=(8, 8), dim=72, rotary=32, **BLOCK)
        for n in (101, 110)
    ),
    **each(  # two turns that straddle tokens, of wide heads, and that quantize
        one("paged", f"ids-turns-{name}", prompts(*[n] * 19), rotary=32, **BLOCK, **rest)
        for name, n, rest in (
            ("7", 107, {"heads": (7, 7), "dim": 72}),
            ("d136", 100, {"heads": (4, 4), "dim": 136, "dtype": "fp16"}),
            ("int8", 100, {"heads": (8, 8), "dim": 96, "cache": "int8"}),
        )
    ),
    **one(  # on an H100, more angles in a run than finders
        "paged", "ids-rounds-2", prompts(*[70] * 40), heads=(5, 5), dim=136, **IDS
    ),
    **each(  # three turns, of which the last may be missing
        one(layout, f"ids-rounds-{name}", prompts(*[67] * 37), rotary=32, **BLOCK, **rest)
        for layout, name, rest in (
            ("dense", "3", {"heads": (7, 7), "dim": 136, "dtype": "fp16"}),
            ("paged", "int8", {"heads": (13, 13), "dim": 96, "cache": "int8"}),
        )
    ),
    **one(
        "paged", "ids-rounds-read-only", prompts(*[70] * 130), heads=(1, 1), read_only=True, **IDS
    ),
    **one(  # more tokens than one run for each block has findings for
        "paged", "ids-full-findings", prompts(*[70] * 130), heads=(1, 1), dim=136, **IDS
    ),
    **both("ids-checked-ahead", ((3, 4200), (70, 1)), heads=(2, 2), dim=16, rotary=16, **BLOCK),
    **one(
        "paged",
        "ids-ahead-read-only",
        ((0, 4200),),
        heads=(2, 1),
        dim=16,
        rotary=16,
        mrope="sections",
        read_only=True,
    ),
    **one("paged", "ids-groups", CHUNK, cache="uint8", rotary=64, position_ids=True),
    **one("paged", "ids-by-element", CHUNK, cache="uint3", rotary=64, position_ids=True),
    **each(  # one prompt's items: fewer than two for each block of an H100, and more
        one("dense", f"sorted-{n}-d{d}", prompts(n), heads=(32, 8), dim=d, rotary=64, **BLOCK)
        for n, d in ((600, 72), (1100, 72), (560, 200))
    ),
    **each(  # a little over two: some blocks get a pair, and the others share the rest
        one(layout, f"paired-{name}", lengths, heads=heads, tight=True, **more)
        for layout, name, lengths, heads, more in (
            ("dense", "d8", prompts(830), (64, 8), {"dim": 8, "query_seqlens": False}),
            ("dense", "d136", prompts(560), (64, 8), {"dim": 136, "gate": True}),
            ("paged", "g7", ((30, 1300),), (28, 4), {"dim": 72, "rotary": 64, **BLOCK}),
            ("dense", "padded", prompts(500), (32, 8), {"dim": 72, "padding": 600}),
            ("dense", "barely-padded", prompts(1080), (32, 8), {"dim": 72, "padding": 60}),
        )
    ),
    **one("dense", "sorted-softcap", prompts(600), heads=(32, 8), dim=72, softcap=3.0, gate=True),
    **one("paged", "sorted-g7", prompts(700), heads=(28, 4), dim=72, rotary=64, **BLOCK),
    **each(
        both(f"lean-{dtype}-d{d}", CHUNKS, heads=(g, 1), dim=d, dtype=dtype, **LEAN)
        for dtype in ("fp16", "bf16")
        for d, g in ((64, 4), (128, 12), (256, 8))
    ),
    **each(
        both(f"lean-g{g}-{dtype}-d{d}", CHUNKS, heads=(g, 1), dim=d, dtype=dtype, **LEAN)
        for dtype in ("fp16", "bf16")
        for d, g in ((64, 3), (128, 7), (256, 6))
    ),
    **each(  # each alone rules the lean kernel out
        one(layout, f"not-lean-{name}", PROMPT, **{"heads": (4, 1), "rotary": 32, name: value})
        for layout, name, value in (
            ("paged", "interleaved", True),
            ("paged", "rotary_offset", 32),
            ("paged", "spans", True),
            ("paged", "softcap", 1.0),
            ("paged", "sink", "heads"),
            ("dense", "sink", "smooth"),
            ("paged", "lse", True),
            ("dense", "key_mask", "holes"),
        )
    ),
    **one("dense", "not-lean-window-cache", CHUNK, heads=(4, 1), window=100, window_rows=128),
    **each(both(f"ids-{dtype}", CHUNKS, dtype=dtype, **IDS) for dtype in ("fp16", "bf16")),
    **both("ids-interleaved", CHUNK, interleaved=True, **IDS),
    **both("ids-spans", PROMPT, spans=True, **IDS),
    **one("paged", "ids-offset", CHUNK, rotary_offset=32, **IDS),
    **one("dense", "ids-window-cache", CHUNK, window=100, window_rows=128, **IDS),
    **one("paged", "ids-shard", ((500, 150),), keys=(333,), read_only=True, **IDS),
    **one("paged", "ids-read-only-int8", CHUNK, cache="int8", read_only=True, **IDS),
    **one("paged", "ids-int8", CHUNKS, heads=(3, 3), cache="int8", rotary=64, position_ids=True),
    **one("paged", "ids-read-only", CHUNK, read_only=True, rotary=64, position_ids=True),
    **each(  # maxima that leap from one tile to the next
        one("dense", f"steep-{dtype}-d{d}", ((900, 150),), dim=d, dtype=dtype, scale=2.0, lse=True)
        for dtype in ("fp16", "bf16")
        for d in (64, 128)
    ),
    **both("window", ((0, 600),), window=130, heads=(2, 1), dim=128),
    **both("small-window", CHUNK, window=5),
    **each(  # windows that begin inside a box, a block and a tile
        one("paged", f"window-b{b}-d{d}", CHUNK, window=171, block=b, dim=d, poison=True)
        for b in (8, 40, 48, 80, 256)
        for d in (72, 136)
    ),
    **each(  # tiles that begin at odd keys, under each feature that goes by a key's place
        one(layout, f"window-{name}-d{d}", CHUNK, window=171, dim=d, **more)
        for layout, name, more in (
            ("dense", "holes", {"key_mask": "holes", "poison": True}),
            ("dense", "spans", {"spans": True}),
            ("dense", "cache", {"window_rows": 200, "softcap": 3.0}),
            ("ragged", "lse", {"lse": True}),
        )
        for d in (40, 72, 136)
    ),
    **both("softcap", CHUNK, softcap=3.0, dim=256, scale=0.1, heads=(2, 1)),
    **both("sink", CHUNK, sink="heads", lse=True),
    **both("non-causal", CHUNK, causal=False, dim=128, output_scale=0.5),
    **both("band", CHUNK, causal=False, window=140, right_window=70),
    **both("spans", prompts(450), spans=True, window=200, heads=(2, 1)),
    **both("norm", CHUNK, norm="qk", rotary=128, dim=128),
    **both("gate", CHUNK, gate=True, dim=128, packed=True),
    **both("mrope", CHUNK, rotary=128, dim=128, mrope="sections", dtype="fp16"),
    **both(
        "qwen", CHUNK, dim=256, gate=True, norm="qk", norm_shift=1.0, rotary=64, mrope="interleaved"
    ),
    **both("nan", CHUNKS, window=150, poison=True, dim=128, heads=(2, 1)),
    **both("invariant", MIXED, batch_invariant=True, heads=(2, 1)),
    **one("paged", "invariant-int8", CHUNK, batch_invariant=True, cache="int8"),
    **both("few-rows", ((900, 70), (0, 65), (30, 64)), heads=(4, 2), dim=128, rotary=128),
    **both("many-heads", ((50, 9), (300, 3), (0, 8)) * 4, heads=(32, 4), rotary=64),
    **one("paged", "nan-b256", CHUNK, window=150, poison=True, block=256),
    **one("dense", "first-prompt", prompts(300, 77), query_seqlens=False, buffers="no_past"),
    **one("dense", "later-prompt", ((90, 150), (7, 150)), query_seqlens=False, buffers="growing"),
    **one("dense", "left-padding", prompts(300, 300), key_mask="left", dim=128, heads=(2, 1)),
    **one("dense", "holes-nan", CHUNK, key_mask="holes", poison=True, lse=True),
    **one("dense", "bias", CHUNK, bias="bnsk", softcap=5.0, dim=128),
    **one("dense", "key-bias", CHUNK, bias="nk", sink="smooth", dtype="fp16"),
    **one("dense", "shared-kv", CHUNK, shared_kv=True, rotary=64),
    **one("dense", "window-cache", CHUNK, window=100, window_rows=128, rotary=64),
    **one("paged", "unmapped-nan", CHUNK, unmapped=True, poison=True, dim=128),
    **one("paged", "unmapped-b128", ((600, 150),), unmapped=True, poison=True, block=128),
    **one("paged", "slots", CHUNK, slot_mapping="odd", rotary=32, rotary_offset=32),
    **one("paged", "shard", ((-140, 300), (500, 150)), keys=(200, 333), read_only=True, lse=True),
    **one("paged", "float8", CHUNK, read_only=True, float8="e5m2", dim=128),
    **one("ragged", "plain", CHUNKS, lse=True, dim=128, heads=(2, 1)),
    **one("ragged", "cross", ((0, 200), (0, 140)), keys=(77, 300), causal=False, dim=80),
    **each(
        both(cache, CHUNK, cache=cache, dim=128, rotary=128, per_channel=channels, poison=True)
        for cache, channels in (("int8", "kv"), ("fp8", ""), ("int4", "v"))
    ),
    **each(  # a prompt's dequantized keys lie in other slots than its codes
        one("dense", f"{cache}-{name}", lengths, cache=cache, **more)
        for cache in ("int8", "fp8", "int4")
        for name, lengths, more in (
            ("batch", CHUNKS, {}),
            ("first", prompts(150, 40), {"query_seqlens": False, "padding": 9}),
            ("window", CHUNK, {"window": 100, "poison": True}),
            ("window-cache", CHUNK, {"window": 100, "window_rows": 128}),
        )
    ),
    **one("paged", "uint4", CHUNK, cache="uint4", dim=128, rotary=128),
    **one("paged", "uint8-fp32", CHUNKS, cache="uint8", group=16, params="fp32", dtype="fp16"),
    **one("paged", "fp8-groups", CHUNK, cache="float8e4m3fn", v_group=("uint4", 8), dim=72),
    **one("dense", "int8-long", ((9000, 70),), cache="int8", dim=128, heads=(4, 2)),
    **one("paged", "uint3", CHUNK, cache="uint3", group=20, dtype="fp16"),
    **one("paged", "mixed-uint8", MIXED, cache="uint8", heads=(2, 1), poison=True),
    **one("paged", "mixed-fp8", MIXED, cache="fp8", heads=(2, 1), dim=128, block=48),
}


def latent(name, lengths, heads=16, **features):
    deepseek = {"dim": 576, "v_dim": 512, "rotary": 64, "rotary_offset": 512, "block": 64}
    return {name: Case("paged", lengths, latent=True, heads=(heads, 1), **deepseek | features)}


LATENT = {
    **latent("one-tile", decodes(50), rotary=0, rotary_offset=0),
    **each(latent(f"h{h}-block{b}", CONTEXTS, h, block=b) for h in (16, 128) for b in (16, 64)),
    **latent("long", decodes(2999), tight=True, lse=True),
    **latent("count", decodes(64, 65, 1500), flat=True),
    **latent("fp16", PAIR, 40, dtype="fp16", interleaved=True),
    **latent("verify", VERIFY, lse=True),
    **latent("verify-h128", ((200, 2),), 128),
    **latent("batch", scattered(150, 80), block=16),
    **latent("prompt", ((40, 70), (300, 1)), 8),
    **latent("mrope", VERIFY, mrope="interleaved"),
    **latent("ids-prompt", ((40, 70), (300, 1)), 8, position_ids=True),
    **latent("block48", PAIR, block=48),
    **latent("nan", VERIFY, poison=True, window=100, softcap=4.0),
    **latent("unmapped-nan", CONTEXTS, poison=True, unmapped=True, block=16),
    **latent("read-only", PAIR, read_only=True, lse=True),
    **latent("invariant", PAIR, batch_invariant=True),
    **latent("fp8", PAIR, cache="fp8"),
    **latent("uint4", PAIR, cache="uint4", group=64),
    **latent("rope-cache", PAIR, rope_cache=True),
    **latent("uint8-rope-cache", PAIR, cache="uint8", group=128, rope_cache=True, poison=True),
    **latent("small", VERIFY, 4, dim=96, v_dim=64, rotary=32, rotary_offset=64),
}

STEP = ((0, 37), (300, 1), (70, 5), (8, 0))

GENERIC = {
    **both("fp32", STEP, dtype="fp32", rotary=64, lse=True),
    **both("fp32-long", decodes(3001), dtype="fp32", sink="heads"),
    **both("fp32-prompt", CHUNK, dtype="fp32", window=100, softcap=4.0, poison=True),
    **both("fp32-count", CONTEXTS, dtype="fp32", flat=True),
    **each(both(f"d{d}", STEP, dim=d, rotary=4, dtype="fp16") for d in (4, 5, 36, 100)),
    **each(both(f"d{d}", STEP, dim=d, rotary=d, norm="qk", heads=(2, 1)) for d in (264, 512, 1024)),
    **both("d1024-fp32", STEP, dim=1024, dtype="fp32", heads=(7, 1), gate=True),
    # One chain of 1024 additions would lose too much.
    **one("paged", "d1024-fp32-prompt", ((16, 56), (0, 11)), dim=1024, dtype="fp32", heads=(1, 1)),
    **both("d12-520", STEP, dim=12, v_dim=520),
    **each(both(f"fp32-{c}", STEP, dtype="fp32", cache=c, dim=20) for c in ("int8", "fp8", "int4")),
    **each(one("paged", c, STEP, cache=c, dim=44, group=16, rotary=44) for c in GROUP_FORMATS),
    **each(one("dense", f"qk{n}", STEP, qk_output=n, bias="bsk", sink="heads") for n in (1, 2)),
    **one("ragged", "fp32", STEP, dtype="fp32", dim=7, lse=True),
}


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


@grid(
    DECODE,
    "dense-d128 paged-d64 paged-d256 paged-rows16 paged-rows28 dense-odd-rotary paged-float8 "
    "dense-holes-nan paged-unmapped-nan paged-slots "
    "dense-window-cache dense-d80 paged-int4-d128 dense-int8-d64 paged-fp8-d96 paged-uint4-d64-g32",
)
def test_decode(case, device):
    check(case, device)


PREFILL_GRID = grid(
    PREFILL,
    "dense-d128 paged-d64 paged-d256 paged-block1 dense-holes-nan paged-int8 paged-mrope "
    "dense-int8-batch "
    "paged-uint4 paged-many-tiles-d128 paged-many-rounds dense-gate dense-steep-fp16-d64 "
    "paged-ids-9-3 dense-ids-132-1 paged-ids-runs-7 paged-ids-turns-7 paged-ids-checked-ahead "
    "paged-ids-rounds-read-only paged-boxes-g3-d72 paged-boxes-g6-d136 paged-borrowed-d136-16 "
    "paged-lean-fp16-d64 paged-lean-bf16-d256 dense-lean-bf16-d128 paged-rest-d192-128",
)


@PREFILL_GRID
def test_prefill(case, device):
    check(case, device)


@grid(
    PREFILL,
    "paged-lean-fp16-d64 paged-lean-bf16-d256 dense-lean-bf16-d128 dense-holes-nan "
    "dense-window-holes-d72 dense-window-spans-d40 dense-window-cache-d136 ragged-window-lse-d72",
)
def test_prefill_whole_tiles(case, gpu):
    """On Hopper, cases this small get short tiles unless they are batch-invariant."""
    check(case.but(batch_invariant=True), gpu)


@PREFILL_GRID
def test_prefill_sm80(case, gpu, monkeypatch):
    monkeypatch.setenv("ORTOPS_FORCE_SM80", "1")
    check(case, gpu)


@grid(LATENT, "h16-block16 verify-h128 uint8-rope-cache")
def test_latent(case, device):
    check(case, device)


@grid(GENERIC, "dense-fp32 paged-d5 paged-uint3 dense-qk2 ragged-fp32")
def test_generic(case, device):
    check(case, device)


BACKWARD_GRID = grid(BACKWARD, "shared-blocks unmapped-nan fp32")


@BACKWARD_GRID
def test_backward(case, device):
    check(case, device, gradient_mismatches)


@BACKWARD_GRID
def test_backward_sm80(case, gpu, monkeypatch):
    monkeypatch.setenv("ORTOPS_FORCE_SM80", "1")
    check(case, gpu, gradient_mismatches)


@pytest.mark.parametrize("name", [name for name in GENERIC if "fp32" in name or "d5" in name])
def test_portable_cpu_path(name, monkeypatch):
    monkeypatch.setenv("ORTOPS_CPU_KERNELS", "portable")
    check(GENERIC[name], "cpu")


@pytest.mark.parametrize("name", ["fp16", "d20", "fp32"])
def test_portable_cpu_path_backward(name, monkeypatch):
    monkeypatch.setenv("ORTOPS_CPU_KERNELS", "portable")
    check(BACKWARD[name], "cpu", gradient_mismatches)
