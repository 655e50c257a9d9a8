// Finishes the units that a split kernel cut. Each block that had a piece of a unit merges an equal
// part of its rows, over all pieces and always in the same order.

#include <algorithm>

#include "cuda/split.cuh"

namespace ortops::cuda {
namespace {

constexpr int kLargestTeam = 8;
constexpr int kMostWarps = 16;

// This block's part of one unit.
struct Part {
  Piece piece;
  int first_team, pieces;
  int begin, end;  // state slices, counted along the rows
};

ORTOPS_DEVICE Part part_of(const Piece& piece, const Line& line, int row_slices) {
  const int first_team = line.team_at(piece.unit_start);
  const int pieces = line.team_at(piece.unit_start + piece.unit_chunks - 1) - first_team + 1;
  const int slices = piece.tile.rows * row_slices;
  const int each = ceil_div<unsigned>(slices, pieces), begin = (blockIdx.y - first_team) * each;
  return {piece, first_team, pieces, begin, lesser(begin + each, slices)};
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
ORTOPS_DEVICE void join(const Job& p, const Split& split, const Part& part) {
  constexpr int kInFlight = kCount == 4 ? 4 : 2;
  // Threads to spare share a slice, each with some of the pieces.
  int sharers_log2 = 0;
  while (sharers_log2 < 5 && kInFlight << sharers_log2 < part.pieces &&
         (part.end - part.begin) << (sharers_log2 + 1) <= static_cast<int>(blockDim.x)) {
    ++sharers_log2;
  }
  const int per_warp = 32 >> sharers_log2, sharer = lane_index() >> (5 - sharers_log2);
  const int stats = split.state_width - 4;
  for (int first = part.begin + threadIdx.x / 32 * per_warp; first < part.end;
       first += blockDim.x >> sharers_log2) {
    const int mine = first + (lane_index() & (per_warp - 1));
    const unsigned slice = lesser(mine, part.end - 1);
    const int row = slice / (stats / kCount), channel = slice * kCount - row * stats;
    const OutputSlice<kCount> output(p, part.piece, row, channel);
    const float* continued =
        partial_states(split, part.first_team, false) + row * split.state_width;
    const int place = split.state_width << split.tile_rows_log2, team = 2 * split.team_size * place;
    ptx::wait_for_previous_kernel();

    StateSlice<kCount> state;
    state.template gather<kInFlight>(sharer, part.pieces, 1 << sharers_log2, [&](int piece) {
      return state.load(continued + (piece == 0 ? place : piece * team), channel, stats);
    });
#pragma unroll 1
    for (int distance = per_warp; distance < 32; distance *= 2)
      state.absorb({from_lane(state, distance)});
    if (mine < part.end && sharer == 0) output.store(state);
  }
}

// All that needs only the lengths happens while the split kernel is still running: that kernel lets
// this one start only after the ones before it have ended.
template <int kCount>
__global__ void __launch_bounds__(kMostWarps * 32, 1)
    join_kernel(const __grid_constant__ Job p, const __grid_constant__ Split split) {
  __shared__ SplitWalk walk;
  alignas(Part) __shared__ uint8_t storage[2 * sizeof(Part)];
  Part* parts = reinterpret_cast<Part*>(storage);

  ptx::let_next_kernel_start();
  ptx::drop_stale_lines();
  if (blockIdx.y >= split.teams) {
    const int before = split.teams * gridDim.x * blockDim.x;
    return clear_unowned_outputs(p, thread_in_grid() - before, threads_in_grid() - before);
  }
  int count = 0;
  for (walk.start(p, split); walk.has_piece(); walk.advance(p, split)) {
    if (walk.piece().is_whole) continue;
    if (threadIdx.x == 0)
      parts[count] = part_of(walk.piece(), walk.line(), (split.state_width - 4) / kCount);
    ++count;
  }

  for (int i = 0; i < count; ++i) join<kCount>(p, split, parts[i]);

  ptx::wait_for_previous_kernel();
}

}  // namespace

void lay_out_split(const Job& p, int chunk_keys, int blocks_per_multiprocessor, Split& split,
                   const Context& on) {
  const int tile_rows = 1 << split.tile_rows_log2;
  const int members = p.kv_heads * ceil_div(p.group_size, tile_rows);
  split.team_size = kLargestTeam;
  while (members % split.team_size) --split.team_size;
  split.teams = blocks_per_multiprocessor * greater(on.device.multiprocessors / split.team_size, 1);
  // A few teams fewer are a fair price for cutting equal sequences only at their ends, or evenly.
  const int64_t units = greater<int64_t>(int64_t{p.lengths.batch} * members / split.team_size, 1);
  for (int teams = split.teams; teams * 8 >= split.teams * 7; --teams) {
    if (teams % units && units % teams) continue;
    split.teams = teams;
    break;
  }
  split.prefetched_keys = kPrefetchedKeys / blocks_per_multiprocessor;
  split.chunk_keys_log2 = __builtin_ctz(chunk_keys);
  split.state_width = round_up(p.value_size, 4) + 4;
  split.partials =
      on.scratch<float>(int64_t{2} * split.team_size * split.teams * tile_rows * split.state_width);
}

void launch_join(const Job& p, const Split& split, const Context& on) {
  const int rows =
      lesser<int64_t>(1 << split.tile_rows_log2, int64_t{p.max_queries} * p.group_size);
  const int warps = std::clamp(rows * p.value_size / 1024, 4, kMostWarps);
  const int clearing = lesser(ceil_div(p.lengths.tokens, split.team_size * warps * 8), 1024);
  // Wide slices cost fewer instructions for a channel, and narrow ones less time for a thread.
  const bool wide = warps > 4 && p.value_size % 16 == 0;
  launch(wide ? join_kernel<16> : join_kernel<4>,
         {dim3(split.team_size, split.teams + clearing), warps * 32}, on, p, split);
}

}  // namespace ortops::cuda
