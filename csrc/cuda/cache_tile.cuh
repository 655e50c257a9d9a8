// A warp's tile of K or V for the decode kernel: codes in shared memory, widened in registers.
//
// ldmatrix moves 16-bit elements, and one of those holds kFields codes. Field i of both halves of a
// loaded word makes one operand register, whatever the format. That permutes the channels, which
// the kernel undoes in Q and in the output.
#pragma once

#include "cuda/chunk.cuh"
#include "cuda/plan.h"

namespace ortops::cuda {

// The exact values of two codes.
template <class T, Format kFormat>
ORTOPS_DEVICE uint32_t widen(uint32_t word, int field) {
  using Pair = std::conditional_t<kIsHalf<T>, __half2, __nv_bfloat162>;
  const auto minus = [](uint32_t a, uint32_t b) {
    return bit_cast<uint32_t>(__hsub2(bit_cast<Pair>(a), bit_cast<Pair>(b)));
  };
  // The power of two whose last mantissa bit is worth 1, so that a code can be or-ed into it.
  constexpr uint32_t kBase = kIsHalf<T> ? 0x64006400 : 0x43004300;
  if constexpr (kFormat == Format::kInt4) {
    return minus((word >> 4 * field & 0x000f000f) | kBase, kBase | 0x00080008);
  } else if constexpr (kFormat == Format::kInt8) {
    word >>= 8 * field;  // bfloat16 has room for seven bits, so the sign bit is subtracted
    return minus((word & 0x007f007f) | kBase, (word & 0x00800080) | kBase);
  } else if constexpr (kFormat == Format::kFloat8E4M3) {
    // Move the exponent and mantissa into place, and multiply by the difference of the biases.
    word <<= 8 * (1 - field);
    const uint32_t bits = (word & 0x80008000) | (word & 0x7f007f00) >> (kIsHalf<T> ? 1 : 4);
    constexpr uint32_t kRebias = kIsHalf<T> ? 0x5c005c00 : 0x7b807b80;
    return bit_cast<uint32_t>(__hmul2(bit_cast<Pair>(bits), bit_cast<Pair>(uint32_t{kRebias})));
  } else {
    return word;
  }
}

template <class T, Format kFormat, int kWidth, int kKeys>
class CacheTile {
 public:
  static constexpr int kFields = 16 / bits_of(kFormat);
  static constexpr int kChunks = kWidth / 8 / kFields;  // of 16 bytes, in a row
  static constexpr bool kGrouped = is_unsigned(kFormat);
  static constexpr int kGroups = kGrouped ? kWidth / kSmallestFastGroup : 0;
  static constexpr int kCodeBytes = kKeys * kChunks * 16;
  static constexpr int kBytes = kCodeBytes + kKeys * kGroups * sizeof(float2);

  ORTOPS_DEVICE CacheTile(const Cache& cache, int head) : cache_(cache), head_(head) {
    const int byte = lane_index() % kChunks * 16;
    inside_ = byte * kFields < cache.width * 2;
    source_ = cache.row(0, head) + (inside_ ? byte : 0);
    if constexpr (kGrouped) {
      group_reciprocal_ = cache.group_size >= cache.width ? 0 : 65535 / cache.group_size + 1;
    }
  }

  // Lane j gives the slot of key j. A key without one arrives as zeros, so NaN cannot leak from it.
  ORTOPS_DEVICE void load(uint8_t* tile, int slot) const {
    const uint32_t target = ptx::shared_address(tile), stride = cache_.slot_stride;
#pragma unroll
    for (int first = 0; first < kKeys; first += 32 / kChunks) {
      const int key = first + lane_index() / kChunks;
      const int from = __shfl_sync(kAllLanes, slot, key);
      ptx::copy_async(target + offset(key, lane_index() % kChunks),
                      source_ + uint64_t{stride} * uint32_t(max(from, 0)), inside_ && from >= 0);
    }
    if constexpr (kGrouped) load_groups(target + kCodeBytes, slot);
  }

