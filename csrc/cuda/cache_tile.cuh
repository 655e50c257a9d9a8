// A warp's tile of K or V for the decode kernel: codes in shared memory, widened in registers.
//
// ldmatrix moves 16-bit elements, and one of those holds kFields codes. Field i of both halves of a
// loaded word makes one operand register, whatever the format. That permutes the channels, which
// the kernel undoes in Q and in the output.
#pragma once

#include "cuda/codes.cuh"
#include "cuda/plan.h"

namespace ortops::cuda {

// Where a tile's keys are. Lane j has key j, modulo the keys of a tile.
struct TileSlots {
  int slot;
  uint32_t visible;  // a bit for each lane with a slot
  bool in_runs;      // of 16 consecutive slots
};

// The scales and offsets of a tile's groups. A cell has those of one group for two keys that share
// a lane's operands: first as they are stored, and then as a pair of scales and a pair of middle
// values, in T.
template <class T, int kGroups, int kKeys, bool kTransposed>
class GroupTile {
 public:
  static constexpr int kGroupBytes = kKeys / 2 * 16 + 128 / kGroups;  // padded to spread the banks
  static constexpr int kBytes = kGroups * kGroupBytes;

  ORTOPS_DEVICE GroupTile(const Cache& cache, int head, uint8_t* cells)
      : cache_(cache), cells_(cells) {
    const int group = lane_index() % kGroups;
    inside_ = group < cache.groups;
    source_ = static_cast<const uint8_t*>(cache.group_params) +
              cache.group_index(0, head, inside_ ? group : 0) * cache.parameter_bytes();
    reciprocal_ = cache.group_size >= cache.width ? 0 : 65535 / cache.group_size + 1;
  }

  ORTOPS_DEVICE void load(int own_slot) const {
    const uint32_t stride = cache_.group_index(1, 0, 0) * cache_.parameter_bytes();
#pragma unroll
    for (int e = 0; e < 2 * kTurns; ++e) {
      const int pair = e / 2 * kPairsAtOnce + lane_index() / kGroups;
      const int key = kTransposed ? 2 * pair + e % 2 : pair / 8 * 16 + pair % 8 + e % 2 * 8;
      const int slot = __shfl_sync(kAllLanes, own_slot, key);
      const uint32_t target = ptx::shared_address(own_cell(e / 2)) + e % 2 * 8;
      const uint8_t* source = source_ + uint64_t{stride} * uint32_t(max(slot, 0));
      if (cache_.parameter_bytes() == 2) ptx::copy_async<4>(target, source, inside_ && slot >= 0);
      if (cache_.parameter_bytes() == 4) ptx::copy_async<8>(target, source, inside_ && slot >= 0);
    }
  }

  // After this lane's copies have landed, and before the warp synchronizes.
  ORTOPS_DEVICE void settle(float middle_code) const {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const float4 cell = *reinterpret_cast<const float4*>(own_cell(turn));
      const float2 a = widen_group(cache_.parameter_bytes(), {cell.x, cell.y});
      const float2 b = widen_group(cache_.parameter_bytes(), {cell.z, cell.w});
      *reinterpret_cast<float2*>(own_cell(turn)) = {
          __uint_as_float(pack<T>(a.x, b.x)),
          __uint_as_float(pack<T>(a.y + middle_code * a.x, b.y + middle_code * b.x))};
    }
  }

  // For codes of `channel`, in the eight keys from `first_key` on.
  ORTOPS_DEVICE uint32_t dequantize(uint32_t codes, int first_key, int channel) const {
    const int pair =
        kTransposed ? first_key / 2 + lane_index() % 4 : first_key / 16 * 8 + lane_index() / 4;
    const int group = channel * reciprocal_ >> 16;
    const float2 cell = *reinterpret_cast<const float2*>(cells_ + group * kGroupBytes + pair * 16);
    const auto pick = [&](float bits) {
      const auto both = bit_cast<Pair<T>>(bits);
      const T one = first_key % 16 ? both.y : both.x;
      return kTransposed ? both : Pair<T>(one, one);
    };
    return bit_cast<uint32_t>(__hfma2(bit_cast<Pair<T>>(codes), pick(cell.x), pick(cell.y)));
  }

 private:
  static constexpr int kPairsAtOnce = 32 / kGroups;
  static constexpr int kTurns = kKeys / 2 / kPairsAtOnce;

  ORTOPS_DEVICE uint8_t* own_cell(int turn) const {
    return cells_ + lane_index() % kGroups * kGroupBytes +
           (turn * kPairsAtOnce + lane_index() / kGroups) * 16;
  }

  const Cache& cache_;
  uint8_t* cells_;
  const uint8_t* source_;
  int reciprocal_;
  bool inside_;
};

struct NoGroups {
  static constexpr int kBytes = 0;
  ORTOPS_DEVICE NoGroups(const Cache&, int, uint8_t*) {}
};

// K has its keys along an operand's rows; V, transposed, along its columns.
template <class T, Format kFormat, int kWidth, int kKeys, bool kTransposed>
class CacheTile {
 public:
  static constexpr int kFields = 16 / bits_of(kFormat);
  static constexpr int kChunks = kWidth / 8 / kFields;  // of 16 bytes, in a row
  static constexpr bool kGrouped = is_unsigned(kFormat);
  using Groups =
      std::conditional_t<kGrouped, GroupTile<T, kWidth / kSmallestFastGroup, kKeys, kTransposed>,
                         NoGroups>;
  static constexpr int kCodeBytes = kKeys * kChunks * 16;
  static constexpr int kBytes = kCodeBytes + Groups::kBytes;
  static_assert(kBytes % 128 == 0, "the swizzle works on addresses");

  ORTOPS_DEVICE CacheTile(const Cache& cache, int head, uint8_t* tile)
      : cache_(cache), groups_(cache, head, tile + kCodeBytes) {
    const int lane = lane_index(), m = lane / 8, byte = lane % kChunks * 16;
    inside_ = byte * kFields < cache.width * 2;
    source_ = cache.row(0, head) + (inside_ ? byte : 0);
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
    if constexpr (kGrouped) groups_.settle(kMiddleCode<kFormat>);
    __syncwarp();
  }

  // Sixteen keys by chunks c and c + 1, as one mma operand for each field.
  ORTOPS_DEVICE void read(uint32_t (&operands)[kFields][4], int first_key, int c) const {
    const int element = kTransposed ? lane_index() / 4 : lane_index() % 4 * 2;
    uint32_t words[4];
    ptx::load_matrices<kTransposed>(words, moved(read_, first_key, c));
#pragma unroll
    for (int e = 0; e < 4 * kFields; ++e) {
      const int m = e / kFields, field = e % kFields;
      uint32_t& operand = operands[field][m] = widen<T, kFormat>(words[m], field);
      if constexpr (kGrouped) {
        operand = groups_.dequantize(operand, first_key + key_of(m),
                                     ((c + chunk_of(m)) * 8 + element) * kFields);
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
