// Finishes the units that a split kernel cut. Each block that had a piece of a unit merges an equal
// part of its rows, over all pieces and always in the same order.

#include <algorithm>

#include "cuda/split.cuh"

namespace ortops::cuda {
namespace {

constexpr int kLargestTeam = 8;

// This block's part of one unit.
struct Part {
  Piece piece;
  int first_team, pieces;
  int begin, end;  // state slices, counted along the rows
};

ORTOPS_DEVICE Part part_of(const Split& split, const Piece& piece, uint64_t share) {
  const int first_team = piece.unit_start / share;
  const int pieces = (piece.unit_start + piece.unit_chunks - 1) / share - first_team + 1;
  const int slices = piece.tile.rows * (split.state_width / 4 - 1);
  const int each = ceil_div(slices, pieces), begin = (blockIdx.y - first_team) * each;
  return {piece, first_team, pieces, begin, lesser(begin + each, slices)};
}

ORTOPS_DEVICE StateSlice from_lane(const StateSlice& state, int distance) {
  const auto fetch = [&](float x) { return __shfl_xor_sync(kAllLanes, x, distance); };
  return {{fetch(state.value.x), fetch(state.value.y), fetch(state.value.z), fetch(state.value.w)},
          fetch(state.max),
          fetch(state.sum)};
}

ORTOPS_DEVICE void join(const Job& p, const Split& split, const Part& part) {
  // Threads to spare share a slice, each with some of the pieces.
  int sharers_log2 = 0;
  while (sharers_log2 < 5 && 1 << sharers_log2 < part.pieces &&
         (part.end - part.begin) << (sharers_log2 + 1) <= static_cast<int>(blockDim.x)) {
    ++sharers_log2;
  }
  const int per_warp = 32 >> sharers_log2, sharer = lane_index() >> (5 - sharers_log2);
  const int stats = split.state_width - 4;
  for (int first = part.begin + threadIdx.x / 32 * per_warp; first < part.end;
       first += blockDim.x >> sharers_log2) {
    const unsigned slice = first + (lane_index() & (per_warp - 1));
    const int row = slice / (stats / 4), channel = slice * 4 - row * stats;
    const int pieces = slice < part.end ? part.pieces : 0;
    ptx::wait_for_previous_kernel();

    constexpr int kInFlight = 4;
    StateSlice state;
    for (int k = sharer; k < pieces; k += kInFlight << sharers_log2) {
      StateSlice loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int piece = k + (i << sharers_log2);
        const float* states = partial_states(split, part.first_team + piece, piece == 0);
        if (piece < pieces) {
          loaded[i] = StateSlice::load(states + row * split.state_width, channel, stats);
        }
      }
#pragma unroll
      for (const StateSlice& other : loaded) state.absorb(other);
    }
    for (int distance = per_warp; distance < 32; distance *= 2) {
      state.absorb(from_lane(state, distance));
    }
    if (pieces > 0 && sharer == 0) store_output(p, part.piece, row, channel, state);
  }
}

// All that needs only the lengths happens while the split kernel is still running: that kernel lets
// this one start only after the ones before it have ended.
__global__ void __launch_bounds__(1024)
    join_kernel(const __grid_constant__ Job p, const __grid_constant__ Split split) {
  __shared__ SplitWalk walk;
  alignas(Part) __shared__ uint8_t storage[2 * sizeof(Part)];
  Part* parts = reinterpret_cast<Part*>(storage);

  ptx::let_next_kernel_start();
  clear_unowned_outputs(p, thread_in_grid(), threads_in_grid());
  int count = 0;
  for (walk.start(p, split); walk.has_piece(); walk.advance(p, split)) {
    if (walk.piece().is_whole) continue;
    if (threadIdx.x == 0) parts[count] = part_of(split, walk.piece(), walk.share());
    ++count;
  }
  for (int i = 0; i < count; ++i) join(p, split, parts[i]);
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
  split.chunk_keys_log2 = __builtin_ctz(chunk_keys);
  split.state_width = ceil_div(p.value_size, 4) * 4 + 4;
  split.partials =
      on.scratch<float>(int64_t{2} * split.team_size * split.teams * tile_rows * split.state_width);
}

void launch_join(const Job& p, const Split& split, const Context& on) {
  const int rows =
      lesser<int64_t>(1 << split.tile_rows_log2, int64_t{p.max_queries} * p.group_size);
  const int warps = std::clamp(rows * p.value_size / 1024, 4, 32);
  launch(join_kernel, {dim3(split.team_size, split.teams), warps * 32}, on, p, split);
}

}  // namespace ortops::cuda
