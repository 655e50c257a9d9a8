"""The decode kernel: few queries, on every cache format."""

from operators.cases import GROUP_FORMATS, SCALED_CACHES, decodes
from operators.checks import check
from operators.kernels.grids import (
    CONTEXTS,
    GATED,
    PAIR,
    VERIFY,
    both,
    each,
    grid,
    one,
    partly_rotated,
    scattered,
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
    **each(  # so many splits that a kernel of its own appends
        one(layout, f"batch300-{cache}", scattered(300, 90), cache=cache, rotary=32, **rest)
        for layout, cache, rest in (
            ("dense", "int4", {}),
            ("paged", "uint4", {"group": 32, "norm": "qk", "mrope": "sections", "gate": True}),
        )
    ),
    **both("few-keys", (*scattered(99, 120), (7, 0)), heads=(16, 8), dim=32, tight=True, lse=True),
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
    **each(
        one("paged", f"{cache}-d{d}-g{g}", lengths, cache=cache, dim=d, group=g, rotary=64, **rest)
        for cache in GROUP_FORMATS
        for d, g, lengths, rest in (
            (128, 16, VERIFY, {"poison": True}),
            (64, 64, PAIR, {"dtype": "fp16", "params": "fp32", "block": 5}),
            (128, 64, CONTEXTS, {"dtype": "fp16", "heads": (24, 2), "window": 300}),
            (256, 256, PAIR, {"sink": "heads"}),
            (192, 32, PAIR, {"params": "fp32"}),
            (512, 32, PAIR, {"heads": (4, 1)}),
        )
    ),
    **each(both(f"d{d}", VERIFY, dim=d, rotary=128, norm="qk", heads=(8, 1)) for d in (320, 512)),
    **both(
        "d512-gated", PAIR, dim=512, rotary=512, softcap=9.0, dtype="fp16", poison=True, **GATED
    ),
    **each(both(f"{c}-d512", PAIR, cache=c, dim=512, per_channel="kv") for c in SCALED_CACHES),
}


@grid(
    DECODE,
    "dense-d128 paged-d64 paged-d256 paged-rows16 paged-rows28 dense-odd-rotary paged-float8 "
    "dense-holes-nan paged-unmapped-nan paged-slots dense-window-cache dense-d80 paged-d512 "
    "paged-int4-d128 dense-int8-d64 paged-fp8-d96 paged-uint4-d64-g32 paged-uint3-d128-g16 "
    "paged-uint6-d192-g32",
)
def test_decode(case, device):
    check(case, device)
