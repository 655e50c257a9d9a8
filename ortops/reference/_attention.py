"""The computation that all operators share, on one sequence of (tokens, heads, channels) arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
Rounding = Callable[[Array], Array]


class Attended(NamedTuple):
    output: Array  # (queries, heads, value channels)
    lse: Array  # (queries, heads)
    scores: Array  # (heads, queries, keys), -inf where masked
    probabilities: Array  # like scores


@dataclass(frozen=True, kw_only=True)
class Attention:
    """The inputs and attributes that mean the same in every operator, under their ONNX names."""

    num_heads: int
    kv_num_heads: int
    is_causal: int = 1
    scale: float = 0.0
    softcap: float = 0.0
    local_window_size: int = -1
    right_window_size: int = -1
    output_scale: float = 1.0
    head_sink: Array | None = None
    gated_query: int = 0
    q_norm_weight: Array | None = None
    k_norm_weight: Array | None = None
    qk_norm_shift: float = 0.0
    qk_norm_epsilon: float = 1e-6
    q_norm_epsilon: float | None = None
    k_norm_epsilon: float | None = None
    do_rotary: int = 0
    cos_cache: Array | None = None
    sin_cache: Array | None = None
    rotary_interleaved: int = 0
    rotary_offset: int = 0
    mrope_sections: tuple[int, int, int] | None = None
    mrope_interleaved: int = 0
    batch_invariant: int = 0  # always so here
    precision: DTypeLike = np.float64

    def round(self, x: Array) -> Array:
        """Round to `precision`, and return that in a type NumPy can compute in."""
        stored = x.astype(self.precision, copy=False)
        return stored if stored.itemsize >= 4 else stored.astype(np.float32)

    def split(
        self, query: Array, key: Array | None, value: Array | None, *, packed: bool
    ) -> tuple[Array, Array | None, Array | None, Array | None]:
        """Return Q, its gate, K and V, each with an axis of heads."""
        heads = self.num_heads * (2 if self.gated_query else 1)
        if packed:
            size = query.shape[-1] // (heads + 2 * self.kv_num_heads)
            ends = [heads * size, (heads + self.kv_num_heads) * size]
            query, key, value = np.split(query, ends, axis=-1)
        q, gate = split_heads(query, self.num_heads), None
        if self.gated_query:
            q, gate = np.split(q, 2, axis=-1)
        k, v = (None if x is None else split_heads(x, self.kv_num_heads) for x in (key, value))
        return q, gate, k, v

    def prepare_query(self, q: Array, positions: Array) -> Array:
        return self._rotate(self._norm(q, self.q_norm_weight, self.q_norm_epsilon), positions)

    @np.errstate(invalid="ignore")  # a masked token may be NaN or Inf
    def prepare_key(self, k: Array, positions: Array) -> Array:
        normed = self._norm(k, self.k_norm_weight, self.k_norm_epsilon)
        return self._rotate(normed, positions).astype(k.dtype)

    def _norm(self, x: Array, weight: Array | None, epsilon: float | None) -> Array:
        wide = self.round(x)
        if weight is None:
            return wide
        epsilon = self.qk_norm_epsilon if epsilon is None else epsilon
        rms = np.sqrt(np.mean(wide**2, axis=-1, keepdims=True) + epsilon)
        gain = self.round(weight) + self.qk_norm_shift
        return self.round((wide * gain / rms).astype(x.dtype))

    def _rotate(self, x: Array, positions: Array) -> Array:
        """Turn channel pairs by `positions`: (tokens), or (3, tokens) with M-RoPE."""
        if not self.do_rotary or self.cos_cache is None or self.sin_cache is None:
            return x
        width = self.cos_cache.shape[1]
        pair = np.arange(width)
        rows = positions[self._axis_of(pair)].T if positions.ndim == 2 else positions[:, None]
        cos, sin = (self.round(t[rows, pair])[:, None] for t in (self.cos_cache, self.sin_cache))
        first = self.rotary_offset + (2 * pair if self.rotary_interleaved else pair)
        second = first + (1 if self.rotary_interleaved else width)
        a, b, turned = x[..., first], x[..., second], x.copy()
        turned[..., first] = self.round(a * cos) - self.round(b * sin)
        turned[..., second] = self.round(b * cos) + self.round(a * sin)
        return self.round(turned)

    def _axis_of(self, pair: Array) -> Array:
        """The axis of the position that each pair reads: 0 time, 1 height, 2 width."""
        time, height, width = self.mrope_sections or (len(pair), 0, 0)
        if self.mrope_interleaved:
            return np.where(pair < 3 * np.array([0, height, width])[pair % 3], pair % 3, 0)
        return np.repeat([0, 1, 2], [time, height, width])

    def visible(self, queries: Array, keys: Array, spans: Array | None = None) -> Array:
        """Which of the positions `keys` each of the positions `queries` sees."""
        reach = 0 if self.is_causal else self.right_window_size
        last = queries + (reach if reach >= 0 else np.inf)
        for start, end in () if spans is None else spans:
            last = np.where((start <= queries) & (queries < end), np.maximum(last, end - 1), last)
        window = self.local_window_size if self.local_window_size > 0 else np.inf
        return (keys > queries[:, None] - window) & (keys <= last[:, None])

    def per_query_head(self, x: Array, visible: Array) -> Array:
        """K or V as (kv heads, 1, keys, channels), unseen rows zeroed: they may hold NaN."""
        seen = np.reshape(visible.any(axis=0), (-1, 1, 1))
        return np.where(seen, self.round(x), 0).transpose(1, 0, 2)[:, None]

    def grouped(self, x: Array) -> Array:
        """(heads, ...) as (kv heads, group, ...), which broadcasts against `per_query_head`."""
        return x.reshape(self.kv_num_heads, self.num_heads // self.kv_num_heads, *x.shape[1:])

    def product(self, x: Array, y: Array) -> Array:
        """Multiply each head of `x` by the matrix of its KV head in `y`."""
        return self.round(self.grouped(x) @ y).reshape(*x.shape[:2], y.shape[-1])

    def scale_for(self, q: Array) -> float:
        return float(self.scale or q.shape[-1] ** -0.5)

    def scores(self, q: Array, k: Array, visible: Array) -> Array:
        dots = self.product(q.transpose(1, 0, 2), self.per_query_head(k, visible).swapaxes(2, 3))
        x = self.round(dots * self.scale_for(q))
        if self.softcap > 0:
            x = self.round(self.softcap * self.round(np.tanh(x / self.softcap)))
        return x

    def attend(
        self,
        q: Array,
        k: Array,
        v: Array,
        visible: Array,
        bias: Array | None = None,
        gate: Array | None = None,
        round_probabilities: Rounding | None = None,
    ) -> Attended:
        x = self.scores(q, k, visible)
        if bias is not None:
            x = self.round(x + self.round(bias))
        x = np.where(visible, x, -np.inf)

        sink = -np.inf if self.head_sink is None else self.round(self.head_sink)[:, None, None]
        peak = np.maximum(x.max(axis=-1, keepdims=True, initial=-np.inf), sink)
        empty = np.isneginf(peak)
        shift = np.where(empty, 0, peak)
        weights = np.exp(x - shift)
        total = np.where(empty, 1, weights.sum(axis=-1, keepdims=True) + np.exp(sink - shift))
        probabilities = self.round((round_probabilities or self.round)(weights / total))

        output = self.product(probabilities, self.per_query_head(v, visible)).transpose(1, 0, 2)
        output = self.round(output * self.output_scale)
        if gate is not None:
            output = self.round(output * self.round(0.5 + 0.5 * np.tanh(self.round(gate) / 2)))
        return Attended(output, (peak + np.log(total))[..., 0].T, x, probabilities)


def split_heads(x: Array, heads: int) -> Array:
    return x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads)


def join_heads(x: Array) -> Array:
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])
