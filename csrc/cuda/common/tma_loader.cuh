// One warp loads tiles of a cache with TMA, a box for each block and slab.
#pragma once

#include <numeric>

#include "cuda/common/mask.cuh"
#include "cuda/common/tensor_map.cuh"
#include "cuda/ptx/tma.cuh"

namespace ortops::cuda {

// A cache as a tensor of (channel, slot, head).
struct CacheMap {
  CUtensorMap map;
  int box_rows;
  bool paged;  // otherwise a sequence's slots are consecutive
};

// With `scratch_slots`, the cache is a scratch copy of that size.
template <class T>
CacheMap map_cache(const Problem& p, const Cache& cache, int scratch_slots, int tile_keys) {
  CacheMap result{};
  result.paged = !scratch_slots && p.lengths.layout == Layout::kPaged;
  result.box_rows = result.paged ? std::gcd<int>(p.paging.block_size, tile_keys) : tile_keys;
  // A dense cache's heads overlap its slots, and the last head must end with the buffer.
  const int64_t overlap = (p.kv_heads - 1) * cache.head_stride / cache.slot_stride;
  const int64_t slots = scratch_slots ? scratch_slots : p.paging.slots - overlap;
  result.map = make_map<T>(cache.data, cache.width, {slots, cache.slot_stride, result.box_rows},
                           {p.kv_heads, cache.head_stride, 1});
  return result;
}

// Looks a tile up when made, so that the wait for a free buffer hides the lookup.
template <int kKeys>
class TmaLoad {
 public:
  TmaLoad() = default;

  // Keys outside `in_use` count as hidden. `first_slot` is that of key 0, unless the map is paged.
  ORTOPS_DEVICE TmaLoad(const Problem& p, const CacheMap& cache, const Sequence& s, int first_slot,
                        KeyRange in_use, int first_key) {
    const int key = first_key + lane_index() * cache.box_rows;
    const bool has_box = lane_index() * cache.box_rows < kKeys;
    slot_ = first_slot + key;
    // Keys in a scratch copy come from blocks that may be unmapped.
    bool has_gaps = p.lengths.layout == Layout::kPaged;
    if (cache.paged) {
      const bool wanted = has_box && key < in_use.end;
      slot_ = wanted ? slot_of(p, s, key) : kNoSlot;
      has_gaps = __any_sync(kAllLanes, wanted && slot_ == kNoSlot);
      if (slot_ == kNoSlot) slot_ = p.paging.slots;  // outside the tensor
    }

    constexpr int kWords = KeyBits<kKeys>::kWords;
    const int mine = first_key + lane_index();
    const uint8_t* mask = p.mask.keys + s.index * p.mask.key_stride + s.origin + mine;
    uint32_t seen = 0;  // bit w is about key `mine + 32w`
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      const bool used = in_use.contains(mine + w * 32);
      seen |= ((used & (p.mask.keys != nullptr) ? mask[w * 32] : used) != 0) << w;
    }
#pragma unroll 1
    for (int w = 0; w < kWords && has_gaps; ++w) {
      if (seen >> w & 1 && slot_of(p, s, mine + w * 32) == kNoSlot) seen ^= 1 << w;
    }
#pragma unroll
    for (int w = 0; w < kWords; ++w) visible.words[w] = __ballot_sync(kAllLanes, seen >> w & 1);
  }

  // Counts as one arrival at `landed`.
  template <bool kReadOnce = false, class T, int kColumns>
  ORTOPS_DEVICE void start(const CacheMap& cache, Tile<T, kKeys, kColumns>& tile, int head,
                           int first_column, ptx::Barrier& landed) const {
    __syncwarp();
    if (ptx::elect_one()) landed.arrive_expecting(sizeof(tile));
    const uint32_t target = uniform(tile.address()), barrier = uniform(landed.address());
    head = uniform(head);
    first_column = uniform(first_column);
#pragma unroll 1
    for (int box = 0, row = 0; row < kKeys; ++box, row += cache.box_rows) {
      const int slot = __shfl_sync(kAllLanes, slot_, box);
      if (!ptx::elect_one()) continue;
#pragma unroll
      for (int slab = 0; slab < tile.kSlabs; ++slab) {
        ptx::tma_load<kReadOnce>(target + slab * tile.kSlabBytes + row * kSlabRowBytes, cache.map,
                                 first_column + slab * tile.kSlabColumns, slot, head, barrier);
      }
    }
    __syncwarp();
  }

  KeyBits<kKeys> visible;

 private:
  int slot_;  // of this lane's box
};

// TMA brings hidden rows too, and a weight of 0 would not stop a NaN in them. Each
// calling warp takes the slabs from `first_slab` on, `slab_step` apart.
template <class T, int kKeys, int kColumns>
ORTOPS_DEVICE void zero_hidden_rows(Tile<T, kKeys, kColumns>& tile, const KeyBits<kKeys>& visible,
                                    int first_slab = 0, int slab_step = 1) {
  const int lane =
      ptx::keep(lane_index()) % 32;  // or a producer would hoist and spill the addresses
#pragma unroll
  for (int w = 0; w < KeyBits<kKeys>::kWords; ++w) {
    const int row = w * 32 + lane;
    if (row >= kKeys || visible.words[w] >> lane & 1) continue;
#pragma unroll 1
    for (int slab = first_slab; slab < tile.kSlabs; slab += slab_step) {
#pragma unroll
      for (int chunk = 0; chunk < 8; ++chunk) store_chunk(tile.at(row, slab * 8 + chunk), Chunk{});
    }
  }
  ptx::fence_async_proxy();
}

}  // namespace ortops::cuda
