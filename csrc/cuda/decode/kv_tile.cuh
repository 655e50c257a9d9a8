// A warp's tile of K or V for the decode kernel: codes in shared memory, widened in registers.
//
// ldmatrix moves 16-bit elements, and one of those holds kFields codes. Field i of both halves of a
// loaded word makes one operand register, whatever the format. That permutes the channels, which
// the kernel undoes in Q and in the output.
#pragma once

#include "cuda/common/dequantize.cuh"
#include "cuda/common/warp.cuh"
#include "cuda/launch.cuh"
#include "cuda/plan.h"

namespace ortops::cuda {

// Where a tile's keys are. Lane j has key j, modulo the keys of a tile.
struct TileSlots {
  int slot;
  uint32_t visible;  // a bit for each lane with a slot
  bool in_runs;      // of 16 consecutive slots
};

// The scales and offsets of a tile's groups. Lane j copies those of key j, and converts them into
// cells. A cell has a group's scale and middle value, in T, for two keys that share a lane's
// operands: in K key by key, and in V as a pair of scales and a pair of middle values.
template <class T, Format kFormat, int kGroups, int kKeys, bool kTransposed>
class GroupTile {
 public:
  static constexpr int kStoredChunks = kGroups / 2;  // of a key, if they are float32
  static constexpr int kStoredBytes = kStoredChunks * kKeys * 16;
  static constexpr int kCellBytes = 8, kGroupBytes = kKeys / 2 * kCellBytes;
  static constexpr int kBytes = kStoredBytes + kGroups * kGroupBytes;

  ORTOPS_DEVICE GroupTile(const Cache& cache, int head, uint32_t address)
      : cache_(cache),
        bytes_(uniform(cache.group_index(0, 1, 0) * cache.parameter_bytes())),
        stride_(ptx::keep(cache.heads * bytes_)),
        source_(ptx::summed(static_cast<const uint8_t*>(cache.group_params) + head * bytes_)),
        stored_(ptx::keep(address + lane_index() * 16)),
        written_(ptx::keep(address + kStoredBytes + place_of_key(lane_index()))),
        read_(ptx::keep(address + kStoredBytes +
                        place_of_key(kTransposed ? lane_index() % 4 * 2 : lane_index() / 4))) {}

  ORTOPS_DEVICE void load(int slot) const {
    if (lane_index() >= kKeys) return;
    const uint8_t* source = source_ + uint64_t{stride_} * uint32_t(max(slot, 0));
    if (bytes_ == 16) return ptx::stream_async(stored_, source, slot >= 0);
    const auto copy = [&](auto size) {
#pragma unroll 1
      for (unsigned byte = 0; byte < bytes_; byte += size.value) {
        ptx::copy_async<size.value>(stored_ + byte / 16 * kKeys * 16 + byte % 16, source + byte,
                                    slot >= 0);
      }
    };
    bytes_ % 16 == 0 ? copy(Int<16>{}) : bytes_ % 8 == 0 ? copy(Int<8>{}) : copy(Int<4>{});
  }

  // After this lane's copies have landed, and before the warp synchronizes.
  ORTOPS_DEVICE void settle() const {
    if (lane_index() >= kKeys) return;
    const auto convert = [&](auto parameter_bytes) {
      constexpr int kWords = parameter_bytes.value / 2;  // of a group
      float words[kStoredChunks][4];
#pragma unroll
      for (int c = 0; c * 4 < kGroups * kWords; ++c)
        ptx::load_shared(words[c], stored_ + c * kKeys * 16);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const float* first = &words[group * kWords / 4][group * kWords % 4];
        const float2 map = widen_group(2 * kWords, {first[0], first[kWords - 1]});
        const float scale = map.x * kCodeUnit<T, kFormat>;
        const float middle = map.y + kMiddleCode<kFormat> * map.x;
        const uint32_t target = written_ + group * kGroupBytes;
        if constexpr (kTransposed) {
          ptx::store_shared<16>(target, pack<T>(scale, 0.f));
          ptx::store_shared<16>(target + 4, pack<T>(middle, 0.f));
        } else {
          ptx::store_shared<32>(target, pack<T>(scale, middle));
        }
      }
    };
    cache_.parameter_bytes() == 2 ? convert(Int<2>{}) : convert(Int<4>{});
  }

  // Of `channel`, for the eight keys from `first_key` on; in K, for sixteen. Padding takes the last
  // group, since nothing was copied for any further one.
  ORTOPS_DEVICE uint2 cell(int first_key, int channel) const {
    const int group = cache_.group_of(lesser(channel, cache_.width - 1));
    return ptx::load_shared(read_ + group * kGroupBytes + place_of_key(first_key));
  }

  // A matrix of K has one key in each lane, which is the cell's first or second.
  ORTOPS_DEVICE static uint32_t dequantize(uint32_t codes, uint2 cell, bool is_second) {
    if constexpr (kTransposed) return pair_fma<T>(codes, cell.x, cell.y);
    const auto [scale, middle] = bit_cast<Pair<T>>(is_second ? cell.y : cell.x);
    return bit_cast<uint32_t>(
        __hfma2(bit_cast<Pair<T>>(codes), Pair<T>(scale, scale), Pair<T>(middle, middle)));
  }

 private:
  // Of its scale, among the cells of a group.
  ORTOPS_DEVICE static uint32_t place_of_key(unsigned key) {
    return kTransposed ? key / 2 * kCellBytes + key % 2 * 2
                       : (key / 16 * 8 + key % 8) * kCellBytes + key / 8 % 2 * 4;
  }

  const Cache& cache_;
  uint32_t bytes_, stride_;  // of a key's parameters, and from one slot's to the next
  const uint8_t* source_;
  uint32_t stored_, written_, read_;  // this lane's first addresses
};

