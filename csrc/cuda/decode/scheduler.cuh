// The split scheduler: it divides the keys among the blocks on the device, as stream-K does, so
// that the launch needs no lengths.
//
// All keys of all sequences lie end to end in one range, in chunks, and each team of blocks takes
// an equal share of it. The members of a team walk the same keys for neighbouring KV heads or row
// tiles, which keeps their reads close in memory and in time. A unit is one team's worth of heads
// and tiles over one sequence, and a split is a block's part of a unit. Only a block's first and
// last split can be partial. Their states go to `SplitPlan::partials`, and the combine kernel,
// which walks the same range, finishes them. There are no atomics, so results repeat bit for bit.
#pragma once

#include "cuda/common/chunk.cuh"
#include "cuda/common/rows.cuh"

namespace ortops::cuda {

constexpr int kUnitOverhead = 2;  // chunks that starting and finishing a split is worth
constexpr int kSmallestShare = 2;

// The whole range, cut as evenly as chunks allow. Equal sequences are then cut at their ends.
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
  RowTile tile;  // with this split's keys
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

// Starts a split's first keys on their way to L2.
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
    const uint8_t* row = cache.row(slot, tile.kv_head);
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

  // Begins the kernel and starts the schedule. Lengths are nearly always settled long before the
  // previous kernel ends, so it finds the first split and prefetches its keys ahead of the wait,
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
  ORTOPS_DEVICE const StreamKRange& range() { return state().range; }

 private:
  // One sequence's part of the range.
  struct Load {
    Sequence sequence;
    int first_key;  // earlier ones are behind the window, or in a shared prefix
    int first_chunk, chunks, tiles, units;

    ORTOPS_DEVICE int64_t cost() const { return int64_t{units} * (chunks + kUnitOverhead); }

    // The other fields follow from these.
    ORTOPS_DEVICE bool operator==(const Load& other) const {
      const Sequence &a = sequence, &b = other.sequence;
      return (a.first_token == b.first_token) & (a.queries == b.queries) & (a.past == b.past) &
             (a.total == b.total) & (a.origin == b.origin) & (a.first_slot == b.first_slot) &
             (first_key == other.first_key) & (units == other.units);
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
    const StreamKRange range{
        uint64_t(scan.total),
        uint32_t(
            lesser<int64_t>(greater<int64_t>(scan.total / kSmallestShare, 1), schedule.teams))};
    const int64_t position = range.start_of(blockIdx.y);
    if (threadIdx.x == 0 && position >= scan.total) state().has_split = false;
    if (scan.before <= position && position < scan.before + mine.cost) {
      State found{mine.first, scan.before, position, range.start_of(blockIdx.y + 1), range};
      found.seek(p, schedule);
      state() = found;
    }
    __syncthreads();
  }

  ORTOPS_DEVICE static Load load_of(const Params& p, const SplitPlan& schedule, int b) {
    const Sequence s = read_lengths(p, b);
    if (s.queries == 0 || schedule.routing.is_prefill(s)) return {s};
    KeyRange keys = keys_in_use(p, s);
    if (p.prefixes.parts)
      keys.begin = greater(keys.begin, lesser(p.prefixes.parts[b].keys, keys.end));
    const int first_chunk = keys.begin >> schedule.chunk_keys_log2;
    const int chunks = greater(((keys.end - 1) >> schedule.chunk_keys_log2) + 1 - first_chunk, 1);
    const int tiles = ((s.queries * p.group_size - 1) >> schedule.tile_rows_log2) + 1;
    const int members = tiles * p.kv_heads;
    const int units =
        members <= schedule.team_size ? 1 : ceil_div<unsigned>(members, schedule.team_size);
    return {s, keys.begin, first_chunk, chunks, tiles, units};
  }

  struct State {
    Load load;
    int64_t load_start, position, end;
    StreamKRange range;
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

    // Moves past the unit at `position`; says whether this block has a split of it.
    ORTOPS_DEVICE bool take_unit(const Params& p, const SplitPlan& schedule) {
      const int unit_cost = load.chunks + kUnitOverhead;
      const int unit = load.units == 1 ? 0 : uint64_t(position - load_start) / unsigned(unit_cost);
      const int64_t unit_start = load_start + int64_t{unit} * unit_cost;
      const int first = position - unit_start;
      int last = lesser<int64_t>(end - unit_start, load.chunks);
      position = unit_start + unit_cost;
      if (schedule.whole_units) {
        if (first > 0) return false;
        last = load.chunks;
      }
      const unsigned member = unit * schedule.team_size + blockIdx.x;
      if (first >= load.chunks || member >= load.tiles * p.kv_heads) return false;

      const int kv_head = load.tiles == 1 ? member : member / load.tiles;
      const int first_row = (member - kv_head * load.tiles) << schedule.tile_rows_log2;
      RowTile tile =
          make_row_tile(p, load.sequence, first_row, 1 << schedule.tile_rows_log2, kv_head);
      tile.keys.begin = greater(greater(tile.keys.begin, load.first_key),
                                (load.first_chunk + first) << schedule.chunk_keys_log2);
      tile.keys.end = lesser(tile.keys.end, (load.first_chunk + last) << schedule.chunk_keys_log2);
      split = {tile, first == 0 && last == load.chunks, first == 0, load.chunks, unit_start};
      return true;
    }
  };

  // Shared variables may not have initializers, and Sequence has some.
  ORTOPS_DEVICE State& state() { return *reinterpret_cast<State*>(bytes_); }
  alignas(State) uint8_t bytes_[sizeof(State)];
};

}  // namespace ortops::cuda
