// Brings a block of keys into a tile without TMA. Eight lanes take one slab of one row.
// Hidden keys and padding channels become zeros, since a weight of 0 would not stop a NaN.
#pragma once

#include "cuda/common/dequantize.cuh"
#include "cuda/common/mask.cuh"
#include "cuda/common/smem_tile.cuh"

namespace ortops::cuda {

// kThreads consecutive threads call each method.
template <int kKeys, int kThreads>
class TileLoader {
 public:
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
      const int slot = slot_of_row(first);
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
  template <class T, int kColumns>
  ORTOPS_DEVICE void load(const Cache& cache, const Cache& tail, int head,
                          Tile<T, kKeys, kColumns>& tile) const {
    const bool has_codes = bits_of(cache.format) <= 8;
    if (!has_codes && !tail.data) return copy(cache, head, tile);
    const int split = cache.width * sizeof(T) / 16;
#pragma unroll 1
    for (int first = 0; first < kKeys; first += kRowsAtOnce) {
      const int slot = slot_of_row(first);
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
    if (has_codes) dequantize(cache, head, tile);
  }

  // Starts a quantized cache's rows on their way to L2.
  ORTOPS_DEVICE void prefetch(const Cache& cache, int head) const {
    const int byte = own_chunk() * 128;
#pragma unroll 1
    for (int first = 0; first < kKeys; first += kRowsAtOnce) {
      const int slot = slot_of_row(first);
      if (slot == kNoSlot) continue;
      if (byte < bytes_of(cache.format, cache.width))
        ptx::prefetch_line(cache.row(slot, head) + byte);
      if (byte == 0 && cache.group_params) {
        ptx::prefetch_line(static_cast<const uint8_t*>(cache.group_params) +
                           cache.group_index(slot, head, 0) * cache.parameter_bytes());
      }
    }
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

  // Of this thread's row among those from `first` on.
  ORTOPS_DEVICE int slot_of_row(int first) const {
    return __shfl_sync(kAllLanes, first < 32 ? slots_[0] : slots_[kWords - 1],
                       first % 32 + own_row());
  }

  // Each chunk's registers take the next row's codes as soon as it is converted.
  template <class T, int kColumns>
  ORTOPS_DEVICE void dequantize(const Cache& cache, int head,
                                Tile<T, kKeys, kColumns>& tile) const {
    constexpr int kStep = 64 * kSlabsAtOnce, kCount = ceil_div(kColumns, kStep);
    const ChunkReader reader(cache, head);
    ChunkReader::Stored chunks[kCount];
    int slot = kNoSlot;
#pragma unroll 1
    for (int first = -kRowsAtOnce; first < kKeys; first += kRowsAtOnce) {
      const int next_slot =
          first + kRowsAtOnce < kKeys ? slot_of_row(first + kRowsAtOnce) : kNoSlot;
      const ChunkReader::Row next = reader.row(next_slot);
      // Without `keep`, what follows from each channel would be hoisted, and spilled.
      const int first_channel = ptx::keep(own_chunk() * 8);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int channel = first_channel + i * kStep;
        if (channel >= cache.width) break;
        if (first >= 0) {
          float x[8] = {};
          if (slot != kNoSlot) reader.convert(chunks[i], channel, x);
          store_channels<T>(x, [&](int part) {
            return tile.at(first + own_row(), channel * sizeof(T) / 16 + part);
          });
        }
        if (next_slot != kNoSlot) chunks[i] = reader.fetch(next, channel);
      }
      slot = next_slot;
    }
  }

  int slots_[kWords];
};

}  // namespace ortops::cuda
