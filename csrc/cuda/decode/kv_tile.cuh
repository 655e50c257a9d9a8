// A warp's tile of K or V for the decode kernel: codes in shared memory, widened in registers.
//
// ldmatrix moves 16-bit elements, and one of those holds kFields codes. Field i of both halves of a
// loaded word makes one operand register, whatever the format. That permutes the channels, which
// the kernel undoes in Q and in the output.
#pragma once

#include "cuda/decode/group_tile.cuh"

namespace ortops::cuda {

// Where a tile's keys are. Lane j has key j, modulo the keys of a tile.
struct TileSlots {
  int slot;
  uint32_t visible;  // a bit for each lane with a slot
  bool in_runs;      // of 16 consecutive slots
};

struct NoGroups {
  static constexpr int kBytes = 0;
  static constexpr float kUnit = 1;
  ORTOPS_DEVICE NoGroups(const Cache&, int, uint32_t) {}
};

// K has its keys along an operand's rows; V, transposed, along its columns.
template <class T, Format kFormat, bool kHasGroups, int kHeadDim, int kKeys, bool kTransposed>
class KvTile {
  using Code = Codes<T, kFormat, kHasGroups>;
  using Groups = std::conditional_t<
      kHasGroups, GroupTile<T, Code, kHeadDim / kSmallestGroup, kKeys, kTransposed>, NoGroups>;

 public:
  static constexpr int kFields = Code::kFields;
  static constexpr int kChunks = kHeadDim / 8 / kFields;                    // of 16 bytes, in a row
  static constexpr float kUnit = kHasGroups ? Groups::kUnit : Code::kUnit;  // of what `read` gives
  static constexpr int kCodeBytes = kKeys * kChunks * 16;
  static constexpr int kBytes = kCodeBytes + Groups::kBytes;
  static_assert(kBytes % 128 == 0, "the swizzle works on addresses");

  ORTOPS_DEVICE KvTile(const Cache& cache, int head, uint8_t* tile)
      : cache_(cache), groups_(cache, head, ptx::shared_address(tile) + kCodeBytes) {
    const int lane = lane_index(), m = lane / 8, unit = lane % kLanes;
    inside_ = ptx::keep(unit * kUnitChannels < cache.width);
    source_ = ptx::summed(cache.row(0, head) + (inside_ ? unit * kUnitBytes : 0));
    written_ = ptx::keep(ptx::shared_address(tile) + offset(lane / kLanes, unit * kUnitChunks));
    read_ = ptx::keep(ptx::shared_address(tile) + offset(key_of(m) + lane % 8, chunk_of(m)));
  }

  // A key without a slot arrives as zeros, so NaN cannot leak from it.
  ORTOPS_DEVICE void load(const TileSlots& slots) const {
    const uint32_t stride = cache_.slot_stride;
    const auto slot_at = [&](int key) {
      return __shfl_sync(kAllLanes, slots.slot, key + lane_index() / kLanes);
    };
    if (slots.in_runs) {
#pragma unroll
      for (int run = 0; run < kKeys; run += 16) {
        const uint32_t first = slot_at(run);
#pragma unroll
        for (int key = 0; key < 16; key += kKeysAtOnce)
          copy(moved(written_, run + key, 0), source_ + uint64_t{stride} * (first + key), inside_);
      }
    } else if (slots.visible) {
#pragma unroll 1
      for (int key = 0; key < kKeys; key += kKeysAtOnce) {
        const int slot = slot_at(key);
        copy(ptx::keep(moved(written_, key, 0)),
             source_ + uint64_t{stride} * uint32_t(max(slot, 0)), inside_ && slot >= 0);
      }
    }
    if constexpr (kHasGroups) {
      if (slots.visible) groups_.load(slots.slot);
    }
    ptx::commit_copies();
  }

  // For the earlier of the warp's two loads in flight.
  ORTOPS_DEVICE void wait() const {
    ptx::wait_for_copies<1>();
    if constexpr (kIsPacked) unpack_in_place();
    if constexpr (kHasGroups) groups_.convert();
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
      if constexpr (kHasGroups) {
        const int channel = ((c + chunk_of(m)) * 8 + element) * kFields;
        if (kTransposed || m % 2 == 0) cell = groups_.cell(first_key + key_of(m), channel);
      }
#pragma unroll
      for (int field = 0; field < kFields; ++field) {
        uint32_t& operand = operands[field][m] = Code::widen(words[m], field);
        if constexpr (kHasGroups) operand = Groups::dequantize(operand, cell, m % 2);
      }
    }
  }

 private:
  // A lane copies one unit of a row at a time: a chunk, or 32 codes that it will unpack.
  static constexpr bool kIsPacked = Code::kBits != Code::kContainer;
  static constexpr int kUnitChannels = kIsPacked ? 32 : 8 * kFields;
  static constexpr int kUnitBytes = kUnitChannels * Code::kBits / 8;
  static constexpr int kUnitChunks = kUnitChannels / 8 / kFields;
  static constexpr int kUnits = kChunks / kUnitChunks;
  static constexpr int kLanes = lesser(kUnits, 32), kKeysAtOnce = 32 / kLanes;

  ORTOPS_DEVICE void copy(uint32_t target, const uint8_t* source, bool valid) const {
    if constexpr (kIsPacked) {
      constexpr int kWord = kUnitBytes % 8 ? 4 : 8;
#pragma unroll
      for (int byte = 0; byte < kUnitBytes; byte += kWord)
        ptx::copy_async<kWord>(moved(target, 0, byte / 16) + byte % 16, source + byte, valid);
    } else {
      ptx::stream_async(target, source, valid);
      if constexpr (kUnits > kLanes) {
        const bool inside = (kLanes + lane_index()) * kUnitChannels < cache_.width;
        ptx::stream_async(target + kLanes * 16, source + kLanes * 16, valid && inside);
      }
    }
  }

  // Each lane unpacks what it has copied itself, and so waits for no other.
  ORTOPS_DEVICE void unpack_in_place() const {
#pragma unroll
    for (int key = 0; key < kKeys; key += kKeysAtOnce) {
      uint32_t packed[kUnitChunks][4], unpacked[kUnitChunks][4];
      using Words = uint32_t[Code::kContainer];
#pragma unroll
      for (int c = 0; c < kUnitChunks; ++c)
        ptx::load_shared(packed[c], moved(moved(written_, key, 0), 0, c));
      unpack_codes<Code::kBits, Code::kContainer>(reinterpret_cast<Words&>(packed),
                                                  reinterpret_cast<Words&>(unpacked));
#pragma unroll
      for (int c = 0; c < kUnitChunks; ++c)
        ptx::store_shared(moved(moved(written_, key, 0), 0, c), unpacked[c]);
    }
  }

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
