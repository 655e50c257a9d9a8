// From softmax states to outputs. Scores and their maxima are in units of log2.
#pragma once

#include "attention/mask.h"
#include "cuda/launch.cuh"
#include "cuda/warp.cuh"

namespace ortops::cuda {

constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

// What to subtract before exponentiating: -inf minus -inf would be NaN.
ORTOPS_DEVICE float pivot(float max) { return max == -INFINITY ? 0.f : max; }

ORTOPS_DEVICE float sigmoid(float x) { return __fdividef(1.f, 1.f + ptx::exp2(-kLog2E * x)); }

struct RowPlace {
  int query;  // within the sequence
  int head;
};

ORTOPS_DEVICE RowPlace place_of(const Job& p, int kv_head, int row) {
  const int query = p.group_size == 1 ? row : __umul64hi(row, p.group_reciprocal);
  return {query, row + (kv_head - query) * p.group_size};
}

// Scale, softcap and bias at full precision, in natural units.
ORTOPS_DEVICE float full_score(const Job& p, const Sequence& s, RowPlace place, int key,
                               float dot) {
  const float score =
      p.softcap > 0.f ? p.softcap * tanhf(dot * p.scale / p.softcap) : dot * p.scale;
  if (!p.bias.data) return score;
  return score + load(p.format, p.bias.data,
                      p.bias.index(s.index, place.head, place.query) + s.origin + key);
}

ORTOPS_DEVICE RowTile make_row_tile(const Job& p, const Sequence& s, int first_row, int rows) {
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
ORTOPS_DEVICE Normalizer normalize(const Job& p, int head, float max, float sum) {
  const float sink = p.sink(head) * kLog2E;
  const float top = pivot(fmaxf(max, sink));
  const float weight = ptx::exp2(max - top);
  const float denominator = sum * weight + ptx::exp2(sink - top);
  return {denominator == 0.f ? 0.f : __fdividef(weight * p.output_scale, denominator),
          (top + __log2f(denominator)) * kLn2};
}

// Zeroes the outputs of padding and of sequences with a fault. `threads` threads call it.
ORTOPS_DEVICE void clear_unowned_outputs(const Job& p, int64_t thread, int64_t threads) {
  const int64_t bytes = bytes_of(p.format, int64_t{p.heads} * p.value_size);
  for (int64_t token = thread / 32; token < p.lengths.tokens; token += threads / 32) {
    if (owns(owner_of(p, token), token)) continue;
    uint8_t* row = static_cast<uint8_t*>(p.output) + token * bytes;
    if ((reinterpret_cast<uintptr_t>(row) | bytes) % 16 == 0) {
      for (int i = lane_index(); i < bytes / 16; i += 32) reinterpret_cast<uint4*>(row)[i] = {};
    } else {
      for (int i = lane_index(); i < bytes; i += 32) row[i] = 0;
    }
    for (int head = lane_index(); p.lse && head < p.heads; head += 32) {
      p.lse[token * p.heads + head] = -INFINITY;
    }
  }
}

}  // namespace ortops::cuda
