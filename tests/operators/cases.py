"""A point of the feature space. A failure prints its Case, ready to paste into a test."""

from dataclasses import dataclass, fields, replace

import ml_dtypes
import numpy as np

DTYPES = {"fp32": np.float32, "fp16": np.float16, "bf16": ml_dtypes.bfloat16}
FLOAT8 = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
SCALED_CACHES = {"int8": np.int8, "int4": np.uint8, "fp8": ml_dtypes.float8_e4m3fn}
GROUP_FORMATS = (
    *("uint2", "uint3", "uint4", "uint5", "uint6", "uint8"),
    *("float4e2m1", "float8e4m3fn", "float8e5m2"),
)


@dataclass(frozen=True, repr=False)
class Case:
    layout: str  # "dense", "paged" or "ragged"
    lengths: tuple  # (cached, new) tokens per sequence
    dtype: str = "bf16"
    heads: tuple = (4, 2)
    dim: int = 64
    v_dim: int = 0  # 0: dim

    # Before the attention
    packed: bool = False
    rotary: int = 0  # channels that turn
    interleaved: bool = False
    position_ids: bool = False
    mrope: str = ""  # "sections" or "interleaved"
    norm: str = ""  # "q", "k" or "qk"
    norm_shift: float = 0.0

    # The attention
    causal: bool = True
    window: int = -1
    right_window: int = -1
    spans: bool = False
    scale: float = 0.0
    softcap: float = 0.0
    sink: str = ""  # "heads", or for dense "smooth" and "both"
    gate: bool = False
    output_scale: float = 1.0
    lse: bool = False
    batch_invariant: bool = False

    # The cache
    cache: str = ""  # of SCALED_CACHES or GROUP_FORMATS
    per_channel: str = ""  # "k", "v" or "kv"
    group: int = 32
    v_group: tuple = ()  # V's own (format, group size)
    params: str = "fp16"
    buffers: str = "in_place"  # or "separate"; dense: "growing", "no_past", "no_present", "none"
    tight: bool = False  # bounds on the host (total length, metadata) are exact

    # Dense only
    query_seqlens: bool = True
    at_capacity: bool = False  # a first prompt gives the cache's rows as the total length
    padding: int = 0  # tokens after the longest sequence
    shared_kv: bool = False
    cross: str = ""  # read-only, on "inputs" or on the "past"; `keys` may give T
    window_rows: int = 0  # rows of a window-sized cache
    key_mask: str = ""  # "left" or "holes"
    bias: str = ""  # the axes that it does not broadcast over, of "bnsk"
    qk_output: int = 0

    # Paged only
    block: int = 16
    rotary_offset: int = 0
    latent: bool = False
    rope_cache: bool = False
    slot_mapping: str = ""  # "natural", or "odd" with skipped and redirected writes
    unmapped: bool = False
    read_only: bool = False
    keys: tuple = ()  # T per sequence, read-only or ragged; "cached" is then any position
    float8: str = ""  # of FLOAT8: query, cache and output
    fp8_compute: bool = False
    shared_blocks: bool = False  # all sequences read the same first block
    prefixes: tuple = ()  # (label, keys) per sequence: those with one label begin with its blocks
    table_keys: int = 0  # the block table has room for at least so many

    # The data
    poison: bool = False  # NaN and Inf wherever no query looks
    flat: bool = False  # Q = 0, so that lse counts the visible keys
    exact: bool = False  # K takes no rounding on its way to the cache: codes must be equal
    seed: int = 0

    def __repr__(self):
        changed = [f.name for f in fields(self)[2:] if getattr(self, f.name) != f.default]
        few = len(self.lengths) <= 8
        lengths = self.lengths if few else f"{self.lengths[:3]}..{len(self.lengths)}"
        settings = [f"{name}={getattr(self, name)!r}" for name in changed]
        return f"Case({self.layout!r},{lengths},{','.join(settings)})".replace(" ", "")

    def but(self, **changes):
        return replace(self, **changes)

    @property
    def value_dim(self):
        return self.v_dim or self.dim

    @property
    def pasts(self):
        return np.array([past for past, _ in self.lengths], np.int32)

    @property
    def counts(self):
        return np.array([count for _, count in self.lengths], np.int32)

    @property
    def totals(self):
        return np.array(self.keys, np.int32) if self.keys else self.pasts + self.counts

    @property
    def is_exact(self):
        # Rows that leave a window-sized cache within a step cannot be read back and compared.
        return self.exact or bool(self.window_rows and self.cache)


def decodes(*totals):
    return tuple((total - 1, 1) for total in totals)


def prompts(*totals):
    return tuple((0, total) for total in totals)
