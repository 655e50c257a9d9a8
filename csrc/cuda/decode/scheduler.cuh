// Deals out keys on the device, so that the launch needs no lengths.
//
// All the keys of all sequences lie on one line, in chunks, and each team of blocks takes an equal
// share of it. The members of a team walk the same keys for neighbouring KV heads or row tiles,
// which keeps their reads close in memory and in time. A unit is one team's worth of heads and
// tiles over one sequence. Only a block's first and last piece can be part of a unit; their states
// go to `Split::partials`, and the join kernel, which walks the same line, finishes them.
#pragma once

#include "cuda/common/chunk.cuh"
#include "cuda/common/rows.cuh"

namespace ortops::cuda {

constexpr int kUnitOverhead = 2;  // chunks that starting and finishing a piece is worth
constexpr int kSmallestShare = 2;

// The whole line, cut as evenly as chunks allow. Equal sequences are then cut at their ends.
struct StreamKRange {
  uint64_t length;
  uint32_t teams;  // that get a share

  ORTOPS_DEVICE int64_t start_of(uint32_t team) const {
    return length * lesser(team, teams) / teams;
  }
  ORTOPS_DEVICE int team_at(int64_t position) const {
    return (uint64_t(position + 1) * teams - 1) / length;
  }
};

struct KeySplit {
  RowTile tile;  // with this piece's keys
  int kv_head;
  bool is_whole;
  bool is_first;  // of its unit
  int unit_chunks;
  int64_t unit_start;
};

// A block has two places for partial states: one for a unit that it continues, one for a unit that
// it begins.
ORTOPS_DEVICE float* partial_states(const SplitPlan& schedule, int team, bool is_first) {
  const int place = (team * schedule.team_size + blockIdx.x) * 2 + is_first;
  return schedule.partials + (int64_t{place} << schedule.tile_rows_log2) * schedule.state_width;
}

// Starts a piece's first keys on their way to L2.
ORTOPS_DEVICE void prefetch_keys(const Params& p, const SplitPlan& schedule,
                                 const KeySplit& split) {
  const RowTile& tile = split.tile;
  const Cache& cache = threadIdx.x % 2 ? p.value : p.key;
  if (p.latent && threadIdx.x % 2) return;
  const int bytes = bytes_of(cache.format, cache.width);
  const int end = lesser(tile.keys.end, tile.keys.begin + schedule.prefetched_keys);
#pragma unroll 1
  for (int key = tile.keys.begin + threadIdx.x / 2; key < end; key += blockDim.x / 2) {
    const int slot = slot_of(p, tile.sequence, key);
    if (slot == kNoSlot) continue;
    const uint8_t* row = cache.row(slot, split.kv_head);
#pragma unroll 1
    for (int byte = 0; byte < bytes; byte += 128) ptx::prefetch_line(row + byte);
  }
}

// Lives in shared memory, and the whole block calls its methods.
class SplitScheduler {
 public:
  ORTOPS_DEVICE void start(const Params& p, const SplitPlan& schedule) {
    assign(p, schedule, survey(p, schedule));
  }

  // Begins the kernel and starts the walk. Lengths are nearly always settled long before the
  // previous kernel ends, so it finds the first piece and prefetches its keys ahead of the wait,
  // and afterwards only confirms what it read.
  ORTOPS_DEVICE void start_early(const Params& p, const SplitPlan& schedule) {
    bool waited = p.lengths.batch > blockDim.x || p.mask.spans;
    if (waited) ptx::begin_kernel();
    Load guess{};
#pragma unroll 1
    for (bool guessed = false;; guessed = waited = true) {
      const Survey found = survey(p, schedule);
      if (guessed && !__syncthreads_or(!(found.first == guess))) return;
      assign(p, schedule, found);
      if (has_split()) prefetch_keys(p, schedule, split());
      if (waited) return;
      guess = found.first;
      ptx::begin_kernel();
    }
  }

  ORTOPS_DEVICE void advance(const Params& p, const SplitPlan& schedule) {
    __syncthreads();
    if (threadIdx.x == 0) state().seek(p, schedule);
    __syncthreads();
  }

  // The vote does for a condition what `uniform` does for a number.
  ORTOPS_DEVICE bool has_split() { return __any_sync(kAllLanes, state().has_split); }
  ORTOPS_DEVICE const KeySplit& split() { return state().split; }
  ORTOPS_DEVICE const StreamKRange& line() { return state().line; }

 private:
  struct Load {
    Sequence sequence;
    int first_chunk, chunks, tiles, units;

    ORTOPS_DEVICE int64_t cost() const { return int64_t{units} * (chunks + kUnitOverhead); }

    // The other fields follow from these.
    ORTOPS_DEVICE bool operator==(const Load& other) const {
      const Sequence &a = sequence, &b = other.sequence;
      return (a.first_token == b.first_token) & (a.queries == b.queries) & (a.past == b.past) &
             (a.total == b.total) & (a.origin == b.origin) & (a.first_slot == b.first_slot) &
             (units == other.units);
    }
  };

