"""The prefill kernels for 16-bit heads of up to 512."""

from operators.cases import prompts
from operators.checks import check
from operators.kernels.grids import (
    CHUNK,
    CHUNKS,
    GATED,
    MIXED,
    PROMPT,
    both,
    each,
    grid,
    one,
    partly_rotated,
    scattered,
)

COMMON = {"rotary": 64, "window": 300, "poison": True, **GATED}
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
    **one(  # six work tiles for each block of an H100
        "paged",
        "many-rounds",
        prompts(*[70, 33] * 20),
        heads=(32, 8),
        dim=72,
        rotary=64,
        **GATED,
    ),
    **each(  # a block's gates are of full and nearly empty tiles in turn
        one("paged", f"many-gates-g7{name}", lengths, heads=(28, 4), dim=d, dtype="fp16", gate=True)
        for name, d, lengths in (
            ("", 128, prompts(*[19, 37, 55] * 12)),
            ("-d40", 40, prompts(*[28, 55] * 15)),
            ("-d136", 136, prompts(*[19, 37] * 15)),
        )
    ),
    **each(  # several work tiles for each block, with groups that straddle them
        one(
            "paged", f"straddling-g{g}-d{d}", lengths, heads=(2 * g, 2), dim=d, v_dim=v, gate=d == v
        )
        for g in (1, 3, 12, 71, 160)
        for d, v in ((24, 24), (72, 72), (80, 16), (136, 136))
        for lengths in [prompts(*[650 // g + 1] * 20)]
    ),
    **each(  # wide heads load their own Q, after odd and even numbers of key blocks
        one("paged", f"own-query-{name}", ((0, 70), (90, 40), (170, 33)) * 8, heads=(32, 8), **rest)
        for name, rest in (
            ("plain", {"dim": 200, "rotary": 32}),
            ("gated-nan", {"dim": 136, "gate": True, "window": 50, "poison": True}),
            ("d136-16", {"dim": 136, "v_dim": 16, "dtype": "fp16"}),
        )
    ),
    **each(  # the first sequence is no guide to a block's first tile
        one("paged", f"first-{name}-d{d}", (first, (30, 200)), dim=d, rotary=64, **GATED)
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
    **each(  # odd groups, and one wider than a tile
        both(f"ids-{n}-{k}", lengths, heads=(n, k), dim=128, rotary=128, **GATED)
        for n, k, lengths in ((9, 3, CHUNK), (5, 5, CHUNK), (132, 1, ((40, 9),)))
    ),
    **one("paged", "ids-groups", CHUNK, cache="uint8", rotary=64, position_ids=True),
    **one("paged", "ids-by-element", CHUNK, cache="uint3", rotary=64, position_ids=True),
    **each(  # one prompt's work tiles: fewer than two for each block of an H100, and more
        one("dense", f"sorted-{n}-d{d}", prompts(n), heads=(32, 8), dim=d, rotary=64, **GATED)
        for n, d in ((600, 72), (1100, 72), (560, 200))
    ),
    **one("dense", "sorted-softcap", prompts(600), heads=(32, 8), dim=72, softcap=3.0, gate=True),
    **one("paged", "sorted-g7", prompts(700), heads=(28, 4), dim=72, rotary=64, **GATED),
    **each(
        both(f"common-{dtype}-d{d}", CHUNKS, heads=(g, 1), dim=d, dtype=dtype, **COMMON)
        for dtype in ("fp16", "bf16")
        for d, g in ((64, 4), (128, 12), (256, 8))
    ),
    **each(  # each alone rules the specialized builds out
        one(layout, f"rare-{name}", PROMPT, **{"heads": (4, 1), "rotary": 32, name: value})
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
    **one("dense", "rare-window-cache", CHUNK, heads=(4, 1), window=100, window_rows=128),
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
    **each(  # on Hopper, three warpgroups
        one(layout, f"long-d{d}", ((20, 1100), (0, 200)), heads=(g * 8, 8), dim=d, **rest)
        for layout, g, d, rest in (
            ("dense", 1, 32, {"causal": False, "bias": "sk"}),
            ("dense", 2, 16, {"rotary": 16, "window": 500}),
            ("paged", 1, 24, {"rotary": 16, "lse": True, "dtype": "fp16", **GATED}),
        )
    ),
    **one("dense", "fp8-d160", prompts(*[265] * 3), heads=(2, 2), dim=160, rotary=160, cache="fp8"),
    **each(
        both(f"short-d{d}", prompts(*[20, 9] * 8), heads=(8, 8), dim=d, tight=True)
        for d in (64, 192)
    ),
    **one("dense", "encoder", prompts(*[190] * 12), heads=(6, 6), dim=32, causal=False),
    **each(  # rows of the bias that are whole chunks
        one("dense", f"bias-{axes}-d{d}", prompts(n, n), dim=d, bias=axes, buffers="none", **rest)
        for axes, n, d, rest in (
            ("nsk", 264, 64, {"causal": False}),
            ("bk", 200, 128, {"dtype": "fp16", "window": 80}),
            ("sk", 136, 256, {}),
        )
    ),
    **each(both(f"d{d}", CHUNKS, dim=d, heads=(2, 1), rotary=128, norm="qk") for d in (320, 512)),
    **both("d512-gated", CHUNK, dim=512, rotary=512, window=99, softcap=9.0, poison=True, **GATED),
    **both("d512-int8", CHUNK, dim=512, cache="int8", dtype="fp16", sink="heads", lse=True),
    **one("dense", "d512-holes", CHUNK, dim=512, key_mask="holes", bias="nsk", poison=True),
    **one("paged", "d384-64", CHUNK, dim=384, v_dim=64, spans=True),
    **one("paged", "d512-rounds", prompts(*[40] * 20), dim=512, heads=(16, 2)),
}

PREFILL_GRID = grid(
    PREFILL,
    "dense-d128 paged-d64 paged-d256 paged-block1 dense-holes-nan paged-int8 paged-uint4 "
    "paged-many-rounds dense-steep-fp16-d64 paged-own-query-d136-16 paged-rest-d192-128 "
    "dense-bias-nsk-d64 paged-d512 dense-long-d16",
)


@PREFILL_GRID
def test_prefill(case, device):
    check(case, device)


@grid(PREFILL, "paged-common-bf16-d256 dense-window-holes-d72 dense-window-cache-d136")
def test_prefill_whole_tiles(case, gpu):
    """On Hopper, cases this small get short tiles unless they are batch-invariant."""
    check(case.but(batch_invariant=True), gpu)


@PREFILL_GRID
def test_prefill_on_a_small_gpu(case, small_gpu):
    check(case, small_gpu)
