// The work list of the prompt kernels: an item is a tile of rows for one KV head.
#pragma once

#include "cuda/common/rows.cuh"

namespace ortops::cuda {

ORTOPS_DEVICE KeyRange keys_in_use(const Problem& p, const Sequence& s) {
  return visible_keys(p, s, 0, s.queries - 1);
}

ORTOPS_SHARED int tile_count(const Params& p, int queries, unsigned tile_rows) {
  return ceil_div<unsigned>(queries * p.group_size, tile_rows);
}

// A prompt's tiles are in order of length, the longest first.
ORTOPS_DEVICE RowTile nth_tile(const Params& p, const Sequence& s, int tile_rows, int count,
                               int n) {
  return make_row_tile(p, s, (count - 1 - n) * tile_rows, tile_rows);
}

struct ListedSequence {
  int first_tile;
  int tiles;
  int first_slot;
};

// One block lists the tiles, and finds room for staged keys. `listed` has a place for each thread.
ORTOPS_DEVICE void list_work_tiles(const Params& p, const WorkList& work, bool checks_ids,
                                   ListedSequence* listed) {
  int64_t tiles = 0, slots = 0;
  for (int first = 0; first < p.lengths.batch; first += blockDim.x) {
    const int b = first + threadIdx.x, active = lesser<int>(p.lengths.batch - first, blockDim.x);
    const Sequence s = threadIdx.x < active ? sequence_at(p, b, checks_ids) : Sequence{};
    int key_slot = s.first_slot;
    bool is_prefill = s.queries > work.routing.threshold;
    if (work.routing.scratch_at) {
      const KeyRange keys = is_prefill ? keys_in_use(p, s) : KeyRange{};
      const Scan room = block_scan(keys.end - keys.begin, active);
      const int64_t at = slots + room.before;
      is_prefill &= at + (keys.end - keys.begin) <= work.scratch_slots;
      if (threadIdx.x < active) work.routing.scratch_at[b] = is_prefill ? at : kNoSlot;
      key_slot = at - keys.begin;
      slots += room.total;
      __syncthreads();
    }
    const int count = is_prefill ? tile_count(p, s.queries, work.tile_rows) : 0;
    const Scan place = block_scan(count, active);
    listed[threadIdx.x] = {int(lesser<int64_t>(tiles + place.before, work.max_tiles)), count,
                           key_slot};
    tiles += place.total;
    __syncthreads();

    for (int i = threadIdx.x / 32; i < active; i += blockDim.x / 32) {
      const auto [first_tile, length, first_slot] = listed[i];
      if (length == 0) continue;
      const Sequence prompt = read_lengths(p, first + i);
      // Only sequences whose offsets overlap can overflow the list.
      for (int t = lane_index(); t < lesser(length, work.max_tiles - first_tile); t += 32)
        work.tiles[first_tile + t] = {nth_tile(p, prompt, work.tile_rows, length, t), first_slot};
    }
    __syncthreads();
  }
  if (threadIdx.x == 0) *work.counters = {int(lesser<int64_t>(tiles, work.max_tiles)), 0};
}

struct WorkIndex {
  int tile;
  int kv_head;  // Nkv or more after the last item
};

ORTOPS_DEVICE WorkIndex work_index(const WorkList& work, unsigned index, int tiles) {
  const unsigned heads = work.heads_per_pass, rank = index / heads;
  if (tiles == 0) return {0, kMaxPosition};
  return {int(rank % tiles), int(rank / tiles * heads + index % heads)};
}

// `read_slot` for the caches of `work`.
ORTOPS_DEVICE int work_slot(const Problem& p, const WorkTile& tile, int key, bool staged) {
  const int slot = read_slot(p, tile.sequence, key);
  return staged && slot != kNoSlot ? tile.first_slot + key : slot;
}

}  // namespace ortops::cuda
