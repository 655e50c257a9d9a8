// From codes to 16-bit floats, two at a time. Each half of a word holds 2, 4 or 8 codes, its
// fields.
#pragma once

#include "cuda/common/chunk.cuh"
#include "cuda/decode/config.h"

namespace ortops::cuda {

ORTOPS_SHARED constexpr double power_of_two(int exponent) {
  double power = 1;
  for (; exponent > 0; --exponent) power *= 2;
  for (; exponent < 0; ++exponent) power /= 2;
  return power;
}

// Both halves of a register as `value`, which T must hold exactly as a normal number.
template <class T>
ORTOPS_SHARED constexpr uint32_t pair_of(double value) {
  constexpr int kMantissa = kIsHalf<T> ? 10 : 7;
  const uint32_t sign = value < 0 ? 0x8000 : 0;
  int exponent = kIsHalf<T> ? 15 : 127;
  for (value = sign ? -value : value; value >= 2; value /= 2) ++exponent;
  for (; value < 1; value *= 2) --exponent;
  return (sign | exponent << kMantissa | uint32_t((value - 1) * (1 << kMantissa))) * 0x10001;
}

// A code's value is `widen(..) * kUnit + kMiddle`, exactly.
template <class T, Format kFormat, bool kHasGroups>
struct Codes {
  static constexpr int kBits = bits_of(kFormat), kContainer = decode::container_bits(kFormat);
  static constexpr int kFields = 16 / kContainer;
  static constexpr int kExponentBits = exponent_bits_of(kFormat);
  static constexpr bool kIsInteger = kBits <= 8 && kExponentBits == 0;

  // A small float in T's fields lacks this factor, the difference of their biases. bfloat16 has the
  // range to leave it to the group's scale, which saves a multiplication.
  static constexpr double kRebias =
      power_of_two((kIsHalf<T> ? 16 : 128) - (1 << kExponentBits) / 2);
  static constexpr bool kDefersRebias = kExponentBits > 0 && kHasGroups && !kIsHalf<T>;

  static constexpr double kUnit = kDefersRebias ? kRebias : kIsInteger && !kIsHalf<T> ? 64 : 1;
  static constexpr float kMiddle = is_unsigned(kFormat) ? 1 << (kBits - 1) : 0;

  ORTOPS_DEVICE static uint32_t widen(uint32_t word, int field) {
    if constexpr (kIsInteger) {
      return widen_integers(word, field);
    } else if constexpr (kExponentBits > 0) {
      return widen_floats(word, field);
    } else {
      return word;
    }
  }

 private:
  // The low byte of a number counts in equal steps: from 1024 in float16, and from 0 in bfloat16,
  // whose steps there are 2^-133. A code can so stay anywhere in that byte, and one fma removes its
  // place's factor, the base and the middle code.
  template <int kShift>
  ORTOPS_DEVICE static uint32_t center(uint32_t placed) {
    constexpr double kHalfRange = 1 << (kBits - 1);
    constexpr uint32_t kFactor = pair_of<T>(power_of_two((kIsHalf<T> ? 0 : 127) - kShift));
    constexpr uint32_t kAddend =
        pair_of<T>(kIsHalf<T> ? -(1024 >> kShift) - kHalfRange : -kHalfRange / 64);
    return pair_fma<T>(placed, kFactor, kAddend);
  }

  ORTOPS_DEVICE static uint32_t widen_integers(uint32_t word, int field) {
    constexpr uint32_t kBase = kIsHalf<T> ? 0x64006400 : 0;
    if (kFormat == Format::kInt8) word ^= 0x80808080;
    const int byte = field * kContainer / 8, shift = field * kContainer % 8;
    if constexpr (kContainer == 8)
      return center<0>(__byte_perm(word, kBase, byte ? 0x5351 : 0x5250));
    const uint32_t placed =
        ptx::and_or(word >> 8 * byte, ((1u << kBits) - 1) * 0x10001 << shift, kBase);
    return shift == 0   ? center<0>(placed)
           : shift == 2 ? center<2>(placed)
           : shift == 4 ? center<4>(placed)
                        : center<6>(placed);
  }

  // Moves the sign, the exponent and the mantissa to their places in T.
  ORTOPS_DEVICE static uint32_t widen_floats(uint32_t word, int field) {
    constexpr uint32_t kMagnitudes = (0x8000 - (0x10000 >> kBits)) * 0x10001u;
    constexpr uint32_t kFactor = pair_of<T>(kRebias);
    word <<= 16 - kBits * (field + 1);
    const uint32_t magnitudes = (word & kMagnitudes) >> ((kIsHalf<T> ? 5 : 8) - kExponentBits);
    const uint32_t placed = ptx::and_or(word, 0x80008000, magnitudes);
    return kDefersRebias || kRebias == 1 ? placed : pair_times<T>(placed, kFactor);
  }
};

// Spreads 32 codes of kBits, which fill kBits words, into containers of their own. Each step halves
// the runs of codes that lie together.
template <int kBits, int kContainer>
ORTOPS_DEVICE void unpack_codes(const uint32_t (&packed)[kContainer],
                                uint32_t (&unpacked)[kContainer]) {
  constexpr uint32_t kOnes = ~0u / ((1u << kContainer) - 1);  // the lowest bit of each container
#pragma unroll
  for (int w = 0; w < kContainer; ++w) {
    const int first = w * (32 / kContainer) * kBits;
    uint32_t x = __funnelshift_r(packed[first / 32], packed[first / 32 + 1], first % 32);
#pragma unroll
    for (int run = 16; run >= kContainer; run /= 2) {
      const uint32_t lower = ~0u / ((1u << run) + 1);
      x = (x & lower) | (x << (run - run / kContainer * kBits) & ~lower);
    }
    unpacked[w] = x & kOnes * ((1u << kBits) - 1);
  }
}

}  // namespace ortops::cuda