struct NoGroups {
  static constexpr int kBytes = 0;
  ORTOPS_DEVICE NoGroups(const Cache&, int, uint32_t) {}
};

// K has its keys along an operand's rows; V, transposed, along its columns.
template <class T, Format kFormat, int kHeadDim, int kKeys, bool kTransposed>
class KvTile {
 public:
  static constexpr int kFields = 16 / bits_of(kFormat);
  static constexpr int kChunks = kHeadDim / 8 / kFields;  // of 16 bytes, in a row
  static constexpr bool kGrouped = is_unsigned(kFormat);
  static constexpr float kUnit = kGrouped ? 1.f : kCodeUnit<T, kFormat>;  // of what `read` gives
  using Groups = std::conditional_t<
      kGrouped, GroupTile<T, kFormat, kHeadDim / kSmallestFastGroup, kKeys, kTransposed>, NoGroups>;
  static constexpr int kCodeBytes = kKeys * kChunks * 16;
  static constexpr int kBytes = kCodeBytes + Groups::kBytes;
  static_assert(kBytes % 128 == 0, "the swizzle works on addresses");

  ORTOPS_DEVICE KvTile(const Cache& cache, int head, uint8_t* tile)
      : cache_(cache), groups_(cache, head, ptx::shared_address(tile) + kCodeBytes) {
    const int lane = lane_index(), m = lane / 8, byte = lane % kChunks * 16;
    inside_ = ptx::keep(byte * kFields < cache.width * 2);
    source_ = ptx::summed(cache.row(0, head) + (inside_ ? byte : 0));
    written_ = ptx::keep(ptx::shared_address(tile) + offset(lane / kChunks, lane % kChunks));
    read_ = ptx::keep(ptx::shared_address(tile) + offset(key_of(m) + lane % 8, chunk_of(m)));
  }

  // A key without a slot arrives as zeros, so NaN cannot leak from it.
  ORTOPS_DEVICE void load(const TileSlots& slots) const {
    const uint32_t stride = cache_.slot_stride;
    const auto slot_at = [&](int key) {
      return __shfl_sync(kAllLanes, slots.slot, key + lane_index() / kChunks);
    };
    if (slots.in_runs) {
#pragma unroll
      for (int run = 0; run < kKeys; run += 16) {
        const uint32_t first = slot_at(run);
#pragma unroll
        for (int key = 0; key < 16; key += kKeysAtOnce) {
          ptx::stream_async(moved(written_, run + key, 0),
                            source_ + uint64_t{stride} * (first + key), inside_);
        }
      }
    } else if (slots.visible) {
#pragma unroll 1
      for (int key = 0; key < kKeys; key += kKeysAtOnce) {
        const int slot = slot_at(key);
        ptx::stream_async(ptx::keep(moved(written_, key, 0)),
                          source_ + uint64_t{stride} * uint32_t(max(slot, 0)),
                          inside_ && slot >= 0);
      }
    }
    if constexpr (kGrouped) {
      if (slots.visible) groups_.load(slots.slot);
    }
    ptx::commit_copies();
  }

  // For the earlier of the warp's two loads in flight.
  ORTOPS_DEVICE void wait() const {
    ptx::wait_for_copies<1>();
    if constexpr (kGrouped) groups_.settle();
    __syncwarp();
  }

  // Sixteen keys by chunks c and c + 1, as one mma operand for each field.
  ORTOPS_DEVICE void read(uint32_t (&operands)[kFields][4], int first_key, int c) const {
    const int element = kTransposed ? lane_index() / 4 : lane_index() % 4 * 2;
    uint32_t words[4];
    ptx::load_matrices<kTransposed>(words, moved(read_, first_key, c));
    uint2 cell;
#pragma unroll
    for (int m = 0; m < 4; ++m) {
      if constexpr (kGrouped) {
        const int channel = ((c + chunk_of(m)) * 8 + element) * kFields;
        if (kTransposed || m % 2 == 0) cell = groups_.cell(first_key + key_of(m), channel);
      }
#pragma unroll
      for (int field = 0; field < kFields; ++field) {
        uint32_t& operand = operands[field][m] = widen<T, kFormat>(words[m], field);
        if constexpr (kGrouped) operand = Groups::dequantize(operand, cell, m % 2);
      }
    }
  }

 private:
  static constexpr int kKeysAtOnce = 32 / kChunks;

  // Swizzled, so that the same chunk of eight rows in a row covers all banks.
  ORTOPS_DEVICE static uint32_t offset(uint32_t key, uint32_t chunk) {
    constexpr int kSpread = lesser(kChunks, 8);
    return (key * kChunks + (chunk ^ (key * kSpread / 8 % kSpread))) * 16;
  }

  // From a lane's address to that of so many keys and chunks further on. The lane's own key and
  // chunk share no bits with these, so the swizzle is an exclusive or.
  ORTOPS_DEVICE static uint32_t moved(uint32_t address, int keys, int chunks) {
    constexpr int kSwizzled = (lesser(kChunks, 8) - 1) * 16;
    return (address ^ (offset(keys, chunks) & kSwizzled)) + (offset(keys, chunks) & ~kSwizzled);
  }

  // Where matrix m of an operand starts.
  ORTOPS_DEVICE static int key_of(int m) { return 8 * (kTransposed ? m / 2 : m % 2); }
  ORTOPS_DEVICE static int chunk_of(int m) { return kTransposed ? m % 2 : m / 2; }

  const Cache& cache_;
  const Groups groups_;
  const uint8_t* source_;
  uint32_t written_, read_;  // this lane's first addresses in the tile
  bool inside_;              // the row, rather than its padding
};

}  // namespace ortops::cuda
