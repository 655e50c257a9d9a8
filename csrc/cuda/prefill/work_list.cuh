// The work list of the prefill kernels. It is made on the device, where the lengths are.
#pragma once

#include "cuda/common/rows.cuh"

namespace ortops::cuda {

ORTOPS_SHARED int tile_count(const Params& p, int queries, unsigned tile_rows) {
  return ceil_div<unsigned>(queries * p.group_size, tile_rows);
}

// A sequence's tiles are listed from its end, so that the longest come first.
ORTOPS_DEVICE RowTile nth_tile(const Params& p, const Sequence& s, int tile_rows, int n) {
  return make_row_tile(p, s, (tile_count(p, s.queries, tile_rows) - 1 - n) * tile_rows, tile_rows);
}

// The keys of a sequence that its scratch copy holds.
ORTOPS_DEVICE KeyRange copied_keys(const Params& p, const WorkList& work, const Sequence& s) {
  const KeyRange keys = keys_in_use(p, s);
  const int mask = -work.scratch_alignment;
  return {keys.begin & mask, (keys.end + work.scratch_alignment - 1) & mask};
}

// One block of kThreads lists the tiles, and finds room for the scratch copies.
template <int kThreads>
ORTOPS_DEVICE void list_work_tiles(const Params& p, const WorkList& work) {
  __shared__ int first_tiles[kThreads + 1], first_slots[kThreads];
  int tiles = 0;
  int64_t slots = 0;
  for (int first = 0; first < p.lengths.batch; first += kThreads) {
    const int b = first + threadIdx.x, active = lesser(p.lengths.batch - first, kThreads);
    const Sequence s = threadIdx.x < active ? read_lengths(p, b) : Sequence{};
    int first_slot = s.first_slot;
    bool is_prefill = s.queries > work.routing.threshold;
    if (work.routing.scratch_at) {
      const KeyRange keys = is_prefill ? copied_keys(p, work, s) : KeyRange{};
      const Scan room = block_scan(keys.size(), active);
      const int64_t at = slots + room.before;
      is_prefill &= at + keys.size() <= work.scratch_slots;
      if (threadIdx.x < active) work.routing.scratch_at[b] = is_prefill ? at : kNoSlot;
      first_slot = at - keys.begin;
      slots += room.total;
      __syncthreads();
    }
    const int count = is_prefill ? tile_count(p, s.queries, work.tile_rows) : 0;
    const int64_t before = tiles + block_scan(count, active).before;
    // Only sequences whose offsets overlap can overflow the list.
    if (threadIdx.x == 0) first_tiles[0] = tiles;
    first_tiles[threadIdx.x + 1] = lesser<int64_t>(before + count, work.max_tiles);
    first_slots[threadIdx.x] = first_slot;
    __syncthreads();

#pragma unroll 1
    for (int t = tiles + threadIdx.x; t < first_tiles[active]; t += kThreads) {
      int i = 0;
#pragma unroll 1
      for (int end = active; end - i > 1;) {
        const int middle = (i + end) / 2;
        (first_tiles[middle] <= t ? i : end) = middle;
      }
      const Sequence owner = read_lengths(p, first + i);
      work.tiles[t] = {nth_tile(p, owner, work.tile_rows, t - first_tiles[i]), first_slots[i]};
    }
    tiles = first_tiles[active];
    __syncthreads();
  }
  if (threadIdx.x == 0) *work.counters = {tiles, 0};
}

// Calls visit(tile) with the first tile of each listed sequence.
template <class Visit>
ORTOPS_DEVICE void for_each_listed_sequence(const WorkList& work, Visit visit) {
  for (int t = 0; t < work.counters->tiles; t += work.tiles[t].first_row / work.tile_rows + 1)
    visit(work.tiles[t]);
}

struct WorkIndex {
  int tile;
  int kv_head;  // Nkv or more past the end of the work
};

// The work is every tile for each head of a pass, and then the next pass.
ORTOPS_DEVICE WorkIndex work_index(const WorkList& work, unsigned index, int tiles) {
  const unsigned heads = work.heads_per_pass, rank = index / heads;
  if (tiles == 0) return {0, kMaxPosition};
  return {int(rank % tiles), int(rank / tiles * heads + index % heads)};
}

ORTOPS_DEVICE WorkTile work_tile(const WorkList& work, unsigned index, int tiles) {
  const WorkIndex at = work_index(work, index, tiles);
  WorkTile tile = work.tiles[at.tile];
  tile.kv_head = at.kv_head;
  return tile;
}

// For a kernel with a block for each piece of work: this block's tile, in shared memory.
ORTOPS_DEVICE const WorkTile& tile_of_block(const WorkList& work) {
  alignas(WorkTile) __shared__ uint8_t bytes[sizeof(WorkTile)];
  WorkTile& tile = *reinterpret_cast<WorkTile*>(bytes);
  if (threadIdx.x == 0) tile = work_tile(work, blockIdx.x, work.counters->tiles);
  __syncthreads();
  return tile;
}

}  // namespace ortops::cuda
