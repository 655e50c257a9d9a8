// The rows of a tile: which query and head each is, and how its softmax state becomes an output.
// Scores and their maxima are in units of log2.
#pragma once

#include "attention/mask.h"
#include "cuda/common/warp.cuh"
#include "cuda/launch.cuh"

namespace ortops::cuda {

constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

// A row's maximum only has to keep the probabilities in range, so it may lag by this much. The
// sums then seldom need rescaling.
constexpr float kRescaleThreshold = 8.f;

// What to subtract before exponentiating: -inf minus -inf would be NaN.
ORTOPS_DEVICE float pivot(float max) { return max == -INFINITY ? 0.f : max; }

// Rounding toward zero keeps a type's lowest number finite. A row that a mask of those hides
// altogether then gets the mean of V, as in an unfused model.
ORTOPS_DEVICE float to_log2(float score) { return __fmul_rz(score, kLog2E); }

ORTOPS_DEVICE float sigmoid(float x) { return __fdividef(1.f, 1.f + ptx::exp2(-kLog2E * x)); }

struct RowPlace {
  int query;  // within the sequence
  int head;
};

ORTOPS_DEVICE RowPlace place_of(const Params& p, int kv_head, int row) {
  const int query = p.by_group.quotient(row);
  return {query, row + (kv_head - query) * p.group_size};
}

// Rows past the tile's end repeat its last one. They can then be loaded without a condition, and
// never force a mask or a rescale.
ORTOPS_DEVICE RowPlace place_in(const Params& p, const RowTile& tile, int row) {
  return place_of(p, tile.kv_head, tile.first_row + lesser(row, tile.rows - 1));
}

// Of a row in `output` and `lse`, counted in heads.
ORTOPS_DEVICE int output_row(const Params& p, const Sequence& s, RowPlace place) {
  return (s.first_token + place.query) * p.heads + place.head;
}

ORTOPS_DEVICE QuerySource source_of(const Sequence& s, int query) {
  return {s.first_token + query, position_of(s, query)};
}

// The same in a prefill kernel, whose sequence may be made of others' queries.
ORTOPS_DEVICE QuerySource source_of(const Params& p, const Sequence& s, int query) {
  return p.query_sources ? p.query_sources[s.first_token + query] : source_of(s, query);
}

ORTOPS_DEVICE RowTile make_row_tile(const Params& p, const Sequence& s, int first_row, int rows,
                                    int kv_head = 0) {
  rows = lesser(rows, s.queries * p.group_size - first_row);
  const int first = place_of(p, 0, first_row).query,
            last = place_of(p, 0, first_row + rows - 1).query;
  return {s, first_row, rows, visible_keys(p, s, first, last), kv_head};
}

struct Normalizer {
  float factor;  // from the weighted sum of values to the output
  float lse;
};

// The sink joins the softmax here, and so exactly once.
ORTOPS_DEVICE Normalizer normalize(const Params& p, float sink, float max, float sum) {
  sink *= kLog2E;
  const float top = pivot(fmaxf(max, sink));
  const float weight = ptx::exp2(max - top);
  const float denominator = sum * weight + ptx::exp2(sink - top);
  return {denominator == 0.f ? 0.f : __fdividef(weight * p.output_scale, denominator),
          (top + __log2f(denominator)) * kLn2};
}

// Writes the outputs of the tokens that no valid sequence owns: zero for padding, and NaN after a
// fault. Whole warps call it. Their lanes are spread out, so that a run of padding falls to many.
ORTOPS_DEVICE void fill_unowned_outputs(const Params& p, int thread, int threads) {
  const int64_t bytes = bytes_of(p.output_format, int64_t{p.heads} * p.value_size);
  const int warps = threads / 32;
  for (int64_t first = thread / 32; first < p.lengths.tokens; first += threads) {
    const int64_t mine = first + int64_t{lane_index()} * warps;
    uint32_t unowned =
        __ballot_sync(kAllLanes, mine < p.lengths.tokens && !owns(owner_of(p, mine), mine));
    for (; unowned; unowned &= unowned - 1) {
      const int64_t token = first + int64_t{__ffs(unowned) - 1} * warps;
      const uint32_t fill = is_padding(p, token) ? 0 : ~0u;  // all ones are NaN in every format
      uint8_t* row = static_cast<uint8_t*>(p.output) + token * bytes;
      const bool wide = (reinterpret_cast<uintptr_t>(row) | bytes) % 16 == 0;
#pragma unroll 1
      for (int i = lane_index(); i < (wide ? bytes / 16 : bytes); i += 32) {
        if (wide) reinterpret_cast<uint4*>(row)[i] = {fill, fill, fill, fill};
        if (!wide) row[i] = fill;
      }
#pragma unroll 1
      for (int head = lane_index(); p.lse && head < p.heads; head += 32)
        p.lse[token * p.heads + head] = fill ? NAN : -INFINITY;
    }
  }
}

// Scale, softcap and bias at full precision, in natural units.
ORTOPS_DEVICE float full_score(const Params& p, const Sequence& s, RowPlace place, int key,
                               float dot) {
  const float score =
      p.softcap > 0.f ? p.softcap * tanhf(dot * p.scale / p.softcap) : dot * p.scale;
  if (!p.bias.data) return score;
  return score + load_float(p.format, p.bias.data,
                            p.bias.index(s.index, place.head, place.query) + s.origin + key);
}

}  // namespace ortops::cuda
