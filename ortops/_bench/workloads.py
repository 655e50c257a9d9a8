"""The attention layers that are timed."""

from dataclasses import dataclass, replace
from typing import Any

Lengths = tuple[tuple[int, int], ...]  # each sequence's new tokens and total tokens

LATENT_VALUE_SIZE = 512
GROUP_SIZE = 32
# Bytes for one channel. A group also has an fp16 scale and an fp16 offset.
_CACHE_BYTES = {
    "int8": 1.0,
    "fp8": 1.0,
    "int4": 0.5,
    "uint8": 1 + 4 / GROUP_SIZE,
    "uint4": 0.5 + 4 / GROUP_SIZE,
}


@dataclass(frozen=True)
class Workload:
    """One layer, with rotary and cache append."""

    name: str
    lengths: Lengths
    heads: int = 32
    kv_heads: int = 8
    head_size: int = 128
    dtype: str = "bfloat16"
    block_size: int = 0  # 0 means GroupQueryAttention, anything else PagedAttention
    cache: str = ""  # a key of _CACHE_BYTES, or the activations' type if empty
    rotary: int = 0  # channels that turn, if not all
    window: int = -1
    softcap: float = 0.0
    latent: bool = False
    capacity: int = 0  # the cache's size, and the length at capture, if above the longest
    left_padding: bool = False
    sinks: bool = False
    norm: bool = False
    gated: bool = False  # a Qwen3.5 block: gate, shifted Q/K norm and M-RoPE
    batch_invariant: bool = False
    force_sm80: bool = False
    backward: bool = False
    twin: str = ""  # the plain workload to compare with

    @property
    def value_size(self) -> int:
        return LATENT_VALUE_SIZE if self.latent else self.head_size

    @property
    def bytes_read(self) -> float:
        """The least that the cache must deliver."""
        reach = self.window if self.window > 0 else 1 << 40
        rows = sum(min(total, reach + new - 1) for new, total in self.lengths)
        channels = self.kv_heads * self.head_size * (1 if self.latent else 2)
        return rows * channels * _CACHE_BYTES.get(self.cache, 4 if self.dtype == "float32" else 2)

    @property
    def flops(self) -> float:
        """Of the products over visible keys: two going forward, five going backward."""
        reach = self.window if self.window > 0 else 1 << 40
        pairs = sum(
            min(seen, reach)
            for new, total in self.lengths
            for seen in range(total - new + 1, total + 1)
        )
        forward = 2 * pairs * self.heads * (self.head_size + self.value_size)
        return forward * (2.5 if self.backward else 1)


def decode(batch: int, total: int) -> Lengths:
    return ((1, total),) * batch


def prefill(batch: int, total: int) -> Lengths:
    return ((total, total),) * batch


