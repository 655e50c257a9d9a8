// The online softmax of a warp's 16 rows, in the accumulator layout that mma and wgmma share: lane
// 4g+t has rows g and g+8, and of each block n of 8 keys the keys 2t and 2t+1.
#pragma once

#include "cuda/common/chunk.cuh"
#include "cuda/common/rows.cuh"

namespace ortops::cuda {

// A bit for each key of a tile. Keys that only some rows see, by position, may be set.
template <int kKeys>
struct alignas(16) KeyBits {
  static constexpr int kWords = ceil_div(kKeys, 32);
  uint32_t words[kWords];

  ORTOPS_DEVICE bool all() const {
    uint32_t common = kKeys % 32 ? words[kWords - 1] | ~0u << kKeys % 32 : words[kWords - 1];
#pragma unroll
    for (int w = 0; w < kWords - 1; ++w) common &= words[w];
    return common == ~0u;
  }
};

template <class T, int kKeys>
class Softmax {
 public:
  using Scores = float[kKeys / 8][4];
  using Probabilities = uint32_t[kKeys / 16][4];

  // The warp has the tile's rows from `first_row` on.
  ORTOPS_DEVICE void start(const Params& p, const RowTile& tile, int first_row) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      // Rows past the tile's end repeat its last one, so that they never force a mask.
      const int row = tile.first_row + lesser(row_of(first_row, i), tile.rows - 1);
      seen_[i] = visible_keys(p, tile.sequence, place_of(p, 0, row).query);
      max_[i] = -INFINITY;
      sum_[i] = 0.f;
    }
  }

  // What `cap` leaves to be multiplied; that happens in the exponent's own fma.
  ORTOPS_DEVICE static float factor_of(const Params& p) {
    return (p.softcap > 0.f ? p.softcap : p.scale) * kLog2E;
  }

  ORTOPS_DEVICE static void cap(const Params& p, Scores& scores) {
    if (!(p.softcap > 0.f)) return;
    const float factor = __fdividef(p.scale, p.softcap);
    each(scores, [&](float& score, int, int) { score = ptx::tanh(score * factor); });
  }

  // Applies `factor_of` too.
  ORTOPS_DEVICE static void add_bias(const Params& p, const RowTile& tile, int kv_head,
                                     int first_row, int first_key, Scores& scores) {
    const Sequence& s = tile.sequence;
    const int mine = first_key + lane_index() % 4 * 2;
    const T* rows[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = lesser(row_of(first_row, i), tile.rows - 1);
      const RowPlace place = place_of(p, kv_head, tile.first_row + row);
      rows[i] = static_cast<const T*>(p.bias.data) +
                p.bias.index(s.index, place.head, place.query) + s.origin + mine;
    }
    const float factor = factor_of(p);
    each(scores, [&](float& score, int i, int key) {
      score = score * factor + (mine + key < tile.keys.end ? float(rows[i][key]) * kLog2E : 0.f);
    });
  }

  // Only the first lane's `visible` counts.
  ORTOPS_DEVICE bool sees_all(int first_key, const KeyBits<kKeys>& visible) const {
    const bool inside = seen_[1].begin <= first_key && first_key + kKeys <= seen_[0].end;
    return __all_sync(kAllLanes, inside && (lane_index() > 0 || visible.all()));
  }

  ORTOPS_DEVICE void mask(int first_key, const KeyBits<kKeys>& visible, Scores& scores) const {
    if (sees_all(first_key, visible)) return;
    uint32_t bits[2][KeyBits<kKeys>::kWords];
#pragma unroll
    for (int e = 0; e < 2 * KeyBits<kKeys>::kWords; ++e) {
      const int i = e % 2, w = e / 2;
      const auto from = [&](int key) {
        return __funnelshift_lc(0, ~0u, max(key - first_key - 32 * w, 0));
      };
      const uint32_t shown = uniform(visible.words[w]);
      bits[i][w] = (shown & from(seen_[i].begin) & ~from(seen_[i].end)) >> lane_index() % 4 * 2;
    }
    each(scores, [&](float& score, int i, int key) {
      if (!(bits[i][key / 32] >> key % 32 & 1)) score = -INFINITY;
    });
  }

  // Raises the maxima to these scores' if one lags too far, and says so. `rescale` then has the
  // factors that bring earlier sums along.
  ORTOPS_DEVICE bool update_row_max(const Scores& scores, float factor, float (&rescale)[2]) {
    float parts[8];  // a row has four, so that no maximum waits for the one before
#pragma unroll
    for (int e = 0; e < kKeys / 2; ++e)
      parts[e % 8] = e < 8 ? scores[e / 4][e % 4] : fmaxf(parts[e % 8], scores[e / 4][e % 4]);
    float tops[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float* own = parts + 2 * i;
      tops[i] = fmaxf(fmaxf(own[0], own[1]), fmaxf(own[4], own[5])) * factor;
      rescale[i] = 1.f;
    }
    if (!__any_sync(kAllLanes, (tops[0] > max_[0] + kRescaleThreshold) |
                                   (tops[1] > max_[1] + kRescaleThreshold)))
      return false;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float top = fmaxf(max_[i], lane_max(tops[i], 1, 4));
      rescale[i] = ptx::exp2(max_[i] - pivot(top));
      max_[i] = top;
      sum_[i] *= rescale[i];
    }
    return true;
  }

  // Follows `update_row_max`.
  ORTOPS_DEVICE void exponentiate(Scores& scores, float factor, Probabilities& weights) {
    each(scores, [&](float& score, int i, int) {
      score = ptx::exp2(score * factor - pivot(max_[i]));
      sum_[i] += score;
    });
    narrow(scores, weights);
  }

  // Weighs by the maxima so far, which seldom need to move, and says whether that was right. If
  // not, `update_row_max` and `exponentiate` must follow. A row that has no maximum yet gets Inf or
  // NaN here.
  ORTOPS_DEVICE bool try_exponentiate(const Scores& scores, float factor, Probabilities& weights) {
    constexpr float kLargestSum = 1 << 15;  // it bounds the weights, which must fit float16
    float sums[2];
#pragma unroll
    for (int e = 0; e < kKeys / 4; ++e) {
      const int i = e % 2;
      const float low = ptx::exp2(scores[e / 2][2 * i] * factor - max_[i]);
      const float high = ptx::exp2(scores[e / 2][2 * i + 1] * factor - max_[i]);
      sums[i] = e < 2 ? low + high : sums[i] + low + high;
      weights[e / 4][e % 4] = pack<T>(low, high);
    }
    if (!__all_sync(kAllLanes, sums[0] + sums[1] <= kLargestSum)) return false;
    sum_[0] += sums[0];
    sum_[1] += sums[1];
    return true;
  }

  ORTOPS_DEVICE static void narrow(const Scores& scores, Probabilities& weights) {
#pragma unroll
    for (int e = 0; e < kKeys / 4; ++e) {
      const float (&block)[4] = scores[e / 2];
      weights[e / 4][e % 4] = pack<T>(block[e % 2 * 2], block[e % 2 * 2 + 1]);
    }
  }

  ORTOPS_DEVICE float2 max_and_sum(int i) const { return {max_[i], lane_sum(sum_[i], 1, 4)}; }

  // Writes the log-sum-exp, and gives the factors that normalize the output.
  ORTOPS_DEVICE void finish(const Params& p, const RowTile& tile, int kv_head, int first_row,
                            float (&factors)[2]) const {
    if (!p.sinks && !p.zero_sink && !p.lse) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float sum = max_and_sum(i).y;
        factors[i] = sum == 0.f ? 0.f : __fdividef(p.output_scale, sum);
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = row_of(first_row, i);
      const RowPlace place = place_of(p, kv_head, tile.first_row + row);
      const float2 state = max_and_sum(i);
      const Normalizer normalizer = normalize(p, p.sink(place.head), state.x, state.y);
      factors[i] = normalizer.factor;
      if (p.lse && row < tile.rows && lane_index() % 4 == 0) {
        p.lse[int64_t{tile.sequence.first_token + place.query} * p.heads + place.head] =
            normalizer.lse;
      }
    }
  }

 private:
  ORTOPS_DEVICE static int row_of(int first_row, int i) {
    return first_row + lane_index() / 4 + 8 * i;
  }

  // Calls change(score, which row, key relative to the lane's first).
  template <class Change>
  ORTOPS_DEVICE static void each(Scores& scores, Change change) {
#pragma unroll
    for (int e = 0; e < kKeys / 2; ++e) change(scores[e / 4][e % 4], e / 2 % 2, e / 4 * 8 + e % 2);
  }

  KeyRange seen_[2];
  float max_[2], sum_[2];
};

template <int kBlocks>
ORTOPS_DEVICE void scale_rows(float (&output)[kBlocks][4], const float (&factors)[2]) {
#pragma unroll
  for (int e = 0; e < kBlocks * 4; ++e) output[e / 4][e % 4] *= factors[e / 2 % 2];
}

}  // namespace ortops::cuda