  // After this lane's copies have landed, and before the warp synchronizes.
  ORTOPS_DEVICE void settle(uint8_t* tile) const {
    float2* groups = reinterpret_cast<float2*>(tile + kCodeBytes);
#pragma unroll
    for (int first = 0; first < kKeys * kGroups; first += 32) {
      float2& group = groups[first + lane_index()];
      const float2 map = has_half_groups() ? unpack<Half>(__float_as_uint(group.x)) : group;
      group = {map.x, map.y - kCodeBase * map.x};
    }
  }

  // Sixteen keys by chunks c and c + 1, as one mma operand for each field. K has its keys along the
  // operand's rows; V, transposed, along its columns.
  template <bool kTransposed>
  ORTOPS_DEVICE void read(uint32_t (&operands)[kFields][4], const uint8_t* tile, int first_key,
                          int c) const {
    const int lane = lane_index(), g = lane / 4, t = lane % 4;
    const auto key_of = [&](int m) { return first_key + 8 * (kTransposed ? m / 2 : m % 2); };
    const auto chunk_of = [&](int m) { return c + (kTransposed ? m % 2 : m / 2); };
    uint32_t words[4];
    ptx::load_matrices<kTransposed>(
        words, ptx::shared_address(tile) + offset(key_of(lane / 8) + lane % 8, chunk_of(lane / 8)));
#pragma unroll
    for (int m = 0; m < 4; ++m) {
      if constexpr (kGrouped) {
        const int channel = (chunk_of(m) * 8 + (kTransposed ? g : 2 * t)) * kFields;
        const float2* low = reinterpret_cast<const float2*>(tile + kCodeBytes) +
                            (key_of(m) + (kTransposed ? 2 * t : g)) * kGroups +
                            (channel * group_reciprocal_ >> 16);
        const float2 maps[2] = {low[0], low[kTransposed ? kGroups : 0]};
#pragma unroll
        for (int i = 0; i < kFields; ++i) operands[i][m] = dequantize(words[m], i, maps);
      } else {
#pragma unroll
        for (int i = 0; i < kFields; ++i) operands[i][m] = widen<T, kFormat>(words[m], i);
      }
    }
  }

 private:
  // A byte placed in this float's second byte adds its value to it.
  static constexpr float kCodeBase = 32768.f;

  // Swizzled, so that the same chunk of eight rows in a row covers all banks.
  ORTOPS_DEVICE static int offset(int key, int chunk) {
    constexpr int kSpread = lesser(kChunks, 8);
    return (key * kChunks + (chunk ^ (key * kSpread / 8 % kSpread))) * 16;
  }

  ORTOPS_DEVICE bool has_half_groups() const { return cache_.group_format == Format::kFloat16; }

  ORTOPS_DEVICE void load_groups(uint32_t target, int slot) const {
    const int group = lane_index() % kGroups;
#pragma unroll
    for (int first = 0; first < kKeys * kGroups; first += 32) {
      const int entry = first + lane_index();
      const int from = __shfl_sync(kAllLanes, slot, entry / kGroups);
      const bool valid = from >= 0 && group < cache_.groups;
      const int64_t index = valid ? cache_.group_index(from, head_, group) : 0;
      if (has_half_groups()) {
        ptx::copy_async<4>(target + entry * 8, static_cast<Half*>(cache_.group_params) + index,
                           valid);
      } else {
        ptx::copy_async<8>(target + entry * 8, static_cast<float*>(cache_.group_params) + index,
                           valid);
      }
    }
  }

  // In fp32: a scale rounded to 16 bits would lose more than an 8-bit code does.
  ORTOPS_DEVICE static uint32_t dequantize(uint32_t word, int field, const float2 (&maps)[2]) {
    if constexpr (kFields == 4) word = word >> 4 * (field % 2) & 0x0f0f0f0f;
    const auto value = [&](int half) {
      const int byte = 2 * half + field * 2 / kFields;
      const uint32_t bits = __byte_perm(word, __float_as_uint(kCodeBase), 0x7404 | byte << 4);
      return __uint_as_float(bits) * maps[half].x + maps[half].y;
    };
    return pack<T>(value(0), value(1));
  }

  const Cache& cache_;
  const uint8_t* source_;
  int head_;
  int group_reciprocal_ = 0;
  bool inside_;  // the row, rather than its padding
};

}  // namespace ortops::cuda
