"""The layers that are timed: fixed rows, their variants, and random shapes."""

import random
from dataclasses import replace
from typing import Any

from ortops._bench.layers.workload import CACHE_FORMATS, Workload, decode, prefill

# Many short sequences and a few of up to 15,000 tokens.
_RAGGED = tuple((1, 64 + (index * 2654435761 % 97) ** 3 // 60) for index in range(64))
_MIXED = ((1024, 4096), *decode(31, 4096))
_MLA: dict[str, Any] = {
    "kv_heads": 1,
    "head_size": 576,
    "rotary": 64,
    "latent": True,
    "block_size": 64,
}
_GEMMA4: dict[str, Any] = {"heads": 16, "kv_heads": 2, "head_size": 512}
_READ_ONLY_8K = Workload("read-only-prefill-8k", prefill(1, 8192), form="read-only", block_size=256)


def _encoder(name: str, batch: int, length: int, heads: int, size: int, **more: Any) -> Workload:
    lengths = prefill(batch, length)
    return Workload(name, lengths, heads, heads, size, form="no cache", causal=False, **more)


def _behind_prefixes(name: str, count: int) -> Workload:
    shared: dict[str, Any] = {"prefixes": count, "prefix_length": 8192}
    return Workload(name, decode(64, 8192 + 256), form="read-only", block_size=16, **shared)


LAYERS = (
    Workload("decode-1x1k", decode(1, 1024)),
    Workload("decode-1x8k", decode(1, 8192)),
    Workload("decode-1x128k", decode(1, 131072)),
    Workload("decode-8x4k", decode(8, 4096)),
    Workload("decode-64x4k", decode(64, 4096)),
    Workload("decode-group7", decode(8, 8192), heads=28, kv_heads=4),
    Workload("decode-d256-softcap", decode(8, 4096), heads=16, head_size=256, softcap=50.0),
    Workload("decode-int8", decode(32, 8192), cache="int8"),
    Workload("decode-fp8", decode(32, 8192), cache="fp8"),
    Workload("decode-int4", decode(32, 8192), cache="int4"),
    Workload("verify-4-on-8k", ((4, 8192),)),
    Workload("prefill-512", prefill(1, 512)),
    Workload("prefill-2k", prefill(1, 2048)),
    Workload("prefill-8k", prefill(1, 8192)),
    Workload("prefill-d64", prefill(2, 4096), head_size=64),
    Workload("prefill-d256-softcap", prefill(1, 4096), heads=16, head_size=256, softcap=50.0),
    Workload("prefill-window", prefill(1, 8192), window=1024),
    Workload("chunk-512-on-8k", ((512, 8192),)),
    Workload("paged-decode-b16", decode(64, 4096), block_size=16),
    Workload("paged-decode-b256", decode(64, 4096), block_size=256),
    Workload("paged-ragged-b16", _RAGGED, block_size=16),
    Workload("paged-fp8-b16", decode(32, 8192), block_size=16, cache="fp8"),
    Workload("paged-int4-b16", decode(32, 8192), block_size=16, cache="int4"),
    Workload("paged-prefill-b16", prefill(4, 2048), block_size=16),
    Workload("paged-prefill-b256", prefill(4, 2048), block_size=256),
    Workload("paged-mixed-b16", _MIXED, block_size=16),
    Workload("paged-mixed-b256", _MIXED, block_size=256),
    Workload("mla-16-heads", decode(32, 4096), heads=16, **_MLA),
    Workload("mla-128-heads", decode(32, 4096), heads=128, **_MLA),
    Workload("mla-fp8", decode(32, 4096), heads=128, cache="fp8", **_MLA),
    Workload("mla-uint4", decode(32, 4096), heads=128, cache="uint4", **_MLA),
    Workload("decode-d512", decode(8, 8192), **_GEMMA4),
    Workload("prefill-d512", prefill(1, 4096), **_GEMMA4),
    Workload("decode-d32-many", decode(400, 351), heads=16, head_size=32),
    *(
        Workload(f"paged-{name}", decode(64, 4096), block_size=16, cache=name)
        for name, cache in CACHE_FORMATS.items()
        if not cache.scale
    ),
    Workload("fp32-prefill-2k", prefill(1, 2048), dtype="float32", form="no cache"),
    _encoder("fp32-encoder-32x256", 32, 256, 12, 64, dtype="float32"),
    _encoder("encoder-32x512", 32, 512, 12, 64),
    _encoder("encoder-256x128-d32", 256, 128, 12, 32),
    _encoder("vit-64x197", 64, 197, 12, 64),
    _encoder("bias-8x1k", 8, 1024, 12, 64, bias=True),
    _encoder("dit-1x16k", 1, 16384, 24, 128),
    _READ_ONLY_8K,
    replace(_READ_ONLY_8K, name="fp8-prefill-8k", cache="fp8", fp8_compute=True),
    _behind_prefixes("shared-prefix-64x8k", 1),
    _behind_prefixes("shared-prefix-4x16x8k", 4),
)

CPU_LAYERS = tuple(
    replace(work, name=f"cpu-{work.name}", dtype="float32")
    for work in (
        Workload("decode-4k", decode(1, 4096)),
        Workload("prefill-16", prefill(1, 16)),
        Workload("prefill-64", prefill(1, 64)),
        Workload("prefill-1k", prefill(1, 1024)),
        Workload("smollm2-32", prefill(1, 32), heads=9, kv_heads=3, head_size=64),
        _encoder("minilm-1x16", 1, 16, 12, 32),
        _encoder("minilm-8x128", 8, 128, 12, 32),
        _encoder("t5-4x128", 4, 128, 6, 64, bias=True),
        _encoder("dinov2-1x257", 1, 257, 6, 64),
        _encoder("whisper-1x1500", 1, 1500, 6, 64),
    )
)


def _variants(twin: str | Workload, **variants: dict[str, Any]) -> list[Workload]:
    """Copies of a workload, or of the one so named in LAYERS, that each differ in one way."""
    plain = twin if isinstance(twin, Workload) else next(w for w in LAYERS if w.name == twin)
    return [
        replace(plain, name=f"{plain.name}/{label.replace('_', '-')}", twin=plain, **changes)
        for label, changes in variants.items()
    ]


_FEATURES: dict[str, dict[str, Any]] = {
    "left_padding": {"left_padding": True},
    "sinks": {"sinks": True},
    "qk_norm": {"norm": True},
    "gate_norm_mrope": {"gated": True, "norm": True},
    "batch_invariant": {"batch_invariant": True},
    "fp16": {"dtype": "float16"},
}
_HEAD_SIZES = {f"d{size}": {"head_size": size} for size in (64, 80, 96, 192, 256)}
_SM80 = {"force_sm80": True}
_GATED = {"gate_norm_mrope": _FEATURES["gate_norm_mrope"]}
_QWEN: dict[str, Any] = {"heads": 16, "kv_heads": 4, "head_size": 256, "rotary": 64}

VARIANTS = (
    *_variants("decode-1x1k", capacity_32k={"capacity": 32768}, at_300={"lengths": decode(1, 300)}),
    *_variants(
        "decode-1x8k",
        **_FEATURES,
        at_5001={"lengths": decode(1, 5001)},
        at_32k={"lengths": decode(1, 32768)},
        sm80=_SM80,
    ),
    *_variants(
        "decode-8x4k",
        **_FEATURES,
        **_HEAD_SIZES,
        batch_3={"lengths": decode(3, 4096)},
        batch_17={"lengths": decode(17, 4096)},
        batch_200_at_512={"lengths": decode(200, 512)},
        group_1={"heads": 8},
        group_16={"heads": 128},
        one_kv_head={"kv_heads": 1},
        sm80=_SM80,
    ),
    *_variants(
        "prefill-2k",
        **_FEATURES,
        **_HEAD_SIZES,
        at_1900={"lengths": prefill(1, 1900)},
        at_2049={"lengths": prefill(1, 2049)},
        at_3333={"lengths": prefill(1, 3333)},
        group_1={"kv_heads": 32},
        group_7={"heads": 28, "kv_heads": 4},
        int8={"cache": "int8"},
        fp8={"cache": "fp8"},
        int4={"cache": "int4"},
        sm80=_SM80,
    ),
    *_variants("prefill-8k", **_GATED, sm80=_SM80),
    *_variants(Workload("qwen3.5-prefill-2k", prefill(1, 2048), **_QWEN), **_GATED),
    *_variants("prefill-d64", sm80=_SM80),
    *_variants("prefill-window", sm80=_SM80),
    *_variants("chunk-512-on-8k", int8={"cache": "int8"}, sm80=_SM80),
    *_variants(
        "paged-decode-b16",
        capacity_32k={"capacity": 32768},
        batch_invariant={"batch_invariant": True},
    ),
    *_variants(
        "paged-prefill-b16",
        fp8={"cache": "fp8"},
        uint4_g32={"cache": "uint4"},
        backward={"backward": True},
    ),
)


def random_workloads(seed: int, count: int, device: str) -> list[Workload]:
    """Layers of the kinds that ONNX Runtime's own kernels take on that device."""
    generator = random.Random(seed)
    return [_random_workload(generator, device == "cuda") for _ in range(count)]


def _random_workload(generator: random.Random, on_gpu: bool) -> Workload:
    def log_uniform(low: int, high: int) -> int:
        return round(low * (max(high, low) / low) ** generator.random())

    pick = generator.choice
    head_size = pick([32, 48, 64, 64, 80, 96, 112, 128, 128, 128, 160, 192, 256, 320, 512])
    kv_heads = pick([1, 2, 4, 8, 16])
    heads = kv_heads * pick([1, 2, 3, 4, 6, 8])
    # The bounds on a step's tokens and on its cache keep each row quick.
    longest, most_tokens, most_elements = (16384, 8192, 2**27) if on_gpu else (2048, 256, 2**21)
    if pick([True, False]):
        total = log_uniform(16, longest)
        most = min(512, most_elements // (total * kv_heads * head_size))
        step, lengths = "decode", decode(log_uniform(1, most), total)
    else:
        total = log_uniform(16, most_tokens // 2)
        step, lengths = "prefill", prefill(log_uniform(1, min(64, most_tokens // total)), total)
    window = pick([-1, -1, -1, 128, 512])
    dtype, cache, block_size = "float32", "", 0
    if on_gpu:
        dtype, block_size = pick(["bfloat16", "float16"]), pick([0, 0, 16, 256])
        cache = pick(["", "", "", "", "int8", "fp8"])
    words = [
        f"{step}-{len(lengths)}x{total}",
        f"h{heads}-kv{kv_heads}-d{head_size}",
        cache or dtype,
    ]
    words += [f"b{block_size}"] * bool(block_size) + [f"window{window}"] * (window > 0)
    options: dict[str, Any] = {"block_size": block_size, "cache": cache, "window": window}
    return Workload("-".join(words), lengths, heads, kv_heads, head_size, dtype, **options)
