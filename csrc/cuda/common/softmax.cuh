// The online softmax of a warp's 16 rows, in the accumulator layout of mask.cuh.
#pragma once

#include "cuda/common/chunk.cuh"
#include "cuda/common/mask.cuh"

namespace ortops::cuda {

// Probabilities as the left operand of an MMA. Float8 takes the keys in the order that the lane has
// them, and prefill/sm90/fp8.cu orders V to match.
template <class Operand, int kKeys>
struct Probabilities {
  uint32_t steps[kKeys * sizeof(Operand) / 32][4];

  ORTOPS_DEVICE void assign(const float (&x)[kKeys / 8][4]) {
    const auto pair = [&](int block, int i) {
      return float2{x[block][2 * i], x[block][2 * i + 1]};
    };
#pragma unroll
    for (int e = 0; e < sizeof(steps) / 4; ++e) {
      if constexpr (sizeof(Operand) == 1) {
        steps[e / 4][e % 4] = pack_float8(pair(e / 2 * 2, e % 2), pair(e / 2 * 2 + 1, e % 2));
      } else {
        steps[e / 4][e % 4] = pack<Operand>(pair(e / 2, e % 2).x, pair(e / 2, e % 2).y);
      }
    }
  }
};

template <int kBlocks>
ORTOPS_DEVICE void scale_rows(float (&output)[kBlocks][4], const float (&factors)[2]) {
  for_each_element(output, [&](float& value, int i, int) { value *= factors[i]; });
}

// T is the activations' type, and Operand the type to which the probabilities will be rounded.
template <class T, int kKeys, class Operand = T>
class OnlineSoftmax {
 public:
  using Scores = float[kKeys / 8][4];

  // The warp has the tile's rows from `first_row` on. `scales` turn their dot products into scores.
  ORTOPS_DEVICE OnlineSoftmax(const Params& p, const RowTile& tile, int first_row, float2 scales)
      : p_(p),
        tile_(tile),
        first_row_(first_row),
        mask_(p, tile, first_row),
        scales_{scales.x, scales.y} {}

  ORTOPS_DEVICE OnlineSoftmax(const Params& p, const RowTile& tile, int first_row)
      : OnlineSoftmax(p, tile, first_row, {p.scale, p.scale}) {}

  // Whether `modify` would leave the scores of this block as they are.
  ORTOPS_DEVICE bool is_plain(int first_key, const KeyBits<kKeys>& visible) const {
    return mask_.hides_nothing(first_key, visible) & !(p_.softcap > 0.f) & !p_.bias.data;
  }

  // Softcap, bias and mask.
  ORTOPS_DEVICE void modify(Scores& scores, int first_key, const KeyBits<kKeys>& visible) const {
    if (p_.softcap > 0.f) {
      for_each_element(scores, [&](float& score, int i, int) {
        score = sizeof(T) == 2 ? ptx::tanh(score * cap_factor(i)) : tanhf(score * cap_factor(i));
      });
    }
    if (unlikely(p_.bias.data)) add_bias(scores, first_key);
    mask_.apply(scores, first_key, visible);
  }

