"""The description of one attention layer, and the least work that it takes."""

from dataclasses import dataclass
from typing import Literal

Lengths = tuple[tuple[int, int], ...]  # each sequence's new tokens and total tokens

LATENT_VALUE_SIZE = 512
GROUP_SIZE = 32


@dataclass(frozen=True)
class CacheFormat:
    bits: int
    scale: float | None = None  # of the whole tensor; without it, each group has its own

    @property
    def channel_bytes(self) -> float:
        """A group also has an fp16 scale and an fp16 offset."""
        return self.bits / 8 + (0 if self.scale else 4 / GROUP_SIZE)


CACHE_FORMATS = {
    "int8": CacheFormat(8, scale=0.02),
    "fp8": CacheFormat(8, scale=1.0),
    "int4": CacheFormat(4, scale=0.3),
    **{f"uint{bits}": CacheFormat(bits) for bits in (2, 4, 6, 8)},
    "float4e2m1": CacheFormat(4),
    "float8e4m3fn": CacheFormat(8),
}


@dataclass(frozen=True)
class Workload:
    name: str
    lengths: Lengths
    heads: int = 32
    kv_heads: int = 8
    head_size: int = 128
    dtype: str = "bfloat16"
    # "append" rotates Q and the new K, and writes K and V to the cache. The others only attend.
    form: Literal["append", "read-only", "no cache"] = "append"
    block_size: int = 0  # 0 means GroupQueryAttention, anything else PagedAttention
    cache: str = ""  # a key of CACHE_FORMATS, or the activations' type if empty
    rotary: int = 0  # channels that turn, if not all
    causal: bool = True
    window: int = -1
    softcap: float = 0.0
    bias: bool = False  # one for each head, shared by the batch
    latent: bool = False
    prefixes: int = 0  # the sequences take turns at this many shared prefixes
    prefix_length: int = 0
    capacity: int = 0  # the cache's size, and the length at capture, if above the longest
    left_padding: bool = False
    sinks: bool = False
    norm: bool = False
    gated: bool = False  # a Qwen3.5 block: gate, shifted Q/K norm and M-RoPE
    fp8_compute: bool = False  # with a float8 query and output
    batch_invariant: bool = False
    force_sm80: bool = False
    backward: bool = False
    twin: "Workload | None" = None  # the plain workload to compare with

    @property
    def value_size(self) -> int:
        return LATENT_VALUE_SIZE if self.latent else self.head_size

    @property
    def sides(self) -> tuple[str, ...]:
        return ("key",) if self.latent else ("key", "value")

    @property
    def grouped(self) -> bool:
        return bool(self.cache) and not CACHE_FORMATS[self.cache].scale

    @property
    def _reach(self) -> int:
        return self.window if self.window > 0 else max(total for _, total in self.lengths)

    @property
    def bytes_read(self) -> float:
        """The least of K and V that memory must deliver."""
        rows = sum(min(total, self._reach + new - 1) for new, total in self.lengths)
        rows -= (len(self.lengths) - self.prefixes) * self.prefix_length
        plain = 4 if self.dtype == "float32" else 2
        size = CACHE_FORMATS[self.cache].channel_bytes if self.cache else plain
        return rows * self.kv_heads * self.head_size * len(self.sides) * size

    @property
    def flops(self) -> float:
        """Of the products over visible keys: two going forward, five going backward."""
        reach = self._reach
        pairs = sum(
            min(position + 1, reach) if self.causal else total
            for new, total in self.lengths
            for position in range(total - new, total)
        )
        forward = 2 * pairs * self.heads * (self.head_size + self.value_size)
        return forward * (2.5 if self.backward else 1)


def decode(batch: int, total: int) -> Lengths:
    return ((1, total),) * batch


def prefill(batch: int, total: int) -> Lengths:
    return ((total, total),) * batch
