// Brings a block of keys into a tile without TMA. Eight lanes take one slab of one row.
// Hidden keys and padding channels become zeros, since a weight of 0 would not stop a NaN.
#pragma once

#include "cuda/common/code_runs.cuh"
#include "cuda/common/mask.cuh"
#include "cuda/common/smem_tile.cuh"

namespace ortops::cuda {

// kThreads consecutive threads call each method.
template <int kKeys, int kThreads>
class TileLoader {
 public:
  TileLoader() = default;

  // Looks the keys up, each lane one of every 32. If `first_slot` is given, they are consecutive
  // from there.
  ORTOPS_DEVICE TileLoader(const Params& p, const RowTile& tile, int first_key,
                           const int* first_slot = nullptr) {
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      const int key = first_key + w * 32 + lane_index() % kKeys;
      slots_[w] = tile.keys.contains(key) ? read_slot(p, tile.sequence, key) : kNoSlot;
      if (first_slot && slots_[w] != kNoSlot) slots_[w] = *first_slot + key;
    }
  }

  ORTOPS_DEVICE KeyBits<kKeys> visible() const {
    KeyBits<kKeys> bits;
#pragma unroll
    for (int w = 0; w < kWords; ++w) bits.words[w] = __ballot_sync(kAllLanes, slots_[w] != kNoSlot);
    return bits;
  }

  // From a cache of the tile's type, with cp.async.
  template <class T, int kColumns>
  ORTOPS_DEVICE void copy(const Cache& cache, int head, Tile<T, kKeys, kColumns>& tile) const {
    const int chunk = own_chunk(), row_bytes = cache.width * sizeof(T);
    const uint32_t stride = cache.slot_stride;
    const uint32_t target = tile.address() + tile.offset(own_row(), chunk);
#pragma unroll
    for (int first = 0; first < kKeys; first += kRowsAtOnce) {
      const int slot = slot_of_key(first + own_row());
      const uint8_t* row =
          cache.row(0, head) + chunk * 16 + uint64_t{stride} * uint32_t(max(slot, 0));
#pragma unroll
      for (int slab = 0; slab < tile.kSlabs; slab += kSlabsAtOnce) {
        ptx::copy_async(target + tile.offset(first, slab * 8), row + slab * kSlabRowBytes,
                        slot >= 0 && slab * kSlabRowBytes + chunk * 16 < row_bytes);
      }
    }
    ptx::commit_copies();
  }

  // From a cache of any format, and then from the unquantized `tail` that may follow its channels.
  // `finish_load` must follow.
  template <class T, int kColumns>
  ORTOPS_DEVICE void load(const Cache& cache, const Cache& tail, int head,
                          Tile<T, kKeys, kColumns>& tile) const {
    const bool has_codes = bits_of(cache.format) <= 8;
    if (!has_codes && !tail.data) return copy(cache, head, tile);
    if (has_codes) {
      const CodeRuns<T, kKeys, kColumns, kThreads> runs(cache, head, tile);
      runs.copy(slot_of_key(runs.own_row()));
    }
    const int split = round_up(cache.width, has_codes ? kRunCodes : 1) * sizeof(T) / 16;
#pragma unroll 1
    for (int first = 0; first < kKeys && (!has_codes || split < tile.kSlabs * 8);
         first += kRowsAtOnce) {
      const int slot = slot_of_key(first + own_row());
#pragma unroll 1
      for (int chunk = own_chunk() + (has_codes ? split : 0); chunk < tile.kSlabs * 8;
           chunk += 8 * kSlabsAtOnce) {
        const bool valid = slot >= 0 && (chunk - split) * 16 < int(tail.width * sizeof(T));
        const uint8_t* row =
            chunk < split ? cache.row(slot, head) : tail.row(slot, head) - split * 16;
        ptx::copy_async(tile.address() + tile.offset(first + own_row(), chunk),
                        valid ? row + chunk * 16 : cache.data, valid);
      }
    }
    ptx::commit_copies();
  }

  template <class T, int kColumns>
  ORTOPS_DEVICE static void finish_load(const Cache& cache, int head,
                                        Tile<T, kKeys, kColumns>& tile) {
    ptx::wait_for_copies<0>();
    CodeRuns<T, kKeys, kColumns, kThreads>(cache, head, tile).convert();
  }

 private:
  static constexpr int kWords = KeyBits<kKeys>::kWords;
  static constexpr int kRowsAtOnce = lesser(kThreads / 8, kKeys);
  static constexpr int kSlabsAtOnce = kThreads / 8 / kRowsAtOnce;
  static_assert(kWords <= 2 && kRowsAtOnce <= 32);

  ORTOPS_DEVICE static int own_row() { return threadIdx.x / 8 % kRowsAtOnce; }
  ORTOPS_DEVICE static int own_chunk() {
    return threadIdx.x % kThreads / (8 * kRowsAtOnce) * 8 + threadIdx.x % 8;
  }

  // A warp's keys lie among the same 32.
  ORTOPS_DEVICE int slot_of_key(int key) const {
    return __shfl_sync(kAllLanes, key < 32 ? slots_[0] : slots_[kWords - 1], key % 32);
  }

  int slots_[kWords];
};

}  // namespace ortops::cuda