  // A thread's run of sequences.
  struct Survey {
    Load first;
    int64_t cost;
  };

  ORTOPS_DEVICE static Survey survey(const Params& p, const SplitPlan& schedule) {
    const int batch = p.lengths.batch;
    const int run = batch <= blockDim.x ? 1 : ceil_div<unsigned>(batch, blockDim.x);
    const int first = threadIdx.x * run;
    Survey found{};
#pragma unroll 1
    for (int b = lesser(first + run, batch) - 1; b >= first; --b) {
      found.first = load_of(p, schedule, b);
      found.cost += found.first.cost();
    }
    return found;
  }

  ORTOPS_DEVICE void assign(const Params& p, const SplitPlan& schedule, const Survey& mine) {
    const Scan scan = block_scan(mine.cost, lesser<int>(p.lengths.batch, blockDim.x));
    const StreamKRange line{uint64_t(scan.total),
                            uint32_t(lesser<int64_t>(
                                greater<int64_t>(scan.total / kSmallestShare, 1), schedule.teams))};
    const int64_t position = line.start_of(blockIdx.y);
    if (threadIdx.x == 0 && position >= scan.total) state().has_split = false;
    if (scan.before <= position && position < scan.before + mine.cost) {
      State found{mine.first, scan.before, position, line.start_of(blockIdx.y + 1), line};
      found.seek(p, schedule);
      state() = found;
    }
    __syncthreads();
  }

  ORTOPS_DEVICE static Load load_of(const Params& p, const SplitPlan& schedule, int b) {
    const Sequence s = sequence_at(p, b);
    if (s.queries == 0 || schedule.routing.is_prefill(s)) return {s};
    const KeyRange keys = visible_keys(p, s, 0, s.queries - 1);
    const int first_chunk = keys.begin >> schedule.chunk_keys_log2;
    const int chunks = greater(((keys.end - 1) >> schedule.chunk_keys_log2) + 1 - first_chunk, 1);
    const int tiles = ((s.queries * p.group_size - 1) >> schedule.tile_rows_log2) + 1;
    const int members = tiles * p.kv_heads;
    const int units =
        members <= schedule.team_size ? 1 : ceil_div<unsigned>(members, schedule.team_size);
    return {s, first_chunk, chunks, tiles, units};
  }

  struct State {
    Load load;
    int64_t load_start, position, end;
    StreamKRange line;
    KeySplit split;
    bool has_split;

    ORTOPS_DEVICE void seek(const Params& p, const SplitPlan& schedule) {
      has_split = false;
      while (position < end && !has_split) {
        if (position < load_start + load.cost()) {
          has_split = take_unit(p, schedule);
        } else if (load.sequence.index + 1 == p.lengths.batch) {
          return;  // an early read met lengths that were changing
        } else {
          load_start += load.cost();
          load = load_of(p, schedule, load.sequence.index + 1);
        }
      }
    }

    // Moves past the unit at `position`; says whether this block has a piece of it.
    ORTOPS_DEVICE bool take_unit(const Params& p, const SplitPlan& schedule) {
      const int unit_cost = load.chunks + kUnitOverhead;
      const int unit = load.units == 1 ? 0 : uint64_t(position - load_start) / unsigned(unit_cost);
      const int64_t unit_start = load_start + int64_t{unit} * unit_cost;
      const int first = position - unit_start;
      int last = lesser<int64_t>(end - unit_start, load.chunks);
      position = unit_start + unit_cost;
      if (p.batch_invariant) {  // where a unit is cut would depend on the others
        if (first > 0) return false;
        last = load.chunks;
      }
      const unsigned member = unit * schedule.team_size + blockIdx.x;
      if (first >= load.chunks || member >= load.tiles * p.kv_heads) return false;

      const int kv_head = load.tiles == 1 ? member : member / load.tiles;
      const int first_row = (member - kv_head * load.tiles) << schedule.tile_rows_log2;
      RowTile tile = make_row_tile(p, load.sequence, first_row, 1 << schedule.tile_rows_log2);
      tile.keys.begin =
          greater(tile.keys.begin, (load.first_chunk + first) << schedule.chunk_keys_log2);
      tile.keys.end = lesser(tile.keys.end, (load.first_chunk + last) << schedule.chunk_keys_log2);
      split = {tile,       kv_head,     first == 0 && last == load.chunks,
               first == 0, load.chunks, unit_start};
      return true;
    }
  };

  // Shared variables may not have initializers, and Sequence has some.
  ORTOPS_DEVICE State& state() { return *reinterpret_cast<State*>(bytes_); }
  alignas(State) uint8_t bytes_[sizeof(State)];
};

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
    const RowPlace place = place_of(p, split.kv_head, split.tile.first_row + row);
    const int token = split.tile.sequence.first_token + place.query;
    row_ = token * p.heads + place.head;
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
  const Params& p_;
  int row_, channel_;
  float sink_, gates_[kCount];
};

// States in shared memory, one set for each warp that has seen a part of the piece's keys.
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
