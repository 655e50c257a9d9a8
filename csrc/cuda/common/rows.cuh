// From softmax states to outputs. Scores and their maxima are in units of log2.
#pragma once

#include "attention/mask.h"
#include "cuda/common/warp.cuh"
#include "cuda/launch.cuh"

namespace ortops::cuda {

constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

// A maximum only has to keep the weights in range, so it may lag by this much. Sums then seldom
// need rescaling.
constexpr float kRescaleThreshold = 8.f;

// What to subtract before exponentiating: -inf minus -inf would be NaN.
ORTOPS_DEVICE float pivot(float max) { return max == -INFINITY ? 0.f : max; }

ORTOPS_DEVICE float sigmoid(float x) { return __fdividef(1.f, 1.f + ptx::exp2(-kLog2E * x)); }

struct RowPlace {
  int query;  // within the sequence
  int head;
};

ORTOPS_DEVICE RowPlace place_of(const Params& p, int kv_head, int row) {
  const int query = p.by_group.quotient(row);
  return {query, row + (kv_head - query) * p.group_size};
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

ORTOPS_DEVICE RowTile make_row_tile(const Params& p, const Sequence& s, int first_row, int rows) {
  rows = lesser(rows, s.queries * p.group_size - first_row);
  const int first = place_of(p, 0, first_row).query;
  return {s, first_row, rows,
          visible_keys(p, s, first, place_of(p, 0, first_row + rows - 1).query)};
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

// Zeroes the outputs of padding and of sequences with a fault. Whole warps call it; each lane looks
// at a token, spread out so that a run of padding falls to many warps.
ORTOPS_DEVICE void clear_unowned_outputs(const Params& p, int thread, int threads,
                                         bool checks_ids = true) {
  const int64_t bytes = bytes_of(p.format, int64_t{p.heads} * p.value_size);
  const int warps = threads / 32;
  for (int64_t first = thread / 32; first < p.lengths.tokens; first += threads) {
    const int64_t mine = first + int64_t{lane_index()} * warps;
    uint32_t unowned = __ballot_sync(
        kAllLanes, mine < p.lengths.tokens && !owns(owner_of(p, mine, checks_ids), mine));
    for (; unowned; unowned &= unowned - 1) {
      const int64_t token = first + int64_t{__ffs(unowned) - 1} * warps;
      uint8_t* row = static_cast<uint8_t*>(p.output) + token * bytes;
      const bool wide = (reinterpret_cast<uintptr_t>(row) | bytes) % 16 == 0;
#pragma unroll 1
      for (int i = lane_index(); i < (wide ? bytes / 16 : bytes); i += 32) {
        if (wide) reinterpret_cast<uint4*>(row)[i] = {};
        if (!wide) row[i] = 0;
      }
#pragma unroll 1
      for (int head = lane_index(); p.lse && head < p.heads; head += 32)
        p.lse[token * p.heads + head] = -INFINITY;
    }
  }
}

}  // namespace ortops::cuda
