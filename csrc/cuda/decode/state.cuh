// Softmax states: what a warp or a block has after its share of the keys, and how they merge into
// the output.
#pragma once

#include "cuda/common/mask.cuh"
#include "cuda/decode/scheduler.cuh"

namespace ortops::cuda {

// kCount channels of one row's softmax state. In memory a row is its weighted sum of values, then
// the maximum and the sum of weights.
template <int kCount>
struct StateSlice {
  float values[kCount] = {};
  float max = -INFINITY;
  float sum = 0.f;

  ORTOPS_DEVICE static StateSlice load(const float* row, int channel, int stats) {
    StateSlice slice;
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float4 four = *reinterpret_cast<const float4*>(row + channel + i);
      memcpy(slice.values + i, &four, sizeof(four));
    }
    const float2 max_and_sum = *reinterpret_cast<const float2*>(row + stats);
    slice.max = max_and_sum.x;
    slice.sum = max_and_sum.y;
    return slice;
  }

  template <int kOthers>
  ORTOPS_DEVICE void absorb(const StateSlice (&others)[kOthers]) {
    float top = max;
#pragma unroll
    for (const StateSlice& other : others) top = fmaxf(top, other.max);
    const float own = ptx::exp2(max - pivot(top));
    max = top;
    sum *= own;
#pragma unroll
    for (float& value : values) value *= own;
#pragma unroll
    for (const StateSlice& other : others) {
      const float weight = ptx::exp2(other.max - pivot(top));
      sum += weight * other.sum;
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] += weight * other.values[i];
    }
  }

  // Absorbs load(k) for k = first, first + step, .. below `end`, kInFlight at a time.
  template <int kInFlight, class Load>
  ORTOPS_DEVICE void gather(int first, int end, int step, Load load) {
#pragma unroll 1
    for (int k = first; k < end; k += kInFlight * step) {
      StateSlice loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (k + i * step < end) loaded[i] = load(k + i * step);
      }
      absorb(loaded);
    }
  }
};

// Where a state slice ends up. Making one reads only the operator's inputs.
template <int kCount>
class OutputSlice {
 public:
  ORTOPS_DEVICE OutputSlice(const Params& p, const KeySplit& split, int row, int channel)
      : p_(p), channel_(channel) {
    const Sequence& s = split.tile.sequence;
    const RowPlace place = place_in(p, split.tile, row);
    const int token = s.first_token + place.query;
    sequence_ = s.index;
    own_row_ = place.query * p.heads + place.head;
    row_ = output_row(p, s, place);
    sink_ = p.sink(place.head);
#pragma unroll
    for (float& gate : gates_) gate = 1.f;
    if (!p.gate.data) return;
    const int64_t at = p.gate.index(token, place.head);
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      gates_[i] = load_float(p.format, p.gate.data, at + lesser(channel + i, p.value_size - 1));
#pragma unroll
    for (float& gate : gates_) gate = sigmoid(gate);
  }

