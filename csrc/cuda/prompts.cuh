// The work list of the prompt kernels: an item is a tile of rows for one KV head.
#pragma once

#include "cuda/result.cuh"

namespace ortops::cuda {

ORTOPS_DEVICE KeyRange keys_in_use(const Problem& p, const Sequence& s) {
  return visible_keys(p, s, 0, s.queries - 1);
}

ORTOPS_SHARED int tile_count(const Job& p, int queries, unsigned tile_rows) {
  return ceil_div<unsigned>(queries * p.group_size, tile_rows);
}

// A prompt's tiles are in order of length, the longest first.
ORTOPS_DEVICE RowTile nth_tile(const Job& p, const Sequence& s, int tile_rows, int count, int n) {
  return make_row_tile(p, s, (count - 1 - n) * tile_rows, tile_rows);
}

struct ListedPrompt {
  int first_tile;
  int tiles;
  int first_slot;
};

// One block lists the tiles, and finds room for staged keys. `listed` has a place for each thread.
ORTOPS_DEVICE void list_prompt_tiles(const Job& p, const Prompts& prompts, bool checks_ids,
                                     ListedPrompt* listed) {
  int64_t tiles = 0, slots = 0;
  for (int first = 0; first < p.lengths.batch; first += blockDim.x) {
    const int b = first + threadIdx.x, active = lesser<int>(p.lengths.batch - first, blockDim.x);
    const Sequence s = threadIdx.x < active ? sequence_at(p, b, checks_ids) : Sequence{};
    int key_slot = s.first_slot;
    bool is_prompt = s.queries > prompts.routing.threshold;
    if (prompts.routing.staged_at) {
      const KeyRange keys = is_prompt ? keys_in_use(p, s) : KeyRange{};
      const Scan room = block_scan(keys.end - keys.begin, active);
      const int64_t at = slots + room.before;
      is_prompt &= at + (keys.end - keys.begin) <= prompts.staged_slots;
      if (threadIdx.x < active) prompts.routing.staged_at[b] = is_prompt ? at : kNoSlot;
      key_slot = at - keys.begin;
      slots += room.total;
      __syncthreads();
    }
    const int count = is_prompt ? tile_count(p, s.queries, prompts.tile_rows) : 0;
    const Scan place = block_scan(count, active);
    listed[threadIdx.x] = {int(lesser<int64_t>(tiles + place.before, prompts.max_tiles)), count,
                           key_slot};
    tiles += place.total;
    __syncthreads();

    for (int i = threadIdx.x / 32; i < active; i += blockDim.x / 32) {
      const auto [first_tile, length, first_slot] = listed[i];
      if (length == 0) continue;
      const Sequence prompt = read_lengths(p, first + i);
      // Only sequences whose offsets overlap can overflow the list.
      for (int t = lane_index(); t < lesser(length, prompts.max_tiles - first_tile); t += 32)
        prompts.tiles[first_tile + t] = {nth_tile(p, prompt, prompts.tile_rows, length, t),
                                         first_slot};
    }
    __syncthreads();
  }
  if (threadIdx.x == 0) *prompts.counters = {int(lesser<int64_t>(tiles, prompts.max_tiles)), 0};
}

struct Item {
  int tile;
  int kv_head;  // Nkv or more after the last item
};

ORTOPS_DEVICE Item item_at(const Prompts& prompts, unsigned index, int tiles) {
  const unsigned heads = prompts.heads_per_pass, rank = index / heads;
  if (tiles == 0) return {0, kMaxPosition};
  return {int(rank % tiles), int(rank / tiles * heads + index % heads)};
}

// `read_slot` for the caches of `prompts`.
ORTOPS_DEVICE int prompt_slot(const Problem& p, const PromptTile& tile, int key, bool staged) {
  const int slot = read_slot(p, tile.sequence, key);
  return staged && slot != kNoSlot ? tile.first_slot + key : slot;
}

}  // namespace ortops::cuda