# Many short sequences and a few of up to 15,000 tokens.
_RAGGED = tuple((1, 64 + (index * 2654435761 % 97) ** 3 // 60) for index in range(64))
_MIXED = ((1024, 4096), *decode(31, 4096))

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
    Workload("mla-16-heads", decode(32, 4096), 16, 1, 576, block_size=64, rotary=64, latent=True),
    Workload("mla-128-heads", decode(32, 4096), 128, 1, 576, block_size=64, rotary=64, latent=True),
)

CPU_LAYERS = (
    Workload("cpu-decode-4k", decode(1, 4096), dtype="float32"),
    Workload("cpu-prefill-1k", prefill(1, 1024), dtype="float32"),
)


def _family(twin: str | Workload, **variants: dict[str, Any]) -> list[Workload]:
    """A workload, or the name of one in LAYERS, and copies that each differ from it in one way."""
    plain = twin if isinstance(twin, Workload) else next(w for w in LAYERS if w.name == twin)
    return [plain] + [
        replace(plain, name=f"{plain.name}/{label.replace('_', '-')}", twin=plain.name, **changes)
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
_QWEN_1K = Workload("qwen3.5-prefill-1k", prefill(1, 1024), **_QWEN)

VARIANTS = (
    *_family(
        "decode-1x1k",
        **_GATED,
        capacity_32k={"capacity": 32768},
        at_300={"lengths": decode(1, 300)},
    ),
    *_family(
        "decode-1x8k",
        **_FEATURES,
        at_5001={"lengths": decode(1, 5001)},
        at_32k={"lengths": decode(1, 32768)},
        sm80=_SM80,
    ),
    *_family(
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
    *_family(Workload("decode-1x8k-window", decode(1, 8192), window=1024), **_GATED),
    *_family(Workload("decode-8x4k-window", decode(8, 4096), window=1024), **_GATED),
    *_family(Workload("prefill-128", prefill(1, 128)), **_GATED),
    *_family(Workload("prefill-256", prefill(1, 256)), **_GATED),
    *_family("prefill-512", **_GATED),
    *_family(Workload("prefill-640", prefill(1, 640)), **_GATED),
    *_family(Workload("prefill-768", prefill(1, 768)), **_GATED),
    *_family(Workload("prefill-896", prefill(1, 896)), **_GATED),
    *_family(Workload("prefill-1k", prefill(1, 1024)), **_GATED),
    *_family(Workload("prefill-1152", prefill(1, 1152)), **_GATED),
    *_family(Workload("prefill-1280", prefill(1, 1280)), **_GATED),
    *_family(Workload("prefill-1536", prefill(1, 1536)), **_GATED),
    *_family(Workload("prefill-1792", prefill(1, 1792)), **_GATED),
    *_family(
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
    *_family(Workload("prefill-2304", prefill(1, 2304)), **_GATED),
    *_family(Workload("prefill-3k", prefill(1, 3072)), **_GATED),
    *_family(Workload("prefill-4k-window-512", prefill(1, 4096), window=512), **_GATED),
    *_family(Workload("prefill-4k-window", prefill(1, 4096), window=1024), **_GATED),
    *_family(Workload("prefill-5k-window", prefill(1, 5120), window=1024), **_GATED),
    *_family("prefill-8k", **_GATED, sm80=_SM80),
    *_family("prefill-d256-softcap", **_GATED),
    *_family(Workload("prefill-1k-d64", prefill(1, 1024), head_size=64), **_GATED),
    *_family(Workload("prefill-2k-window-128", prefill(1, 2048), window=128), **_GATED),
    *_family(Workload("prefill-2k-window-256", prefill(1, 2048), window=256), **_GATED),
    *_family(Workload("prefill-2k-window-512", prefill(1, 2048), window=512), **_GATED),
    *_family(Workload("prefill-8k-window-128", prefill(1, 8192), window=128), **_GATED),
    *_family(Workload("qwen3.5-prefill-128", prefill(1, 128), **_QWEN), **_GATED),
    *_family(Workload("qwen3.5-prefill-512", prefill(1, 512), **_QWEN), **_GATED),
    *_family(_QWEN_1K, **_GATED),
    *_family(Workload("qwen3.5-prefill-1280", prefill(1, 1280), **_QWEN), **_GATED),
    *_family(Workload("qwen3.5-prefill-1792", prefill(1, 1792), **_QWEN), **_GATED),
    *_family(Workload("qwen3.5-prefill-2k", prefill(1, 2048), **_QWEN), **_GATED),
    *_family(Workload("qwen3.5-prefill-2304", prefill(1, 2304), **_QWEN), **_GATED),
    *_family(Workload("qwen3.5-prefill-4k", prefill(1, 4096), **_QWEN), **_GATED),
    *_family(Workload("qwen3.5-prefill-8x1k", prefill(8, 1024), **_QWEN), **_GATED),
    *_family(Workload("d256-2k-window-512", prefill(1, 2048), window=512, **_QWEN), **_GATED),
    *_family(Workload("d256-2k-window-1024", prefill(1, 2048), window=1024, **_QWEN), **_GATED),
    *_family(replace(_QWEN_1K, name="d256-1k-group6", heads=24), **_GATED),
    *_family(replace(_QWEN_1K, name="d256-1k-group8", heads=32), **_GATED),
    *_family(Workload("qwen3.5-decode-8x4k", decode(8, 4096), **_QWEN), **_GATED),
    *_family("prefill-d64", **_GATED, sm80=_SM80),
    *_family("prefill-window", **_GATED, sm80=_SM80),
    *_family("chunk-512-on-8k", **_GATED, int8={"cache": "int8"}, sm80=_SM80),
    *_family(
        "paged-decode-b16",
        capacity_32k={"capacity": 32768},
        uint8_g32={"cache": "uint8"},
        uint4_g32={"cache": "uint4"},
        batch_invariant={"batch_invariant": True},
    ),
    *_family(
        "paged-prefill-b16",
        **_GATED,
        fp8={"cache": "fp8"},
        uint4_g32={"cache": "uint4"},
        backward={"backward": True},
    ),
)
