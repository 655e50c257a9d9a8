// Finishes the units that a decode kernel cut. Each block that had a split of a unit merges an
// equal part of its rows, over all splits and always in the same order.

#include <algorithm>

#include "cuda/decode/config.h"
#include "cuda/decode/state.cuh"

namespace ortops::cuda {
namespace {

constexpr int kLargestTeam = 8;
constexpr int kMostWarps = 16;

// This block's part of one unit.
struct Part {
  KeySplit split;
  int first_team, splits;
  int begin, end;  // state slices, counted along the rows
};

ORTOPS_DEVICE Part part_of(const KeySplit& split, const StreamKRange& range, int row_slices) {
  const int first_team = range.team_at(split.unit_start);
  const int splits = range.team_at(split.unit_start + split.unit_chunks - 1) - first_team + 1;
  const int slices = split.tile.rows * row_slices;
  const int each = ceil_div<unsigned>(slices, splits), begin = (blockIdx.y - first_team) * each;
  return {split, first_team, splits, begin, lesser(begin + each, slices)};
}

template <int kCount>
ORTOPS_DEVICE StateSlice<kCount> from_lane(StateSlice<kCount> state, int distance) {
  const auto fetch = [&](float& x) { x = __shfl_xor_sync(kAllLanes, x, distance); };
#pragma unroll
  for (float& value : state.values) fetch(value);
  fetch(state.max);
  fetch(state.sum);
  return state;
}

template <int kCount>
ORTOPS_DEVICE void combine(const Params& p, const SplitPlan& schedule, const Part& part) {
  constexpr int kInFlight = kCount == 4 ? 4 : 2;
  // Threads to spare share a slice, each with some of the splits.
  int sharers_log2 = 0;
  while (sharers_log2 < 5 && kInFlight << sharers_log2 < part.splits &&
         (part.end - part.begin) << (sharers_log2 + 1) <= static_cast<int>(blockDim.x)) {
    ++sharers_log2;
  }
  const int per_warp = 32 >> sharers_log2, sharer = lane_index() >> (5 - sharers_log2);
  const int stats = schedule.state_width - 4;
  for (int first = part.begin + threadIdx.x / 32 * per_warp; first < part.end;
       first += blockDim.x >> sharers_log2) {
    const int mine = first + (lane_index() & (per_warp - 1));
    const unsigned slice = lesser(mine, part.end - 1);
    const int row = slice / (stats / kCount), channel = slice * kCount - row * stats;
    const OutputSlice<kCount> output(p, part.split, row, channel);
    const float* continued =
        partial_states(schedule, part.first_team, false) + row * schedule.state_width;
    const int place = schedule.state_width << schedule.tile_rows_log2,
              team = 2 * schedule.team_size * place;
    ptx::wait_for_previous_kernel();

    StateSlice<kCount> state;
    state.template gather<kInFlight>(sharer, part.splits, 1 << sharers_log2, [&](int split) {
      return state.load(continued + (split == 0 ? place : split * team), channel, stats);
    });
#pragma unroll 1
    for (int distance = per_warp; distance < 32; distance *= 2)
      state.absorb({from_lane(state, distance)});
    if (mine < part.end && sharer == 0) output.store(state);
  }
}

// All that needs only the lengths happens while the decode kernel is still running: that kernel
// lets this one start only after the ones before it have ended.
template <int kCount>
__global__ void __launch_bounds__(kMostWarps * 32, 1)
    combine_kernel(const __grid_constant__ Params p, const __grid_constant__ SplitPlan schedule) {
  __shared__ SplitScheduler scheduler;
  alignas(Part) __shared__ uint8_t storage[2 * sizeof(Part)];
  Part* parts = reinterpret_cast<Part*>(storage);

  ptx::let_next_kernel_start();
  ptx::drop_stale_lines();
  if (blockIdx.y >= schedule.teams) {
    const int before = schedule.teams * gridDim.x * blockDim.x;
    fill_unowned_outputs(p, thread_in_grid() - before, threads_in_grid() - before);
    return ptx::wait_for_previous_kernel();
  }
  int count = 0;
  for (scheduler.start(p, schedule); scheduler.has_split(); scheduler.advance(p, schedule)) {
    if (scheduler.split().is_whole) continue;
    if (threadIdx.x == 0)
      parts[count] =
          part_of(scheduler.split(), scheduler.range(), (schedule.state_width - 4) / kCount);
    ++count;
  }

  for (int i = 0; i < count; ++i) combine<kCount>(p, schedule, parts[i]);

  ptx::wait_for_previous_kernel();
}

}  // namespace

SplitPlan make_split_plan(const Params& p, const DecodePlan& plan, const Context& on) {
  SplitPlan schedule;
  const int tile_rows = plan.rows, blocks_per_sm = plan.blocks_per_sm;
  schedule.tile_rows_log2 = __builtin_ctz(tile_rows);
  const int members = p.kv_heads * ceil_div(p.group_size, tile_rows);
  schedule.team_size = kLargestTeam;
  while (members % schedule.team_size) --schedule.team_size;
  schedule.teams = blocks_per_sm * greater(on.device.sm_count / schedule.team_size, 1);
  // A few teams fewer are a fair price for cutting equal sequences only at their ends, or evenly.
  const int64_t units =
      greater<int64_t>(int64_t{p.lengths.batch} * members / schedule.team_size, 1);
  for (int teams = schedule.teams; teams * 8 >= schedule.teams * 7; --teams) {
    if (teams % units && units % teams) continue;
    schedule.teams = teams;
    break;
  }
  const bool is_mla = plan.kernel == DecodeKernel::kMla;
  schedule.prefetched_keys = is_mla
                                 ? mla::kStages * mla::kKeys
                                 : kPrefetchedKeys * 256 / greater(widest(p), 256) / blocks_per_sm;
  schedule.whole_units = plan.whole_units;
  schedule.chunk_keys_log2 = __builtin_ctz(plan.keys);
  schedule.state_width = round_up(p.value_size, 4) + 4;
  schedule.partials = on.scratch<float>(int64_t{2} * schedule.team_size * schedule.teams *
                                        tile_rows * schedule.state_width);
  return schedule;
}

void launch_combine(const Params& p, SplitPlan schedule, const Context& on) {
  if (schedule.whole_units) schedule.teams = 0;
  const int rows =
      lesser<int64_t>(1 << schedule.tile_rows_log2, int64_t{p.max_queries} * p.group_size);
  const int warps = std::clamp(rows * p.value_size / 1024, 4, kMostWarps);
  const int filling = lesser(ceil_div(p.lengths.tokens, schedule.team_size * warps * 8), 1024);
  // Wide slices cost fewer instructions for a channel, and narrow ones less time for a thread.
  const bool wide = warps > 4 && p.value_size % 16 == 0;
  launch(wide ? combine_kernel<16> : combine_kernel<4>,
         {dim3(schedule.team_size, schedule.teams + filling), warps * 32}, on, p, schedule);
}

}  // namespace ortops::cuda