  // Raises the maxima to these scores' if one lags too far, and says so. `rescale` then has the
  // factors that bring earlier sums along.
  ORTOPS_DEVICE bool update_row_max(const Scores& scores, float (&rescale)[2]) {
    float parts[8];  // a row has four, so that no maximum waits for the one before
#pragma unroll
    for (int e = 0; e < kKeys / 2; ++e)
      parts[e % 8] = e < 8 ? scores[e / 4][e % 4] : fmaxf(parts[e % 8], scores[e / 4][e % 4]);
    float tops[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float* own = parts + 2 * i;
      tops[i] = fmaxf(fmaxf(own[0], own[1]), fmaxf(own[4], own[5])) * factor(i) - kHeadroom;
      rescale[i] = 1.f;
    }
    if (!__any_sync(kAllLanes, (tops[0] > max_[0] + kThreshold) | (tops[1] > max_[1] + kThreshold)))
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
  ORTOPS_DEVICE void exponentiate(Scores& scores) {
    for_each_element(scores, [&](float& score, int i, int) {
      score = ptx::exp2(score * factor(i) - pivot(max_[i]));
      sum_[i] += score;
    });
  }

  // One block of keys, for a kernel that has nothing to do between the steps.
  template <int kBlocks>
  ORTOPS_DEVICE void step(Scores& scores, int first_key, const KeyBits<kKeys>& visible,
                          float (&output)[kBlocks][4]) {
    float rescale[2];
    modify(scores, first_key, visible);
    if (update_row_max(scores, rescale)) scale_rows(output, rescale);
    exponentiate(scores);
  }

  // Exponentiates by the maxima so far, which seldom need to move, and says whether that was right.
  // If not, the usual steps must follow. A row that has no maximum yet gets Inf or NaN here.
  ORTOPS_DEVICE bool try_exponentiate(const Scores& scores, Probabilities<Operand, kKeys>& result) {
    constexpr float kLargestSum = 1 << 15;  // it bounds the probabilities, which must fit float16
    float sums[2];
#pragma unroll
    for (int e = 0; e < kKeys / 4; ++e) {
      const int i = e % 2;
      const float low = ptx::exp2(scores[e / 2][2 * i] * factor(i) - max_[i]);
      const float high = ptx::exp2(scores[e / 2][2 * i + 1] * factor(i) - max_[i]);
      sums[i] = e < 2 ? low + high : sums[i] + low + high;
      result.steps[e / 4][e % 4] = pack<Operand>(low, high);
    }
    if (!__all_sync(kAllLanes, sums[0] + sums[1] <= kLargestSum)) return false;
    sum_[0] += sums[0];
    sum_[1] += sums[1];
    return true;
  }

  ORTOPS_DEVICE float2 max_and_sum(int i) const { return {max_[i], lane_sum(sum_[i], 1, 4)}; }

  // Writes the log-sum-exp, and gives the factors that normalize the output.
  ORTOPS_DEVICE void finish(float (&factors)[2]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float2 state = max_and_sum(i);
      if (!p_.sinks && !p_.zero_sink && !p_.lse) {
        factors[i] = state.y == 0.f ? 0.f : __fdividef(p_.output_scale, state.y);
        continue;
      }
      const int row = lane_row(first_row_, i);
      const RowPlace place = place_in(p_, tile_, row);
      const Normalizer normalizer = normalize(p_, p_.sink(place.head), state.x, state.y);
      factors[i] = normalizer.factor;
      if (p_.lse && row < tile_.rows && lane_index() % 4 == 0)
        p_.lse[output_row(p_, tile_.sequence, place)] = normalizer.lse;
    }
  }

 private:
  // e4m3 spans only 2^-9 to 448, so its probabilities are scaled to 2^8 and may lag little.
  static constexpr float kHeadroom = sizeof(Operand) == 1 ? 8.f : 0.f;
  static constexpr float kThreshold = sizeof(Operand) == 1 ? 0.75f : kRescaleThreshold;

  // What `modify` leaves to be multiplied. That happens in the exponent's own fma.
  ORTOPS_DEVICE float factor(int i) const { return p_.bias.data ? 1.f : unbiased_factor(i); }
  ORTOPS_DEVICE float unbiased_factor(int i) const {
    return (p_.softcap > 0.f ? p_.softcap : scales_[i]) * kLog2E;
  }

  ORTOPS_DEVICE float cap_factor(int i) const { return scales_[i] * p_.inverse_softcap; }

  ORTOPS_DEVICE void add_bias(Scores& scores, int first_key) const {
    const Sequence& s = tile_.sequence;
    const int first = s.origin + first_key;
    const T* rows[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const RowPlace place = place_in(p_, tile_, lane_row(first_row_, i));
      rows[i] = static_cast<const T*>(p_.bias.data) +
                p_.bias.index(s.index, place.head, place.query) + first;
    }
    const auto add = [&](float& score, int i, float bias) {
      score = score * unbiased_factor(i) + to_log2(bias);
    };
    if constexpr (sizeof(T) == 2 && kKeys % 32 == 0) {
      if (uniform((reinterpret_cast<uintptr_t>(p_.bias.data) / 2 | p_.bias.width | first) % 8 ==
                  0)) {
        Chunk chunks[kKeys / 16];
#pragma unroll
        for (int e = 0; e < kKeys / 16; ++e) {
          const int key = e / 2 * 32 + lane_index() % 4 * 8;
          chunks[e] = load_chunk(rows[e % 2], key, first + key < p_.bias.width);
        }
#pragma unroll
        for (int e = 0; e < kKeys / 16; ++e) {
          transpose_quad(chunks[e].pairs);
#pragma unroll
          for (int j = 0; j < 8; ++j)
            add(scores[e / 2 * 4 + j / 2][e % 2 * 2 + j % 2], e % 2, channel_of<T>(chunks[e], j));
        }
        return;
      }
    }
    const int own = lane_index() % 4 * 2;
    for_each_element(scores, [&](float& score, int i, int key) {
      add(score, i, first + own + key < p_.bias.width ? float(rows[i][own + key]) : 0.f);
    });
  }

  const Params& p_;
  const RowTile& tile_;
  const int first_row_;
  const RowMask<kKeys> mask_;
  const float scales_[2];
  float max_[2] = {-INFINITY, -INFINITY}, sum_[2] = {};
};

}  // namespace ortops::cuda