  ORTOPS_DEVICE void store(StateSlice<kCount> state) const {
    if (p_.prefixes.parts) add_shared_prefix(state);
    const Normalizer normalizer = normalize(p_, sink_, state.max, state.sum);
#pragma unroll
    for (int i = 0; i < kCount; ++i) state.values[i] *= normalizer.factor * gates_[i];
    const int64_t at = int64_t{row_} * p_.value_size + channel_;
    if (p_.format != Format::kFloat32 &&
        (reinterpret_cast<uintptr_t>(p_.output) | p_.value_size * 2) % 8 == 0) {
      const auto pair = [&](int i) {
        const float low = state.values[i], high = state.values[i + 1];
        return p_.format == Format::kFloat16 ? pack<Half>(low, high) : pack<BFloat>(low, high);
      };
#pragma unroll
      for (int i = 0; i < kCount; i += 4)
        static_cast<uint2*>(p_.output)[(at + i) >> 2] = {pair(i), pair(i + 2)};
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (channel_ + i < p_.value_size)
          store_float(p_.format, p_.output, at + i, state.values[i]);
      }
    }
    if (p_.lse && channel_ == 0) p_.lse[row_] = normalizer.lse;
  }

 private:
  // A normalized output is a state whose maximum is its log-sum-exp, and whose sum is 1.
  ORTOPS_DEVICE void add_shared_prefix(StateSlice<kCount>& state) const {
    constexpr int kInFlight = 16 / kCount;
    const PrefixStates::Part part = p_.prefixes.parts[sequence_];
#pragma unroll 1
    for (int first = 0; first < part.splits; first += kInFlight) {
      StateSlice<kCount> splits[kInFlight];
      uint2 words[kInFlight][kCount / 4];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int token = part.first_token + lesser(first + i, part.splits - 1) * part.stride;
        const int64_t row = int64_t{token} * p_.heads + own_row_;
        splits[i].max = p_.prefixes.lse[row];
#pragma unroll
        for (int c = 0; c < kCount / 4; ++c)
          words[i][c] = static_cast<const uint2*>(
              p_.prefixes.output)[((row * p_.value_size + channel_) >> 2) + c];
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        splits[i].max = first + i < part.splits ? splits[i].max * kLog2E : -INFINITY;
        splits[i].sum = 1.f;
#pragma unroll
        for (int c = 0; c < kCount; c += 2) {
          const uint32_t word = c % 4 ? words[i][c / 4].y : words[i][c / 4].x;
          const float2 pair =
              p_.format == Format::kFloat16 ? unpack<Half>(word) : unpack<BFloat>(word);
          splits[i].values[c] = pair.x;
          splits[i].values[c + 1] = pair.y;
        }
      }
      state.absorb(splits);
    }
  }

  const Params& p_;
  int sequence_, own_row_;  // the latter counts from the sequence's first
  int row_, channel_;
  float sink_, gates_[kCount];
};

// Writes the states of a warp's 16 rows from its accumulators, which have the columns from
// `first_column` on. Rows are kWidth + 4 floats apart.
template <int kWidth, int kBlocks, class Softmax>
ORTOPS_DEVICE void write_states(float* states, const RowTile& tile, int first_row, int first_column,
                                const float (&output)[kBlocks][4], const Softmax& softmax) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float2 max_and_sum = softmax.max_and_sum(i);
    if (lane_row(first_row, i) >= tile.rows) continue;
    float* row = states + lane_row(first_row, i) * (kWidth + 4);
    float2* pairs = reinterpret_cast<float2*>(row + first_column) + lane_index() % 4;
#pragma unroll
    for (int n = 0; n < kBlocks; ++n) pairs[n * 4] = {output[n][2 * i], output[n][2 * i + 1]};
    if (first_column == 0 && lane_index() % 4 == 0)
      *reinterpret_cast<float2*>(row + kWidth) = max_and_sum;
  }
}

// States in shared memory, one set for each warp that has seen a part of the split's keys.
struct WarpStates {
  const float* first;
  int width;  // channels, a multiple of 4; rows are `width + 4` floats apart
  int count;
  int stride;
};

// Merges the warps' states into the output, or into this block's partial states.
ORTOPS_DEVICE void finish_split(const Params& p, const SplitPlan& schedule, const KeySplit& split,
                                const WarpStates& warps) {
  const int slices = warps.width / 4, stats = schedule.state_width - 4;
  float* partials = partial_states(schedule, blockIdx.y, split.is_first);
#pragma unroll 1
  for (unsigned i = threadIdx.x; i < split.tile.rows * slices; i += blockDim.x) {
    const int row = i / slices, channel = i % slices * 4;
    if (channel >= p.value_size) continue;
    const float* source = warps.first + row * (warps.width + 4);
    StateSlice<4> state;
    state.gather<8>(0, warps.count, 1, [&](int w) {
      return state.load(source + w * warps.stride, channel, warps.width);
    });
    if (split.is_whole) {
      OutputSlice<4>(p, split, row, channel).store(state);
    } else {
      float* target = partials + row * schedule.state_width;
      *reinterpret_cast<float4*>(target + channel) = bit_cast<float4>(state.values);
      if (channel == 0) *reinterpret_cast<float2*>(target + stats) = {state.max, state.sum};
    }
  }
}

}  // namespace ortops::cuda
